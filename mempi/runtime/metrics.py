"""`metrics.jsonl`, with a line for each step of each stage, and the logger that also hears of them."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mempi.rollout.attempts import Trial
from mempi.types import StepCallback
from mempi.utils.files import write_jsonl

FORMAT = 1
METRICS = "metrics.jsonl"


class Tracker:
    """The default logger, and what another must offer. The run folder has everything, so this one does nothing."""

    @contextmanager
    def tracking(self, folder: Path, config: Mapping[str, Any], job: str) -> Iterator[None]:
        """Surrounds the whole run. `job` is `train`, `comparison` or `merge`."""
        yield

    def log(self, stage: str, step: int, values: Mapping[str, Any]) -> None:
        """One step's metrics."""

    def artifact(self, kind: str, path: Path) -> None:
        """The run's `bank` or its `guide`."""

    def results(self, results: Mapping[str, Any], trials: Mapping[str, Sequence[Trial]]) -> None:
        """What results.json holds, and each memory's episodes."""


class MetricsLog:
    """Appends each step to the file, then tells the tracker and the user's callbacks."""

    def __init__(self, path: Path, tracker: Tracker | None = None, callbacks: Sequence[StepCallback] = ()) -> None:
        self._callbacks = callbacks
        self.path = path
        self._tracker = tracker or Tracker()

    def log(self, stage: str, step: int, values: Mapping[str, Any]) -> None:
        """Records one step of a stage."""
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"format": FORMAT, "stage": stage, "step": step, **values}) + "\n")
        self._tracker.log(stage, step, values)
        for callback in self._callbacks:
            callback(stage, step, values)

    def read(self) -> Iterator[dict[str, Any]]:
        """The lines so far."""
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            with suppress(ValueError):  # the half line of a run that was killed
                yield json.loads(line)

    def rewind(self, stages: Collection[str], step: int) -> None:
        """Drops what those stages logged after `step`, as it is about to be done again."""
        write_jsonl(self.path, [row for row in self.read() if row["stage"] not in stages or row["step"] <= step])


class NoMetrics(MetricsLog):
    """For every rank but rank 0."""

    def __init__(self) -> None:
        pass

    def log(self, stage: str, step: int, values: Mapping[str, Any]) -> None:
        pass

    def rewind(self, stages: Collection[str], step: int) -> None:
        pass


def log_artifacts(tracker: Tracker, bank: Path | None, guide: Path | None) -> None:
    """Hands the tracker those of the two that exist."""
    for kind, path in {"bank": bank, "guide": guide}.items():
        if path and path.exists():
            tracker.artifact(kind, path)
