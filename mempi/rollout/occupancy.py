"""How busy the agent is kept while episodes are played, and what keeps it from more."""

import time
from collections import defaultdict
from collections.abc import Mapping

ENVIRONMENTS = "the environments' own resets and steps"
WORKERS = "a lack of environments: raise env.workers"
BATCH_SIZE = "a lack of episodes in play: raise rollout.batch_size"
NO_WORK = "waiting for the last episodes of a batch: in Stage 2, raise algo.max_staleness"
BUSY_ENOUGH = 0.8
WORTH_SAYING_SECONDS = 10.0


class Occupancy:
    """Each call that the agent may have under way is a slot. This adds up their seconds, busy and idle."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Starts the count anew."""
        self._seconds = 0.0
        self._busy = 0.0
        self._idle: dict[str, float] = defaultdict(float)

    def add(self, since: float, busy: int, idle: Mapping[str, int]) -> None:
        """From the monotonic time `since` until now, so many slots were busy, and so many idle for each cause."""
        seconds = time.monotonic() - since
        self._seconds += seconds
        self._busy += seconds * busy
        for cause, slots in idle.items():
            self._idle[cause] += seconds * slots

    def summary(self) -> str | None:
        """A sentence for the log, or None where too little was played to tell."""
        if self._seconds < WORTH_SAYING_SECONDS:
            return None
        slots = self._busy + sum(self._idle.values())
        usage = f"the agent had {self._busy / self._seconds:.1f} of {slots / self._seconds:.0f} calls under way"
        if self._busy >= BUSY_ENOUGH * slots:
            return f"{usage}; its concurrency, speed and rate limits set the pace"
        return f"{usage}; most of the rest was lost to {max(self._idle, key=self._idle.__getitem__)}"


OCCUPANCY = Occupancy()
