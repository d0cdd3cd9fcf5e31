"""The Gymnasium loop. It plays episodes side by side, so that the agent acts on a batch of turns."""

import logging
import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from copy import copy
from functools import partial
from typing import Any

from mempi.agents.base import BaseAgent
from mempi.errors import MempiError
from mempi.rollout.base import Advise, Opened, Played, Rollout, WrapAgent
from mempi.rollout.gym.agent_timeout import checked_actions, with_timeout
from mempi.rollout.gym.env_pool import EnvPool
from mempi.rollout.gym.live_episode import LiveEpisode
from mempi.rollout.mixture import route
from mempi.rollout.scheduler import Scheduler
from mempi.rollout.suite import BaseSuite
from mempi.types import Agent, Context, Episode, Request, Suite
from mempi.utils.hooks import with_defaults
from mempi.utils.seeding import derive_seed
from mempi.utils.timing import timed

log = logging.getLogger(__name__)

# The agent's batch waits for slower environments for this share of its own last turn, and no longer than this.
# Then it goes on without them, and they work while it does.
PATIENCE_SHARE = 0.25
PATIENCE_SECONDS = 1.0


class GymRollout(Rollout):
    """A suite and an agent. An exception in either ends an episode as a fault.

    `batch_size` episodes are in play at once. A memory is asked again after every `ask_every` steps, and with
    `ask_after_error` after an action that went wrong. A user's own agent has `timeout` seconds for each batch of turns.
    """

    has_turns = True

    def __init__(
        self,
        suite: Suite,
        agent: Agent,
        seed: int = 0,
        batch_size: int = 32,
        max_steps: int | None = None,
        ask_every: int | None = None,
        ask_after_error: bool = False,
        timeout: float | None = None,
    ) -> None:
        self.suite = with_defaults(suite, BaseSuite)
        self.asks_during_episode = bool(ask_every or ask_after_error)
        self._seed = seed
        self._batch_size = batch_size
        self._max_steps = max_steps
        self._ask_every = ask_every
        self._ask_after_error = ask_after_error
        self._timeout = timeout
        self._guessed_suites: set[str] = set()
        self._pool = EnvPool(self.suite, batch_size)
        self._starts: dict[str, Context] = {}
        self._advise: Advise | None = None
        self._acting_seconds = math.inf
        self._use_agent(agent)

    def with_agent(self, agent: Agent) -> "GymRollout":
        """A rollout with another agent, on this one's environments."""
        other = copy(self)
        other._use_agent(agent)
        return other

    def with_memory(self, advise: Advise | None, wrap: WrapAgent | None = None) -> Rollout:
        if not wrap and not (advise and self.asks_during_episode):
            return self
        other = copy(self)
        other._advise = advise
        other.deterministic = False
        if wrap:
            other._actor = wrap(self._agent)
            if other._actor is not self._agent:
                other._listeners = [with_defaults(other._actor, BaseAgent), *self._listeners]
                other.resumable = False  # the memory may have changed since
        return other

    def open_tasks(self, task_ids: Sequence[str]) -> Opened:
        new = [place for place, task_id in enumerate(task_ids) if task_id not in self._starts]
        yield from [(place, self._starts[each]) for place, each in enumerate(task_ids) if each in self._starts]
        with closing(self._run([Request(task_ids[place]) for place in new], only_open=True)) as opened:
            for place, episode in opened:
                yield new[place], episode if episode.fault else self._starts[episode.task.id]

    def play(self, requests: Sequence[Request]) -> Played:
        return self._run(requests, only_open=False)

    def close(self) -> None:
        self._pool.close()

    def _use_agent(self, agent: Agent) -> None:
        agent = with_timeout(agent, self._timeout)
        hooks = with_defaults(agent, BaseAgent)
        self._agent = agent
        self._actor = agent  # the agent, or a memory that acts in its place
        self._listeners = [hooks]
        self.language_model = hooks.language_model
        self.deterministic = hooks.deterministic and self.suite.deterministic

    def _run(self, requests: Sequence[Request], only_open: bool) -> Played:
        waiting = deque(enumerate(requests))
        running: dict[int, LiveEpisode] = {}
        sampled = any(request.temperature for request in requests)  # what a model samples depends on its batch
        try:
            while waiting or running:
                for place, request in self._admit(waiting, self._batch_size - len(running)):
                    running[place] = self._begin(request)
                ready = {}
                for place in self._wait(running, sampled):
                    live = running[place]
                    ended = self._settle(live)
                    if not ended and only_open:
                        self._pool.take_back(live.task.id, live.env)
                        ended = Episode(live.task, live.start, (), "failure")
                    if ended:
                        yield place, self._finish(running.pop(place), ended)
                    else:
                        ready[place] = running[place] = running.pop(place)  # to the back of the queue
                for (place, live), action in zip(ready.items(), self._act(list(ready.values())), strict=True):
                    if isinstance(action, BaseException):
                        self._pool.take_back(live.task.id, live.env)
                        yield place, self._finish(running.pop(place), live.fault("agent", action))
                    else:
                        live.pending = self._pool.submit(live.task.id, partial(live.step, action))
        finally:
            self._pool.recall()
            for live in running.values():
                self._finish(live, live.fault("run", InterruptedError("it was stopped")))

    def _admit(self, waiting: deque[tuple[int, Request]], room: int) -> Iterator[tuple[int, Request]]:
        while room and waiting and self._pool.has_room(waiting[0][1].task_id):
            room -= 1
            yield waiting.popleft()

    def _begin(self, request: Request) -> LiveEpisode:
        live = LiveEpisode(request, self._max_steps)
        task_id = request.task_id
        part, inner_id = route(self.suite, task_id)
        try:
            live.env = self._pool.lend(task_id)
        except Exception as error:
            live.pending.set_exception(error)
            return live
        begin = partial(live.begin, inner_id, derive_seed(self._seed, task_id), part.deterministic)
        live.pending = self._pool.submit(task_id, begin)
        return live

    def _wait(self, running: dict[int, LiveEpisode], sampled: bool) -> list[int]:
        """The episodes whose environment has answered."""
        futures: list[Future[Any]] = [live.pending for live in running.values()]
        wait(futures, return_when=FIRST_COMPLETED)
        wait(futures, min(math.inf if sampled else PATIENCE_SHARE * self._acting_seconds, PATIENCE_SECONDS))
        return [place for place, live in running.items() if live.pending.done()]

    def _settle(self, live: LiveEpisode) -> Episode | None:
        """The episode, if the environment's answer has ended it."""
        error = live.pending.exception()
        if isinstance(error, MempiError):
            raise error
        ended = live.fault("environment", error) if error else live.pending.result()
        if ended and live.env is not None:
            self._pool.take_back(live.task.id, live.env, broken=error is not None)
        if not ended and not live.steps:
            self._starts.setdefault(live.task.id, live.context)
        if live.outcome_was_guessed:
            self._warn_of_guess(route(self.suite, live.task.id)[0].name)
        return ended

    def _warn_of_guess(self, suite_name: str) -> None:
        if suite_name not in self._guessed_suites:
            self._guessed_suites.add(suite_name)
            log.warning(
                '%s ends episodes without info["success"], so success is guessed: any positive last reward counts. '
                "State it in info, or with env=gym give the total reward of a success as env.success_reward",
                suite_name,
            )

    def _finish(self, live: LiveEpisode, episode: Episode) -> Episode:
        for listener in self._listeners if live.agent_had_turn else ():
            listener.end_episode(live.id, episode)
        return episode

    def _hint_is_due(self, live: LiveEpisode) -> bool:
        taken = len(live.steps)
        periodic = self._ask_every is not None and taken % self._ask_every == 0
        return taken > len(live.request.prefix) and (periodic or (self._ask_after_error and live.steps[-1].error))

    def _act(self, ready: Sequence[LiveEpisode]) -> Sequence[str | Exception]:
        if not ready:
            return []
        if self._advise and (asking := list(filter(self._hint_is_due, ready))):
            for live, guidance in zip(asking, self._advise([live.context for live in asking]), strict=True):
                live.hint = guidance.text or live.hint  # silence leaves the last hint standing
        for live in ready:
            live.agent_had_turn = True
        started = time.monotonic()
        try:
            with timed("the agent"):
                actions = checked_actions(self._actor, [live.turn for live in ready])
        except MempiError:
            raise
        except Exception as error:
            return [error] * len(ready)
        self._acting_seconds = time.monotonic() - started
        for live in ready:
            live.seconds += self._acting_seconds / len(ready)
        return actions


def gym_scheduler(
    suite: Suite, agent: Agent, seed: int = 0, retries: int = 2, max_fault_share: float = 0.2, **options: Any
) -> Scheduler:
    """A scheduler on a new `GymRollout`, which gets the other options."""
    return Scheduler(GymRollout(suite, agent, seed, **options), seed, retries, max_fault_share)
