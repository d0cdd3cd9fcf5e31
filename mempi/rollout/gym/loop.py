"""The Gymnasium loop. Episodes go side by side: each at its own pace, or in batches for an agent that needs them."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from copy import copy
from functools import partial
from threading import Event
from typing import Any, cast

from mempi.agents.base import BaseAgent
from mempi.errors import MempiError
from mempi.rollout.base import Advise, Opened, Played, Rollout, WrapAgent
from mempi.rollout.gym.agent_timeout import AgentTimeoutError, checked_actions, is_built_in, with_timeout
from mempi.rollout.gym.env_pool import EnvPool
from mempi.rollout.gym.live_episode import LiveEpisode
from mempi.rollout.gym.lone_turns import LoneTurns, acts_alone
from mempi.rollout.job_queue import Job, JobQueue
from mempi.rollout.mixture import route
from mempi.rollout.occupancy import BATCH_SIZE, ENVIRONMENTS, NO_WORK, OCCUPANCY, WORKERS
from mempi.rollout.scheduler import Scheduler
from mempi.rollout.suite import BaseSuite
from mempi.types import Agent, Context, Episode, Request, Suite
from mempi.utils.background import DaemonThreads
from mempi.utils.hooks import with_defaults
from mempi.utils.seeding import derive_seed
from mempi.utils.timing import timed

# The agent's batch waits for slower environments for this share of its own last turn, and no longer than this.
# Then it goes on without them, and they work while it does.
PATIENCE_SHARE = 0.25
PATIENCE_SECONDS = 1.0


class GymRollout(Rollout):
    """A suite and an agent. An exception in either ends an episode as a fault.

    `batch_size` episodes are in play at once. A memory is asked again after every `ask_every` steps, and with
    `ask_after_error` after an action that went wrong. A user's own agent has `timeout` seconds for each call.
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
        self._pool = EnvPool(self.suite, batch_size)
        self._threads = DaemonThreads()
        self._starts: dict[str, Context] = {}
        self._isolated: set[Request] = set()  # the agent's whole batch failed while these were in it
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
                other._lone_turns = None
                other.resumable = False  # the memory may have changed since
        return other

    def open_tasks(self, task_ids: Sequence[str]) -> Opened:
        return self.play_queue(JobQueue.of([Request(task_id) for task_id in task_ids], only_open=True))

    def play(self, requests: Sequence[Request]) -> Played:
        return cast(Played, self.play_queue(JobQueue.of(requests)))

    def play_queue(self, queue: JobQueue) -> Opened:
        running: dict[int, LiveEpisode] = {}
        stop = Event()
        sampled = False  # what a model samples depends on its batch
        try:
            while not queue.is_done(len(running)):
                change = queue.next_change()
                while job := queue.first:
                    task_id = job.request.task_id
                    if job.only_open and task_id in self._starts:
                        queue.take(job)
                        yield job.place, self._starts[task_id]
                    elif len(running) < self._batch_size and self._pool.has_room(task_id):
                        queue.take(job)
                        running[job.place] = self._begin(job)
                        sampled |= bool(job.request.temperature)
                    else:
                        break
                if not queue.is_done(len(running)):
                    self._wait(list(running.values()), queue, change, sampled)
                    yield from self._advance(running, stop)
        except MempiError:
            stop.set()
            wait([live.reply for live in running.values() if live.reply])  # they are paid for, and get journaled
            raise
        finally:
            stop.set()
            self._pool.recall()
            for live in running.values():
                if live.reply:
                    live.reply.cancel()
                self._finish(live, live.fault("run", InterruptedError("it was stopped")))

    def close(self) -> None:
        self._pool.close()
        self._threads.close()

    def _use_agent(self, agent: Agent) -> None:
        self._lone_turns = None
        if acts_alone(agent):
            timeout = None if is_built_in(cast(BaseAgent, agent).act_alone) else self._timeout
            self._lone_turns = LoneTurns(agent, timeout, self._threads)
        agent = with_timeout(agent, self._timeout)
        hooks = with_defaults(agent, BaseAgent)
        self._agent = agent
        self._actor = agent  # the agent, or a memory that acts in its place
        self._listeners = [hooks]
        self._turns_at_once = hooks.turns_at_once or self._batch_size
        self.language_model = hooks.language_model
        self.deterministic = hooks.deterministic and self.suite.deterministic

    def _begin(self, job: Job) -> LiveEpisode:
        live = LiveEpisode(job, self._max_steps)
        task_id = job.request.task_id
        part, inner_id = route(self.suite, task_id)
        try:
            live.env = self._pool.lend(task_id)
        except Exception as error:
            live.pending.set_exception(error)
            return live
        self._call_env(live, partial(live.begin, inner_id, derive_seed(self._seed, task_id), part.deterministic))
        return live

    def _call_env(self, live: LiveEpisode, call: Callable[[], Episode | None]) -> None:
        live.pending = self._pool.submit(live.task.id, partial(live.job.run, call))

    def _wait(self, running: Sequence[LiveEpisode], queue: JobQueue, change: "Future[None]", sampled: bool) -> None:
        """Until an environment or the agent has answered, or the queue has changed."""
        if not self._lone_turns:
            futures: list[Future[Any]] = [live.pending for live in running]
            wait([*futures, change], return_when=FIRST_COMPLETED)
            wait(futures, min(math.inf if sampled else PATIENCE_SHARE * self._acting_seconds, PATIENCE_SECONDS))
            return
        asking = sum(live.reply is not None for live in running)
        free = self._turns_at_once - asking
        # An episode that only waits for a free turn has nothing to wait on.
        futures = [live.reply or live.pending for live in running if live.reply or free or not live.is_ready]
        since = time.monotonic()
        with timed("the agent" if asking else "environments"):
            wait([*futures, change], return_when=FIRST_COMPLETED)
        stepping = min(len(running) - asking, free)
        cause = NO_WORK if not queue.first else BATCH_SIZE if len(running) == self._batch_size else WORKERS
        if running:
            OCCUPANCY.add(since, asking, {ENVIRONMENTS: stepping, cause: free - stepping})

    def _advance(self, running: dict[int, LiveEpisode], stop: Event) -> Opened:
        """Takes in every answer that has arrived, and asks the agent for the turns that follow."""
        ready = []
        for place, live in list(running.items()):
            if live.reply and live.reply.done():
                action = live.reply.result()
                live.reply = None
                live.seconds += time.monotonic() - live.asked_at
                if isinstance(action, MempiError | KeyboardInterrupt):
                    raise action
                yield from self._take_action(running, live, action)
            if place not in running or live.reply or not live.pending.done():
                continue
            if ended := None if live.is_ready else self._settle(live):
                yield place, self._finish(running.pop(place), ended)
            elif live.job.only_open:
                self._pool.take_back(live.task.id, live.env)
                yield place, self._starts[running.pop(place).task.id]
            else:
                live.is_ready = True
                ready.append(live)
        if self._lone_turns:
            ready = ready[: self._turns_at_once - sum(live.reply is not None for live in running.values())]
        self._begin_turns(ready)
        for live in ready:
            running[live.job.place] = running.pop(live.job.place)  # to the back of the queue
        if self._lone_turns:
            for live in ready:
                live.asked_at = time.monotonic()
                live.reply = live.job.run(partial(self._lone_turns.ask, live.turn, stop))
        else:
            for live, action in zip(ready, self._act(ready), strict=True):
                yield from self._take_action(running, live, action)

    def _take_action(self, running: dict[int, LiveEpisode], live: LiveEpisode, action: str | BaseException) -> Played:
        if isinstance(action, BaseException):
            self._pool.take_back(live.task.id, live.env)
            yield live.job.place, self._finish(running.pop(live.job.place), live.fault("agent", action))
        else:
            self._call_env(live, partial(live.step, action))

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
        return ended

    def _finish(self, live: LiveEpisode, episode: Episode) -> Episode:
        if not episode.fault:
            self._isolated.discard(live.request)
        for listener in self._listeners if live.agent_had_turn else ():
            listener.end_episode(live.id, episode)
        return episode

    def _hint_is_due(self, live: LiveEpisode) -> bool:
        taken = len(live.steps)
        periodic = self._ask_every is not None and taken % self._ask_every == 0
        return taken > len(live.request.prefix) and (periodic or (self._ask_after_error and live.steps[-1].error))

    def _begin_turns(self, ready: Sequence[LiveEpisode]) -> None:
        if self._advise and (asking := list(filter(self._hint_is_due, ready))):
            for live, guidance in zip(asking, self._advise([live.context for live in asking]), strict=True):
                live.hint = guidance.text or live.hint  # silence leaves the last hint standing
        for live in ready:
            live.agent_had_turn = True
            live.is_ready = False

    def _act(self, ready: Sequence[LiveEpisode]) -> Sequence[str | Exception]:
        """An episode whose batch has failed gets calls of its own, so that no hint is blamed for another's crash."""
        together = [live for live in ready if live.request not in self._isolated]
        alone = [[live] for live in ready if live.request in self._isolated]
        actions: dict[str, str | Exception] = {}
        for batch in filter(None, [together, *alone]):
            actions.update(zip([live.id for live in batch], self._act_at_once(batch), strict=True))
        return [actions[live.id] for live in ready]

    def _act_at_once(self, ready: Sequence[LiveEpisode]) -> Sequence[str | Exception]:
        started = time.monotonic()
        try:
            with timed("the agent"):
                actions = ready[0].job.run(partial(checked_actions, self._actor, [live.turn for live in ready]))
        except MempiError:
            raise
        except Exception as error:
            self._isolated.update(live.request for live in ready)
            return [error] * len(ready)
        self._acting_seconds = time.monotonic() - started
        for live, action in zip(ready, actions, strict=True):
            live.seconds += self._acting_seconds / len(ready)
            if isinstance(action, AgentTimeoutError):
                self._isolated.add(live.request)
        return actions


def gym_scheduler(
    suite: Suite, agent: Agent, seed: int = 0, retries: int = 2, max_fault_share: float = 0.2, **options: Any
) -> Scheduler:
    """A scheduler on a new `GymRollout`, which gets the other options."""
    return Scheduler(GymRollout(suite, agent, seed, **options), seed, retries, max_fault_share)
