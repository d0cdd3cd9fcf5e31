"""Signals during training: all ranks save a checkpoint, and only then does the signal have its usual effect."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any, TypeVar

from mempi.errors import SpendingCapError
from mempi.runtime.distributed.world import HALT_SIGNAL, World

log = logging.getLogger(__name__)

T = TypeVar("T")

WATCHED = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)  # submitit requeues on the last


class _Halt(KeyboardInterrupt):
    """An interrupt, so that an episode in the main thread does not take it for the agent's fault."""


class Interruptions:
    """Work in `run_interruptible` changes no weight, so it is dropped at once. Any other work is finished first."""

    def __init__(self, world: World, save: Callable[[], None]) -> None:
        self._world = world
        self._save = save
        self._previous: dict[int, Any] = {}
        self._caught: list[int] = []

    def __enter__(self) -> "Interruptions":
        if threading.current_thread() is threading.main_thread():
            for number in [*(each for each in WATCHED if callable(signal.getsignal(each))), HALT_SIGNAL]:
                self._previous[number] = signal.signal(number, self._catch)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        self._deliver()  # after a failure too, or a pre-empted job would not be requeued

    def run_interruptible(
        self, work: Callable[[], T], inside: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> T:
        """All ranks call this. If any is stopped, all save; where the run then goes on, the work is done again."""
        while True:
            done = []
            cap = None
            with inside():
                try:
                    try:
                        self._world.interruptible = True
                        done += [] if self._caught else [work()]
                    finally:
                        self._world.interruptible = False
                except _Halt:
                    done = []
                except SpendingCapError as error:
                    cap = str(error)
            if not done:
                self._world.request_halt()
            reports = self._world.all_gather((bool(done), cap))
            if all(finished for finished, _ in reports):
                return done[0]
            log.info("saving a checkpoint")
            self._save()
            if caps := [cap for _, cap in reports if cap]:
                raise SpendingCapError(caps[0])
            self._deliver()

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """For a piece of the work in `run_interruptible` that must not be left half done."""
        interruptible = self._world.interruptible
        self._world.interruptible = False
        yield
        self._world.interruptible = interruptible
        if interruptible and self._caught:
            raise _Halt

    def _catch(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self._caught:  # a second Ctrl-C does not wait
            self._previous[number](number, frame)
        if number != HALT_SIGNAL:
            self._caught.append(number)
        if self._world.interruptible and (number != HALT_SIGNAL or self._world.halt_requested):
            self._world.interruptible = False
            raise _Halt

    def _deliver(self) -> None:
        while self._caught:
            number = self._caught.pop(0)
            self._previous[number](number, None)
