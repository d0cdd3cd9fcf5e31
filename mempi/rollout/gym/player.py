"""The Gymnasium episodes that are under way: their environments, their later hints and their ends."""

from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from mempi.errors import MempiError
from mempi.rollout.gym.live_episode import LiveEpisode
from mempi.rollout.mixture import route
from mempi.rollout.player import Ended, Job, Player
from mempi.types import Context, Episode
from mempi.utils.seeding import derive_seed

if TYPE_CHECKING:
    from mempi.rollout.gym.loop import GymRollout


class GymPlayer(Player):
    """All but asking the agent, which a subclass's `advance` does."""

    def __init__(self, rollout: "GymRollout") -> None:
        self._rollout = rollout
        self._pool = rollout.pool
        self._running: dict[Job, LiveEpisode] = {}  # the one whose last turn is longest ago comes first

    @property
    def under_way(self) -> int:
        return len(self._running)

    def has_room(self, job: Job) -> bool:
        if self._known_start(job):
            return True
        return len(self._running) < self._rollout.batch_size and self._pool.has_room(job.request.task_id)

    def start(self, job: Job) -> Context | None:
        if known_start := self._known_start(job):
            return known_start
        live = self._running[job] = LiveEpisode(job, self._rollout.max_steps)
        task_id = job.request.task_id
        part, inner_id = route(self._rollout.suite, task_id)
        try:
            live.env = self._pool.lend(task_id)
        except Exception as error:
            live.pending.set_exception(error)
            return None
        seed = derive_seed(self._rollout.seed, task_id)
        self._call_env(live, partial(live.begin, inner_id, seed, part.deterministic))
        return None

    def close(self) -> None:
        self._pool.recall()
        for live in list(self._running.values()):
            self._finish(live, live.fault("run", InterruptedError("it was stopped")))

    def _known_start(self, job: Job) -> Context | None:
        return self._rollout.starts.get(job.request.task_id) if job.only_open else None

    def _call_env(self, live: LiveEpisode, call: Callable[[], Episode | None]) -> None:
        live.pending = self._pool.submit(live.task.id, partial(live.job.run, call))

    def _hear_environments(self) -> Generator[tuple[Job, Context | Episode], None, list[LiveEpisode]]:
        """Yields the jobs that their environments have ended, and returns the episodes that wait for the agent."""
        for job, live in list(self._running.items()):
            if live.is_ready or live.reply or not live.pending.done():
                continue
            if episode := self._settle(live):
                yield job, self._finish(live, episode)
            elif job.only_open:
                self._pool.take_back(live.task.id, live.env)
                del self._running[job]
                yield job, self._rollout.starts[live.task.id]
            else:
                live.is_ready = True
        return [live for live in self._running.values() if live.is_ready]

    def _settle(self, live: LiveEpisode) -> Episode | None:
        """The episode, if the environment's answer has ended it."""
        error = live.pending.exception()
        if isinstance(error, MempiError):
            raise error
        episode = live.fault("environment", error) if error else live.pending.result()
        if episode and live.env is not None:
            self._pool.take_back(live.task.id, live.env, broken=error is not None)
        if not episode and not live.steps:
            self._rollout.starts.setdefault(live.task.id, live.context)
        return episode

    def _begin_turns(self, ready: Sequence[LiveEpisode]) -> None:
        advise = self._rollout.advise
        if advise and (asking := list(filter(self._hint_is_due, ready))):
            for live, guidance in zip(asking, advise([live.context for live in asking]), strict=True):
                live.hint = guidance.text or live.hint  # silence leaves the last hint standing
        for live in ready:
            live.agent_had_turn = True
            live.is_ready = False
            self._running[live.job] = self._running.pop(live.job)

    def _hint_is_due(self, live: LiveEpisode) -> bool:
        return len(live.steps) > len(live.request.prefix) and self._rollout.asks_after(live.steps)

    def _take_action(self, live: LiveEpisode, action: str | BaseException) -> Ended:
        if isinstance(action, BaseException):
            self._pool.take_back(live.task.id, live.env)
            yield live.job, self._finish(live, live.fault("agent", action))
        else:
            self._call_env(live, partial(live.step, action))

    def _finish(self, live: LiveEpisode, episode: Episode) -> Episode:
        del self._running[live.job]
        if not episode.fault:
            self._rollout.isolated.discard(live.request)
        if live.agent_had_turn:
            for listener in self._rollout.listeners:
                listener.end_episode(live.id, episode)
        return episode
