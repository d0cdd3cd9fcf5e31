"""A signal or the spending cap first saves, with all ranks, and only then does what it would have done."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any, TypeVar

from mempi.errors import SpendingCapError
from mempi_eval.ranks.team import Team

log = logging.getLogger(__name__)

T = TypeVar("T")

WATCHED = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)  # submitit requeues on the last
NUDGE = signal.SIGURG  # from a rank's own watcher, when another rank is stopping


class _Halt(BaseException):
    pass


class Interruptions:
    """Work in `together` changes no weight, so it is dropped at once. Any other work is finished first."""

    def __init__(self, team: Team, save: Callable[[], None]) -> None:
        self._team = team
        self._save = save
        self._previous: dict[int, Any] = {}
        self._caught: list[int] = []
        self._droppable = False
        self._nudged = -1

    def __enter__(self) -> "Interruptions":
        if threading.current_thread() is threading.main_thread():
            for number in [*(each for each in WATCHED if callable(signal.getsignal(each))), NUDGE]:
                self._previous[number] = signal.signal(number, self._catch)
            self._team.on_beat = self._listen
        return self

    def __exit__(self, *_: object) -> None:
        self._team.on_beat = lambda store: None
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        self._deliver()  # after a failure too, or a pre-empted job would not be requeued

    def together(self, work: Callable[[], T], inside: Callable[[], AbstractContextManager[None]] = nullcontext) -> T:
        """All ranks call this. Where a signal's own handler lets the run go on, the work is done again."""
        while True:
            done = []
            cap = None
            with inside():
                try:
                    try:
                        self._droppable = True
                        done += [] if self._caught else [work()]
                    finally:
                        self._droppable = False
                except _Halt:
                    done = []
                except SpendingCapError as error:
                    cap = str(error)
            if not done and self._team.store:
                self._team.store.set(f"halt/{self._team.meetings}", "1")
            reports = self._team.gather((bool(done), cap))
            if all(finished for finished, _ in reports):
                return done[0]
            log.info("saving a checkpoint")
            self._save()
            if caps := [cap for _, cap in reports if cap]:
                raise SpendingCapError(caps[0])
            self._deliver()

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """For a piece of the work in `together` that must not be left half done."""
        droppable = self._droppable
        self._droppable = False
        yield
        self._droppable = droppable
        if droppable and self._caught:
            raise _Halt

    def _catch(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self._caught:  # a second Ctrl-C does not wait
            self._previous[number](number, frame)
        if number != NUDGE:
            self._caught.append(number)
        if self._droppable and (number != NUDGE or self._nudged == self._team.meetings):
            self._droppable = False
            raise _Halt

    def _deliver(self) -> None:
        while self._caught:
            number = self._caught.pop(0)
            self._previous[number](number, None)

    def _listen(self, store: Any) -> None:
        now = self._team.meetings
        if self._droppable and store.check([f"halt/{now}"]):
            self._nudged = now
            signal.pthread_kill(threading.main_thread().ident or 0, NUDGE)
