"""What is left of a run's budget, counted in episodes."""

import math
from threading import Lock
from typing import Any

from mempi.episodes.table import EpisodeTable
from mempi.utils.spending import SpendingMeter

# Later episodes may use more tokens than those so far, as the hints change.
TOKEN_MARGIN = 1.25
COUNTER = "episodes taken"


class EpisodeBudget:
    """Every try is taken from it before it is played, so `spending.max_episodes` is never exceeded.

    A cap on tokens or on cost is turned into episodes by what the episodes so far have used.
    `store` is the ranks' shared store, where there are several ranks.
    """

    def __init__(self, meter: SpendingMeter, table: EpisodeTable, store: Any = None) -> None:
        self.kept_back = 0  # episodes that later work will need
        self.has_stopped_hinter = False  # before it had read every task
        self._meter = meter
        self._table = table
        self._store = store
        self._taken = 0
        self._lock = Lock()
        if table.rank == 0:
            self._count(table.size)

    @property
    def is_limited(self) -> bool:
        """Whether there is any cap."""
        return self._meter.max_episodes is not None or self._meter.is_capped

    @property
    def charged(self) -> int:
        """The episodes in the table, and those that are under way."""
        return self._count(0)

    @property
    def left(self) -> float:
        """How many more episodes the caps allow. Infinite where none can be told."""
        charged = self.charged
        by_episodes = math.inf if self._meter.max_episodes is None else self._meter.max_episodes - charged
        under_way = max(charged - self._table.size, 0)
        by_spending = self._meter.episodes_left(self._table.paid_count)
        if math.isfinite(by_spending):
            by_spending = by_spending / (self._table.hint_surcharge * TOKEN_MARGIN) - under_way
        return max(min(by_episodes, by_spending), 0)

    @property
    def spare(self) -> float:
        """How many new episodes the work at hand may ask for, allowing for the faults that have been usual."""
        return max(self.left / self._table.tries_per_episode - self.kept_back, 0)

    def take(self, episodes: int) -> int:
        """Claims that many tries, or as many as `max_episodes` allows beside those kept back. Returns how many."""
        charged = self._count(episodes)
        if self._meter.max_episodes is None:
            return episodes
        excess = min(max(charged + self.kept_back - self._meter.max_episodes, 0), episodes)
        self.give_back(excess)
        return episodes - excess

    def give_back(self, episodes: int) -> None:
        """For tries that were taken, and then not played."""
        if episodes:
            self._count(-episodes)

    def _count(self, episodes: int) -> int:
        """Adds to what the folder has been charged for, on all ranks, and returns the sum."""
        with self._lock:
            if self._store and self.is_limited:
                return int(self._store.add(COUNTER, episodes))
            self._taken += episodes
            return self._taken
