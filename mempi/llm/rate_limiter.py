"""Spaces requests out, across threads."""

import time
from threading import Event, Lock


class RateLimiter:
    """Keeps requests and tokens under their limits by spacing requests evenly. None means no limit."""

    def __init__(self, requests_per_minute: float | None, tokens_per_minute: float | None) -> None:
        self._request_seconds = 60 / requests_per_minute if requests_per_minute else 0.0
        self._token_seconds = 60 / tokens_per_minute if tokens_per_minute else 0.0
        self._next = 0.0
        self._lock = Lock()

    def wait_turn(self, tokens: int, stop: Event) -> None:
        """Blocks until a request of about `tokens` tokens may be sent, or until `stop` is set."""
        while not stop.is_set():
            with self._lock:
                now = time.monotonic()
                if (wait := self._next - now) <= 0:
                    self._next = now + max(self._request_seconds, tokens * self._token_seconds)
                    return
            stop.wait(wait)

    def pause(self, seconds: float) -> None:
        """Holds back every thread: a rate limit is the account's, not one request's."""
        with self._lock:
            self._next = max(self._next, time.monotonic() + seconds)
