"""Plays episodes in a thread of their own, so that the agent works on while the guide is trained."""

from collections.abc import Generator, Sequence
from contextlib import closing
from contextvars import copy_context
from itertools import count
from queue import SimpleQueue
from threading import Lock, Thread, local
from typing import Any

from mempi.rollout.base import Opened, Played, Rollout
from mempi.rollout.job_queue import Job, JobQueue
from mempi.types import Request

CLOSE_SECONDS = 30.0  # a call that hangs must not keep the run from ending

Inbox = SimpleQueue[tuple[int, Any] | BaseException]


class PlayerThread(Thread):
    """The one thread on which a `BackgroundRollout` runs its rollout."""


class BackgroundRollout(Rollout):
    """Any number of threads may `play` at once. Their requests share the rollout's room, in the order of asking."""

    def __init__(self, rollout: Rollout) -> None:
        self.suite = rollout.suite
        self.deterministic = rollout.deterministic
        self.has_turns = rollout.has_turns
        self.resumable = rollout.resumable
        self._queue = JobQueue(stays_open=True)
        self._numbers = count()
        self._askers: dict[int, tuple[Inbox, int]] = {}  # by job; each with its own place for the result
        self._error: BaseException | None = None
        self._lock = Lock()
        self._caller = local()
        self._thread = PlayerThread(target=self._run, args=(rollout,), name="mempi-episodes", daemon=True)
        self._thread.start()

    def open_tasks(self, task_ids: Sequence[str]) -> Opened:
        """These go first, as the next hints cannot be written without them."""
        return self._ask([Request(task_id) for task_id in task_ids], only_open=True, is_urgent=True)

    def play(self, requests: Sequence[Request]) -> Played:
        """A thread that asks again is retrying faults. Those go first, or its batch would end after all later ones."""
        is_retry = hasattr(self._caller, "has_played")
        self._caller.has_played = True
        return self._ask(requests, only_open=False, is_urgent=is_retry)

    def close(self) -> None:
        """Abandons what is under way. The rollout itself stays open."""
        self._queue.abandon()
        self._thread.join(CLOSE_SECONDS)

    def _ask(self, requests: Sequence[Request], only_open: bool, is_urgent: bool) -> Generator[Any, None, None]:
        inbox: Inbox = SimpleQueue()
        with self._lock:
            if self._error:
                raise self._error
            for place, request in enumerate(requests):
                number = next(self._numbers)
                self._askers[number] = inbox, place
                self._queue.put(Job(number, request, only_open, copy_context()), is_urgent)
        try:
            for _ in requests:
                if isinstance(arrived := inbox.get(), BaseException):
                    raise arrived
                yield arrived
        finally:
            self._withdraw(inbox)

    def _withdraw(self, inbox: Inbox) -> None:
        """Nobody would keep the episodes that this inbox waits for, so they must not be paid for."""
        with self._lock:
            for number, (askers_inbox, _) in self._askers.items():
                if askers_inbox is inbox:
                    self._queue.withdraw(number)

    def _run(self, rollout: Rollout) -> None:
        ending: BaseException = InterruptedError("the episodes were abandoned")
        try:
            with closing(_play_queue(rollout, self._queue)) as results:
                for number, result in results:
                    self._deliver(number, result)
                    if self._queue.is_abandoned:
                        break
        except BaseException as error:
            ending = error
        with self._lock:
            self._error = ending
            for inbox, _ in self._askers.values():
                inbox.put(ending)

    def _deliver(self, number: int, result: Any) -> None:
        with self._lock:
            inbox, place = self._askers.pop(number)
            inbox.put((place, result))


def _play_queue(rollout: Rollout, queue: JobQueue) -> Opened:
    """An inherited `play_queue` would go past a subclass's own `play`."""
    owner = next(each for each in type(rollout).__mro__ if {"play", "play_queue"} & vars(each).keys())
    return rollout.play_queue(queue) if "play_queue" in vars(owner) else Rollout.play_queue(rollout, queue)
