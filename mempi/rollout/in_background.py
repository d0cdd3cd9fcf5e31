"""Plays episodes in a thread of their own, so that the agent works on while the guide is trained."""

from concurrent.futures import Future
from contextlib import closing
from contextvars import copy_context
from dataclasses import dataclass, field
from itertools import count
from queue import SimpleQueue
from threading import Lock, Semaphore, Thread

from mempi.rollout.base import Rollout
from mempi.rollout.dispatcher import DispatchedRollout, dispatcher_for
from mempi.rollout.player import Ended, Job, Player
from mempi.types import Context, Episode

CLOSE_SECONDS = 30.0  # a call that hangs must not keep the run from ending
OPENINGS = -1  # the first priority, as the next hints cannot be written without them


@dataclass
class Inbox:
    """Where one batch's results arrive. `kept` is released once for each job, when its result is stored or unwanted."""

    arrivals: SimpleQueue[tuple[Job, Context | Episode] | BaseException] = field(default_factory=SimpleQueue)
    kept: Semaphore = field(default_factory=lambda: Semaphore(0))


class PlayerThread(Thread):
    """The one thread on which a `BackgroundRollout` runs its rollout."""


class BackgroundRollout(DispatchedRollout):
    """Any number of threads may play at once. They share the rollout's room, and the oldest batch goes first."""

    def __init__(self, rollout: Rollout) -> None:
        self.suite = rollout.suite
        self.deterministic = rollout.deterministic
        self.has_turns = rollout.has_turns
        self.resumable = rollout.resumable
        self.dispatcher = dispatcher_for(rollout)
        self._batch_numbers = count()
        self._inboxes: dict[Job, Inbox] = {}
        self._error: BaseException | None = None
        self._lock = Lock()
        self._thread = PlayerThread(target=self._run, name="mempi-episodes", daemon=True)
        self._thread.start()

    def new_player(self) -> Player:
        return _Relay(self, next(self._batch_numbers))

    def submit(self, job: Job, priority: int, inbox: Inbox) -> None:
        """The inbox gets the job's result, or the error that ended the thread."""
        with self._lock:
            if self._error:
                raise self._error
            self._inboxes[job] = inbox
        self.dispatcher.submit(job, priority)

    def close(self) -> None:
        """Abandons what is under way. The rollout itself stays open."""
        self.dispatcher.abandon()
        self._thread.join(CLOSE_SECONDS)

    def _run(self) -> None:
        ending: BaseException = InterruptedError("the episodes were abandoned")
        try:
            with closing(self.dispatcher.results(stays_open=True)) as results:
                for job, result in results:
                    inbox = self._inboxes.pop(job)
                    inbox.arrivals.put((job, result))
                    inbox.kept.acquire()  # no job starts before that, so a kill loses only those under way
                    if self.dispatcher.is_abandoned:  # it may be in the middle of a whole batch
                        break
        except BaseException as error:
            ending = error
        with self._lock:
            self._error = ending
            for inbox in self._inboxes.values():
                inbox.arrivals.put(ending)


class _Relay(Player):
    """Passes one batch's jobs on to the background thread, and waits for their results."""

    def __init__(self, background: BackgroundRollout, batch_number: int) -> None:
        self._background = background
        self._batch_number = batch_number
        self._jobs: set[Job] = set()
        self._inbox = Inbox()

    @property
    def under_way(self) -> int:
        return len(self._jobs)

    def has_room(self, job: Job) -> bool:
        return True

    def start(self, job: Job) -> None:
        if job.variables is None:
            job.variables = copy_context()
        self._jobs.add(job)
        self._background.submit(job, OPENINGS if job.only_open else self._batch_number, self._inbox)

    def advance(self, news: "Future[None]", has_backlog: bool) -> Ended:
        arrived = self._inbox.arrivals.get()
        if isinstance(arrived, BaseException):
            raise arrived
        job, result = arrived
        yield job, result
        self._inbox.kept.release()
        self._jobs.remove(job)

    def close(self) -> None:
        """Nobody would keep these episodes, so they must not be paid for."""
        self._background.dispatcher.withdraw(self._jobs)
        for _ in self._jobs:
            self._inbox.kept.release()
