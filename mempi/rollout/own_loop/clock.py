"""The time that counts towards `env.timeout`. It runs from when an episode begins, and not while it is queued."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_CURRENT: ContextVar["EpisodeClock"] = ContextVar("episode_clock")


class EpisodeClock:
    """One episode's clock. It runs from the start, unless whatever plays the episode calls `queued`."""

    def __init__(self) -> None:
        self.started = time.monotonic()
        self.is_queued = False
        self.queue_has_a_limit = False

    @contextmanager
    def as_current(self) -> Iterator[None]:
        """Within the block, `queued` means this episode."""
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    def begin(self) -> None:
        """The episode has left the queue."""
        self.started = time.monotonic()
        self.is_queued = False

    def deadline(self, timeout: float, queue_moved_at: float) -> float:
        """When to give the episode up. A queued one is given up only if its queue stands still for as long."""
        if not self.is_queued:
            return self.started + timeout
        return math.inf if self.queue_has_a_limit else max(self.started, queue_moved_at) + timeout


def queued(has_a_limit: bool = False) -> Callable[[], None]:
    """Stops the clock of the episode that is being started, and returns the function that starts it again.

    `has_a_limit` promises that the wait ends by itself, with an error if need be.
    """
    clock = _CURRENT.get(EpisodeClock())
    clock.is_queued = True
    clock.queue_has_a_limit = has_a_limit
    return clock.begin
