"""What waits to be played. A rollout takes from it whenever it has room, so no episode waits for another's batch."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextvars import Context
from dataclasses import dataclass
from threading import Lock
from typing import TypeVar

from mempi.types import Request

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    """A request, and the `place` under which its result is given back."""

    place: int
    request: Request
    only_open: bool = False  # only the task's start is wanted
    variables: Context | None = None  # of another thread that asked; they name its journal

    def run(self, call: Callable[[], T]) -> T:
        """Makes a call on behalf of whoever asked."""
        return self.variables.run(call) if self.variables is not None else call()


class JobQueue:
    """A fixed list of jobs, or with `stays_open` one that other threads add to until it is abandoned."""

    def __init__(self, jobs: Iterable[Job] = (), stays_open: bool = False) -> None:
        self._urgent: deque[Job] = deque()
        self._withdrawn: set[int] = set()
        self._others = deque(jobs)
        self._stays_open = stays_open
        self._arrival: Future[None] = Future()
        self._lock = Lock()
        self.is_abandoned = False

    @classmethod
    def of(cls, requests: Sequence[Request], only_open: bool = False) -> "JobQueue":
        """A job for each request."""
        return cls(Job(place, request, only_open) for place, request in enumerate(requests))

    def is_done(self, running: int) -> bool:
        """Whether a rollout with this many episodes under way may stop."""
        return self.is_abandoned or not (running or self.first or self._stays_open)

    @property
    def first(self) -> Job | None:
        """The job to start next. It stays in the queue until it is `take`n."""
        while waiting := self._urgent or self._others:
            if waiting[0].place not in self._withdrawn:
                return waiting[0]
            waiting.popleft()
        return None

    def take(self, job: Job) -> None:
        """Removes the job that `first` gave."""
        (self._urgent if self._urgent and self._urgent[0] is job else self._others).popleft()

    def put(self, job: Job, is_urgent: bool) -> None:
        """Any thread may call this. Urgent jobs go before all others."""
        (self._urgent if is_urgent else self._others).append(job)
        self._announce()

    def withdraw(self, place: int) -> None:
        """That job is dropped, unless it has been started."""
        self._withdrawn.add(place)

    def abandon(self) -> None:
        """The rollout drops what is under way, and stops."""
        self.is_abandoned = True
        self._announce()

    def next_change(self) -> "Future[None]":
        """Done at the next `put` or `abandon`. Ask for it before looking at the queue, so that none is missed."""
        with self._lock:
            if self._arrival.done() and not self.is_abandoned:
                self._arrival = Future()
            return self._arrival

    def _announce(self) -> None:
        with self._lock:
            if not self._arrival.done():
                self._arrival.set_result(None)
