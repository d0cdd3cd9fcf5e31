"""Tells the user, the logger and `timing.json` where a run's time went."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mempi.rollout.occupancy import OCCUPANCY
from mempi.runtime.metrics import FORMAT, Tracker
from mempi.utils.files import write_json
from mempi.utils.timing import CLOCK, timed

log = logging.getLogger(__name__)


@contextmanager
def timekeeping() -> Iterator[None]:
    """Starts the count anew."""
    CLOCK.seconds.clear()
    OCCUPANCY.clear()
    with timed("the rest"):
        yield


def report_time(folder: Path, tracker: Tracker) -> None:
    """Where the time of this start of the run has gone, on rank 0."""
    with timed("the rest"):
        seconds = dict(sorted(CLOCK.seconds.items(), key=lambda item: -item[1]))
    write_json(folder / "timing.json", {"format": FORMAT, "seconds": seconds})
    tracker.log("seconds", 0, seconds)
    parts = [f"{name} {value:.0f} s" for name, value in seconds.items() if value >= 0.5]
    log.info("time: %s", ", ".join(parts) or "under a second")
    if usage := OCCUPANCY.summary():
        log.info("while episodes were played, %s", usage)
