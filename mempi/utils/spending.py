"""Counts what a run spends at endpoints, and stops it at its cap."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from threading import Lock

from mempi.errors import SpendingCapError
from mempi.utils.files import read_json, write_json
from mempi.utils.journal import Journal

FORMAT = 1
COUNTS = ("requests", "input_tokens", "output_tokens", "cost", "cached_tokens", "cache_write_tokens")


class SpendingMeter:
    """Counts requests, tokens and cost against their caps. A run has one, shared by its agents and its hinter."""

    def __init__(
        self, max_cost: float | None = None, max_tokens: int | None = None, max_episodes: int | None = None
    ) -> None:
        self.max_cost = max_cost
        self.max_tokens = max_tokens
        self.max_episodes = max_episodes  # an `EpisodeBudget` counts these
        self.journal = Journal()  # of the replies that have been paid for
        self._spent = Counter[str]()
        self._elsewhere: dict[str, float] = dict.fromkeys(COUNTS, 0)
        self._lock = Lock()
        self._path: Path | None = None
        self._writing = Lock()
        self._requests_written = 0.0

    @property
    def spent(self) -> dict[str, float]:
        """The totals over all ranks, as far as this one has heard."""
        return {name: self._spent[name] + self._elsewhere[name] for name in COUNTS}

    @property
    def own(self) -> dict[str, float]:
        """This rank's share of `spent`, with any count that `keep_in` restored."""
        return {name: self._spent[name] for name in COUNTS}

    @property
    def is_capped(self) -> bool:
        """Whether there is a cap on tokens or on cost."""
        return bool(self._caps())

    def episodes_left(self, episodes_so_far: int) -> float:
        """How many more episodes those caps allow, if each uses as much as those so far. Infinite if none has."""
        rates = [(used / episodes_so_far, cap - used) for _, used, cap in self._caps() if used and episodes_so_far]
        return min((left / rate for rate, left in rates), default=math.inf)

    def hear(self, others: Sequence[Mapping[str, float]]) -> None:
        """Takes in the other ranks' `own` totals, which count towards the cap too."""
        with self._lock:
            totals = {name: sum(other[name] for other in others) for name in COUNTS}
            if totals["requests"] <= self._elsewhere["requests"]:
                return
            self._elsewhere = totals
        self._write()

    def keep_in(self, path: Path) -> None:
        """Goes on from the count in that file and keeps it up to date, so that the cap holds across restarts."""
        self._path = path
        if path.exists():
            earlier = read_json(path, FORMAT)
            self._spent.update({name: earlier.get(name, 0) for name in COUNTS})

    def permit(self) -> None:
        """Raises SpendingCapError if a cap is reached. Call it before each request."""
        for name, used, cap in self._caps():
            if used >= cap:
                raise SpendingCapError(
                    f"stopped at the spending cap, with {used:.7g} of spending.{name}={cap:.7g} spent. "
                    "Finished work is saved: raise the cap, and the same command goes on"
                )

    def add(
        self, input_tokens: int, output_tokens: int, cost: float, cached_tokens: int = 0, cache_write_tokens: int = 0
    ) -> None:
        """Records one request. `input_tokens` includes those that were read from a prompt cache, or written to one."""
        counts = (1, input_tokens, output_tokens, cost, cached_tokens, cache_write_tokens)
        with self._lock:
            self._spent.update(dict(zip(COUNTS, counts, strict=True)))
        self._write()

    def _caps(self) -> list[tuple[str, float, float]]:
        """Each cap that is set: its name, what has been used of it, and its size."""
        spent = self.spent
        caps = (
            ("max_cost", spent["cost"], self.max_cost),
            ("max_tokens", spent["input_tokens"] + spent["output_tokens"], self.max_tokens),
        )
        return [(name, used, cap) for name, used, cap in caps if cap is not None]

    def _write(self) -> None:
        """One write serves all the requests that ended during the last one, or the disk would limit their rate."""
        with self._lock:
            requests = self.spent["requests"]
        with self._writing:
            if self._path and self._requests_written < requests:
                with self._lock:
                    spent = self.spent
                write_json(self._path, {"format": FORMAT, **spent})
                self._requests_written = spent["requests"]
