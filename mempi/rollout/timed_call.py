"""Calls of a user's code that run beside the dispatcher, which gives each up when its time has run out."""

import inspect
import math
import time
from collections.abc import Awaitable, Callable, Collection, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from threading import TIMEOUT_MAX
from typing import Any, ClassVar

from mempi.rollout.faults import FaultError
from mempi.utils.background import DaemonThreads, run_on_event_loop

_BEING_STARTED: ContextVar["TimedCall"] = ContextVar("timed_call")


@dataclass(frozen=True)
class Raised:
    """An error as a call's result. A future cannot carry every kind, such as StopIteration or SystemExit."""

    error: BaseException


class OverdueError(FaultError):
    """A call was given up, as its time had run out."""


class TimedCall:
    """A call under way. Its `timeout`, which `option` sets, runs from when it begins and not while it is `queued`.

    `start` returns a future of what the call returns, or of `Raised`. Cancelling that future abandons the call.
    """

    _queue_moved_at: ClassVar[float] = 0.0  # when any queued call last began; the process has one event loop

    def __init__(self, start: Callable[[], "Future[Any]"], timeout: float, option: str) -> None:
        self.timeout = timeout
        self.started_at = time.monotonic()
        self.is_queued = False
        self.queue_has_a_limit = False
        self._option = option
        token = _BEING_STARTED.set(self)
        try:
            self.future = start()
        finally:
            _BEING_STARTED.reset(token)

    @property
    def deadline(self) -> float:
        """When to give it up. A queued call is given up only if its queue stands still for the whole time-out."""
        if not self.is_queued:
            return self.started_at + self.timeout
        if self.queue_has_a_limit:
            return math.inf
        return max(self.started_at, TimedCall._queue_moved_at) + self.timeout

    @property
    def is_over(self) -> bool:
        """Whether it has ended or run out of time."""
        return self.future.done() or time.monotonic() >= self.deadline

    def begin(self) -> None:
        """The call has left its queue."""
        self.started_at = TimedCall._queue_moved_at = time.monotonic()
        self.is_queued = False

    def outcome(self) -> Any:
        """What it returned, or `Raised`. A call that has not ended is abandoned, with an `OverdueError`."""
        if not self.future.cancel():
            return self.future.result()
        if self.is_queued:
            cause = f"it could not begin in {self.timeout:g} s, as another blocks the event loop"
            return Raised(OverdueError(cause, "outage"))
        return Raised(OverdueError(f"no result in {self.timeout:g} s ({self._option})", "timeout"))


def wait_for_any(calls: Collection[TimedCall], others: Iterable["Future[Any]"] = ()) -> None:
    """Returns once a call may be over, or one of the other futures is done."""
    now = time.monotonic()
    # A queued call may begin at any moment, and then has no more than its time-out.
    patience = min((min(call.deadline - now, call.timeout) for call in calls), default=math.inf)
    futures = [*(call.future for call in calls), *others]
    wait(futures, max(patience, 0) if patience < TIMEOUT_MAX else None, FIRST_COMPLETED)


def queued(has_a_limit: bool = False) -> Callable[[], None]:
    """Stops the clock of the `TimedCall` that is being started, and returns the function that starts it again.

    `has_a_limit` promises that the wait ends by itself, with an error if need be.
    """
    call = _BEING_STARTED.get(None)
    if call is None:
        return lambda: None
    call.is_queued = True
    call.queue_has_a_limit = has_a_limit
    return call.begin


def start_call(function: Callable[[], Any], threads: DaemonThreads | None) -> "Future[Any]":
    """A plain function runs in one of `threads`, or with None in this one. An async one runs on the event loop."""
    if threads and not inspect.iscoroutinefunction(function):
        return run_on_event_loop(_in_thread(function, threads))
    returned = _guarded(function)
    if inspect.isawaitable(returned):
        return _start_on_event_loop(returned)
    done: Future[Any] = Future()
    done.set_result(returned)
    return done


def _guarded(function: Callable[[], Any]) -> Any:
    """What the function returns, or `Raised`."""
    try:
        return function()
    except BaseException as error:
        return Raised(error)


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    """What the awaitable gives, or `Raised`."""
    try:
        return await awaitable
    except BaseException as error:  # a cancellation too, after which nobody waits for the result
        return Raised(error)


async def _in_thread(function: Callable[[], Any], threads: DaemonThreads) -> Any:
    returned = await threads.run(partial(_guarded, function))
    return await _awaited(returned) if inspect.isawaitable(returned) else returned  # as a lambda may return


def _start_on_event_loop(awaitable: Awaitable[Any]) -> "Future[Any]":
    """Other calls may keep the loop busy, so this one's time begins with its first step and ends with its last."""
    begin = queued()
    result: Future[Any] = Future()

    async def run() -> None:
        begin()
        returned = await _awaited(awaitable)
        with suppress(InvalidStateError):  # it was abandoned
            result.set_result(returned)

    running = run_on_event_loop(run())
    result.add_done_callback(lambda _: running.cancel())
    return result
