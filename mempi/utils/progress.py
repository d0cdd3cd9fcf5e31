"""Counts work as it is done. A terminal's live view draws the counts, and elsewhere each logs a line now and then."""

import logging
import time
from bisect import bisect_left
from threading import Lock
from typing import ClassVar
from weakref import WeakSet

log = logging.getLogger("mempi")

QUIET_SECONDS = 15.0
MIN_SHARE = 0.05  # of the work, before a time left is given
MAX_DISAGREEMENT = 2.0  # between the two estimates of it


class Progress:
    """Counts work towards `total`. Work that ends within `QUIET_SECONDS` logs nothing."""

    is_drawn: ClassVar[bool] = False  # by a live view, so no lines are logged
    _alive: ClassVar["WeakSet[Progress]"] = WeakSet()
    _lock: ClassVar[Lock] = Lock()

    def __init__(self, label: str, total: int) -> None:
        self.label = label
        self.total = total
        self.done = 0
        self.note = ""
        self.started = self._shown = time.monotonic()
        self._history: list[tuple[int, float]] = []  # how much was done, and when
        with self._lock:
            self._alive.add(self)

    @classmethod
    def under_way(cls) -> list["Progress"]:
        """All unfinished work in this process, the oldest first."""
        with cls._lock:
            alive = list(cls._alive)
        return sorted((each for each in alive if each.done < each.total), key=lambda each: each.started)

    def advance(self, count: int = 1, note: str = "") -> None:
        """Counts finished items, and logs the count, the time left and `note` if a line is due."""
        now = time.monotonic()
        self.done += count
        self.note = note
        self._history.append((self.done, now))
        if self.is_drawn or now - self._shown < QUIET_SECONDS:
            return
        self._shown = now
        left = self.seconds_left()
        estimate = f", about {duration(left)} left" if left else ""
        log.info("%s: %d/%d%s%s", self.label, self.done, self.total, estimate, f" ({note})" if note else "")

    def seconds_left(self) -> float | None:
        """As of the last item. None until the pace is known.

        The pace since the start includes the loading of models, and is too slow. That of the latest half of the items
        is too fast where they end in bursts. So neither is believed until they roughly agree.
        """
        if self.done < max(MIN_SHARE * self.total, 2) or len(self._history) < 2:
            return None
        done, latest = self._history[-1]
        halfway = min(bisect_left(self._history, (done // 2, 0.0)), len(self._history) - 2)
        done_before, before = self._history[halfway]
        recent_pace = (latest - before) / max(done - done_before, 1)
        if (latest - self.started) / max(done, 1) > MAX_DISAGREEMENT * recent_pace:
            return None
        return recent_pace * max(self.total - done, 0)


def duration(seconds: float) -> str:
    """Such as "40 s", "12 min" or "3.5 h"."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
