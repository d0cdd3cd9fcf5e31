"""Plays episodes side by side, so that the agent acts on a batch of turns."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import partial

from mempi.errors import MempiError
from mempi.rollout.gym.env_pool import EnvPool
from mempi.rollout.gym.live_episode import LiveEpisode, Request
from mempi.rollout.mixture import route
from mempi.types import Agent, Context, Episode, Guidance, Suite
from mempi.utils.seeding import derive_seed
from mempi.utils.timing import timed

# The agent's batch waits for slower environments for this share of its own last turn, and no longer than this.
# Then it goes on without them, and they work while it does.
PATIENCE_SHARE = 0.25
PATIENCE_SECONDS = 1.0

Advise = Callable[[Sequence[Context]], Sequence[Guidance]]


@dataclass(frozen=True)
class Asking:
    """When a memory is asked again during an episode."""

    every: int | None = None
    after_error: bool = False

    def __bool__(self) -> bool:
        return bool(self.every or self.after_error)

    def due(self, live: LiveEpisode) -> bool:
        taken = len(live.steps)
        periodic = self.every is not None and taken % self.every == 0
        return taken > len(live.request.prefix) and (periodic or (self.after_error and live.steps[-1].error))


class BatchPlayer:
    """One try at each request. An exception in the environment or the agent ends an episode as a fault."""

    def __init__(self, suite: Suite, seed: int, size: int, max_steps: int | None, asking: Asking) -> None:
        self._suite = suite
        self._seed = seed
        self._size = size
        self._max_steps = max_steps
        self._asking = asking
        self.pool = EnvPool(suite, size)
        self.starts: dict[str, Context] = {}
        self._acting_seconds = math.inf

    def play(
        self, requests: Sequence[Request], agent: Agent | None, advise: Advise | None = None
    ) -> Generator[tuple[int, Episode], None, None]:
        """Episodes as they end, with their places. Without an agent, tasks are only opened, to fill `starts`."""
        waiting = deque(enumerate(requests))
        running: dict[int, tuple[LiveEpisode, Future[Episode | None]]] = {}
        sampled = any(request.temperature for request in requests)  # what a model samples depends on its batch
        try:
            while waiting or running:
                for index, request in self._admit(waiting, self._size - len(running)):
                    live = LiveEpisode(request, self._max_steps)
                    running[index] = live, self._begin(live)
                futures = [future for _, future in running.values()]
                wait(futures, return_when=FIRST_COMPLETED)
                wait(futures, min(math.inf if sampled else PATIENCE_SHARE * self._acting_seconds, PATIENCE_SECONDS))
                ready = {}
                for index in [index for index, (_, future) in running.items() if future.done()]:
                    live, future = running.pop(index)
                    if ended := self._settle(live, future):
                        yield index, ended
                    elif agent is None:
                        self.pool.take_back(live.task.id, live.env)
                        yield index, Episode(live.task, live.start, (), "failure")
                    else:
                        ready[index] = live
                actions = self._act(list(ready.values()), agent, advise) if agent and ready else []
                for (index, live), action in zip(ready.items(), actions, strict=True):
                    if isinstance(action, BaseException):
                        self.pool.take_back(live.task.id, live.env)
                        yield index, live.fault("agent", action)
                    else:
                        running[index] = live, self.pool.submit(live.task.id, partial(live.step, action))
        finally:
            self.pool.recall()

    def _admit(self, waiting: deque[tuple[int, Request]], room: int) -> Iterator[tuple[int, Request]]:
        while room and waiting and self.pool.has_room(waiting[0][1].task_id):
            room -= 1
            yield waiting.popleft()

    def _begin(self, live: LiveEpisode) -> "Future[Episode | None]":
        task_id = live.task.id
        part, inner_id = route(self._suite, task_id)
        try:
            live.env = self.pool.lend(task_id)
        except Exception as error:
            failed: Future[Episode | None] = Future()
            failed.set_exception(error)
            return failed
        return self.pool.submit(
            task_id, partial(live.begin, inner_id, derive_seed(self._seed, task_id), part.deterministic)
        )

    def _settle(self, live: LiveEpisode, future: "Future[Episode | None]") -> Episode | None:
        error = future.exception()
        if isinstance(error, MempiError):
            raise error
        ended = live.fault("environment", error) if error else future.result()
        if ended and live.env is not None:
            self.pool.take_back(live.task.id, live.env, broken=error is not None)
        if not ended and not live.steps:
            self.starts.setdefault(live.task.id, live.context)
        return ended

    def _act(self, ready: Sequence[LiveEpisode], agent: Agent, advise: Advise | None) -> Sequence[str | Exception]:
        if advise and (asking := [live for live in ready if self._asking.due(live)]):
            for live, guidance in zip(asking, advise([live.context for live in asking]), strict=True):
                live.hint = guidance.text or live.hint  # silence leaves the last hint standing
        started = time.monotonic()
        try:
            with timed("the agent"):
                actions = list(agent.act([live.turn for live in ready]))
        except MempiError:
            raise
        except Exception as error:
            return [error] * len(ready)
        if len(actions) != len(ready) or not all(isinstance(action, str | Exception) for action in actions):
            raise MempiError(f"{type(agent).__name__}.act must return one string for each turn")
        self._acting_seconds = time.monotonic() - started
        for live in ready:
            live.seconds += self._acting_seconds / len(ready)
        return actions
