"""What the dispatcher hands out, and what it hands it to."""

import math
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import closing
from contextvars import Context as Variables
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from mempi.errors import require
from mempi.rollout.base import Opened, Rollout
from mempi.types import Context, Episode, Request

T = TypeVar("T")


@dataclass(eq=False)
class Job:
    """One try of a request. `place` is the request's in its batch."""

    place: int
    request: Request
    only_open: bool = False  # only the task's start is wanted
    is_retry: bool = False
    variables: Variables | None = None  # they say which endpoints' replies it finds; None: the dispatcher's own
    started_at: float = math.inf

    def run(self, call: Callable[[], T]) -> T:
        """Makes a call on behalf of this job."""
        return call() if self.variables is None else self.variables.run(call)


Ended = Generator[tuple[Job, Context | Episode], None, None]


class Player:
    """The jobs that one rollout has under way. Only the dispatcher's thread calls it."""

    @property
    def under_way(self) -> int:
        """How many jobs have been started and have not ended."""
        raise NotImplementedError

    def has_room(self, job: Job) -> bool:
        """Whether the job can be started now."""
        raise NotImplementedError

    def start(self, job: Job) -> Context | None:
        """Starts the job. Returns its task's start if only that is wanted, and it is known already."""
        raise NotImplementedError

    def advance(self, news: "Future[None]", has_backlog: bool) -> Ended:
        """Waits until a job can go on or `news` is done, and yields the jobs that have ended.

        `has_backlog` says that other jobs are waiting for room.
        """
        raise NotImplementedError

    def keep_what_is_paid_for(self) -> None:
        """Called before `close` when an error stops the run."""

    def close(self) -> None:
        """Abandons what is under way."""


class WholeBatches(Player):
    """For a rollout with its own `play`, which takes a fixed list. It gets all the jobs that wait, as one batch."""

    def __init__(self, rollout: Rollout) -> None:
        self._rollout = rollout
        self._jobs: dict[int, Job] = {}  # by place in that list

    @property
    def under_way(self) -> int:
        return len(self._jobs)

    def has_room(self, job: Job) -> bool:
        return not self._jobs or job.only_open == self._jobs[0].only_open

    def start(self, job: Job) -> None:
        self._jobs[len(self._jobs)] = job

    def advance(self, news: "Future[None]", has_backlog: bool) -> Ended:
        first = self._jobs[0]
        method = "open_tasks" if first.only_open else "play"
        mistake = f"{type(self._rollout).__name__}.{method} must yield one result for each place in its list"
        with closing(first.run(partial(self._results, first.only_open))) as results:
            while ended := first.run(partial(next, results, None)):
                place, result = ended
                require(place in self._jobs, mistake)
                yield self._jobs.pop(place), result
        require(not self._jobs, mistake)

    def _results(self, only_open: bool) -> Opened:
        requests = [job.request for job in self._jobs.values()]
        if only_open:
            return self._rollout.open_tasks([request.task_id for request in requests])
        return self._rollout.play(requests)
