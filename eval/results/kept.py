"""Reads the result files beside this one."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from mempi.utils.files import read_json
from mempi_eval import intervals
from mempi_eval.results import FORMAT


@dataclass(frozen=True)
class Result:
    """One memory's figures, with a row for each seed."""

    rows: Sequence[dict[str, Any]]

    def mean(self, *path: str) -> float:
        values: Sequence[Any] = self.rows
        for key in path:
            values = [each[key] for each in values]
        return fmean(values)

    def bits(self, name: str = "won") -> np.ndarray:
        """A row for each task, and a column for each seed."""
        return np.array([list(map(int, row[name])) for row in self.rows], float).T

    @property
    def rate(self) -> intervals.Estimate:
        return intervals.rate(self.bits())

    @property
    def tokens(self) -> float:
        return self.mean("agent_tokens") + self.mean("memory_tokens")

    def against(self, other: "Result") -> intervals.Estimate:
        return intervals.difference(self.bits() - other.bits())


def runs(experiment: str) -> dict[str, Any]:
    return dict(read_json(Path(__file__).with_name(f"{experiment}.json"), FORMAT)["runs"])


def results(experiment: str, prefix: str = "") -> dict[str, Result]:
    """By memory, over the runs whose names start so."""
    chosen = [run["memories"] for name, run in runs(experiment).items() if name.startswith(prefix)]
    return {memory: Result([each[memory] for each in chosen]) for memory in chosen[0]}
