"""Limits how many requests an endpoint has under way."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition

REPLIES_TO_WIDEN = 50


class Slots:
    """Allows up to `most` requests at once, and fewer for a while after a server ran out of room for them."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._allowed = most
        self._under_way = 0
        self._replies = 0  # since `_allowed` last changed
        self._changed = Condition()

    @contextmanager
    def taken(self) -> Iterator[int]:
        """Waits for a slot and holds it. Yields how many requests were allowed at once as it began."""
        with self._changed:
            self._changed.wait_for(lambda: self._under_way < self._allowed)
            self._under_way += 1
            allowed = self._allowed
        try:
            yield allowed
        finally:
            with self._changed:
                self._under_way -= 1
                self._changed.notify(max(self._allowed - self._under_way, 0))

    def narrow(self, too_many: int) -> bool:
        """Allows at most half of `too_many`, and says whether that is fewer than before."""
        with self._changed:
            before = self._allowed
            self._allowed = min(before, max(too_many // 2, 1))
            self._replies = 0
            return self._allowed < before

    def count_reply(self) -> None:
        """Allows one request more after a run of replies."""
        with self._changed:
            self._replies += 1
            if self._replies >= REPLIES_TO_WIDEN and self._allowed < self._most:
                self._allowed += 1
                self._replies = 0
                self._changed.notify()
