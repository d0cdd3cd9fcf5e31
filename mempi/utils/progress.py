"""Progress on standard error: a line every few seconds, which reads the same in a terminal and in a job's log."""

import logging
import time

log = logging.getLogger("mempi")

QUIET_SECONDS = 15.0


class Progress:
    """Counts work towards `total`. Work that ends within `QUIET_SECONDS` logs nothing."""

    def __init__(self, label: str, total: int) -> None:
        self.label = label
        self.total = total
        self.done = 0
        self._started = self._shown = time.monotonic()

    def advance(self, count: int = 1, note: str = "") -> None:
        """Counts finished items, and logs the count, the time left and `note` if a line is due."""
        self.done += count
        now = time.monotonic()
        if now - self._shown < QUIET_SECONDS:
            return
        self._shown = now
        left = f", about {(now - self._started) * (self.total / self.done - 1):.0f} s left" if self.done else ""
        log.info("%s: %d/%d%s%s", self.label, self.done, self.total, left, f" ({note})" if note else "")
