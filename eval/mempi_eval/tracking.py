"""`metrics.jsonl`: a line for each step of each stage."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mempi.files import write_jsonl

FORMAT = 1
METRICS = "metrics.jsonl"


class MetricsLog:
    def __init__(self, path: Path) -> None:
        self.path = path

    def log(self, stage: str, step: int, values: Mapping[str, Any]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"format": FORMAT, "stage": stage, "step": step, **values}) + "\n")

    def read(self) -> Iterator[dict[str, Any]]:
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            with suppress(ValueError):  # the half line of a run that was killed
                yield json.loads(line)

    def rewind(self, stages: Collection[str], step: int) -> None:
        """Drops what those stages logged after `step`, as it is about to be done again."""
        write_jsonl(self.path, [row for row in self.read() if row["stage"] not in stages or row["step"] <= step])
