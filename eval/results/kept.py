"""Reads the result files beside this one."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import hypot, sqrt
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
    def scores(self) -> np.ndarray:
        """A row for each task, and a column for each seed. Only graded tasks have them."""
        return np.array([row["scores"] for row in self.rows]).T

    @property
    def score(self) -> intervals.Estimate:
        return intervals.mean_score(self.scores)

    def with_interval(self, mean: float, deviation: str) -> intervals.Estimate:
        """A mean over the first seed's tasks, with a normal interval. `deviation` names their standard deviation."""
        half = intervals.Z * self.rows[0][deviation] / sqrt(len(self.bits()) - 1)
        return intervals.Estimate(mean, mean - half, mean + half)

    def forgetting(self, probe_tasks: Mapping[str, int]) -> intervals.Estimate:
        """The first seed's forgetting, given how many tasks of each kind were probed.

        Only the probes' rates are stored, so each drop has Newcombe's interval for unpaired rates, which is the wider.
        """
        drops = []
        for kind, scores in self.rows[0]["probes"].items():
            if len(scores) > 1:
                best = _rate_of(max(scores[:-1]), probe_tasks[kind])
                last = _rate_of(scores[-1], probe_tasks[kind])
                drop = best.mean - last.mean
                below = hypot(best.mean - best.low, last.high - last.mean)
                above = hypot(best.high - best.mean, last.mean - last.low)
                drops.append(intervals.Estimate(drop, drop - below, drop + above))
        return intervals.average(drops, -1.0)

    @property
    def tokens(self) -> float:
        """The agent's and the memory's, for a task. A scripted agent counts none."""
        return fmean(row.get("agent_tokens", 0) for row in self.rows) + self.mean("memory_tokens")

    def against(self, other: "Result") -> intervals.Estimate:
        return intervals.difference(self.bits() - other.bits())


def _rate_of(share: float, count: int) -> intervals.Estimate:
    return intervals.rate((np.arange(count) < round(share * count)).astype(float)[:, None])


def runs(experiment: str) -> dict[str, Any]:
    return dict(read_json(Path(__file__).with_name(f"{experiment}.json"), FORMAT)["runs"])


def simulated_runs() -> list[dict[str, Any]]:
    """The lines that `eval/benchmarks/learning.py` printed."""
    lines = Path(__file__).with_name("simulated_agents.jsonl").read_text(encoding="utf-8").splitlines()
    return list(map(json.loads, lines))


def results(experiment: str, prefix: str = "") -> dict[str, Result]:
    """By memory, with a row from each run that played it, among those whose names start so."""
    chosen = [run["memories"] for name, run in runs(experiment).items() if name.startswith(prefix)]
    memories = dict.fromkeys(memory for each in chosen for memory in each)
    return {memory: Result([each[memory] for each in chosen if memory in each]) for memory in memories}
