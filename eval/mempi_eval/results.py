"""From each memory's trials to the rows of `results.json`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

import numpy as np

from mempi.errors import require
from mempi.rollout.attempts import Trial
from mempi.rollout.suite import BaseSuite
from mempi_eval import intervals
from mempi_eval.evaluator import MemoryResult

FORMAT = 1
MOSTLY = 0.5

Row = dict[str, Any]


def mean(values: Iterable[float]) -> float | None:
    """None where there are no values."""
    listed = list(values)
    return fmean(listed) if listed else None


def summarise(
    played: Mapping[str, MemoryResult],
    task_count: int,
    count_tokens: Callable[[str], int],
    kind_of: Callable[[str], str] | None,
    baselines: Sequence[str],
) -> list[Row]:
    """A row for each memory, over the tasks that ended without a fault for all of them."""
    sound = {
        name: {trial.episode.task.id: trial for trial in result.trials if not trial.episode.fault}
        for name, result in played.items()
    }
    paired = set.intersection(*map(set, sound.values()))
    require(
        paired,
        "no task was played without a fault by every memory; mend the faults in the log, or compare fewer memories",
    )

    def measure(trials: Sequence[Trial]) -> Row:
        hints = [[hint for episode in trial.attempts for hint in episode.hints] for trial in trials]
        return {
            "tasks": len(trials),
            "success": mean(trial.episode.success for trial in trials),
            "first_success": mean(trial.attempts[0].success for trial in trials),
            "speak_rate": mean(map(bool, hints)),
            "hint_tokens": mean(sum(map(count_tokens, each)) for each in hints),
        }

    rows = []
    for name, result in played.items():
        costed = zip(result.trials, result.memory_tokens, strict=True)
        kept, own_tokens = zip(*(pair for pair in costed if pair[0].episode.task.id in paired), strict=True)
        episodes = [episode for trial in kept for episode in trial.attempts]
        agent_tokens = [sum(episode.tokens for episode in trial.attempts) for trial in kept]
        row = {"memory": name, **measure(kept), "faults": task_count - len(sound[name])} | {
            "hint_faults": sum(trial.episode.blamed_on_hint for trial in kept),
            "score": mean(trial.episode.score for trial in kept),
            "attempts": len(episodes) / len(kept),
            "agent_tokens": mean(agent_tokens) or None,  # an agent need not count them
            "memory_tokens": mean(own_tokens),
            "episode_seconds": sum(episode.seconds for episode in episodes) / len(kept),
            "episode_deviation_seconds": pstdev(sum(each.seconds for each in trial.attempts) for trial in kept),
            "inadmissible_share": mean(not step.admissible for episode in episodes for step in episode.steps),
            **result.facts,
            "stream": {
                "success": [int(trial.episode.success) for trial in kept],
                "first_success": [int(trial.attempts[0].success) for trial in kept],
                "score": [round(trial.episode.score, 4) for trial in kept],
                "tokens": [round(a + b) for a, b in zip(agent_tokens, own_tokens, strict=True)],
            },
        }
        if kind_of:
            kinds = sorted({kind_of(task_id) for task_id in paired})
            row["by_kind"] = {k: measure([t for t in kept if kind_of(t.episode.task.id) == k]) for k in kinds}
        rows.append(row)
    add_intervals(rows, outcomes_of({name: result.trials for name, result in played.items()}), baselines)
    correct(rows)
    return rows


def outcomes_of(trials: Mapping[str, Sequence[Trial]]) -> dict[str, np.ndarray]:
    """Each memory's successes [tasks, 1], on the tasks that ended without a fault for all of them."""
    successes = {
        name: {trial.episode.task.id: trial.episode.success for trial in each if not trial.episode.fault}
        for name, each in trials.items()
    }
    paired = sorted(set.intersection(*map(set, successes.values()))) if successes else []
    return {name: np.array([[each[task_id]] for task_id in paired], float) for name, each in successes.items()}


def add_suite_measures(rows: Sequence[Row], suite: BaseSuite) -> None:
    """Adds the figures that the suite itself derives from each memory's success by kind."""
    success = {row["memory"]: {kind: cell["success"] for kind, cell in row.get("by_kind", {}).items()} for row in rows}
    figures = suite.measure(success)
    for row in rows:
        row["measures"] |= figures.get(row["memory"], {})


def add_intervals(rows: Sequence[Row], outcomes: Mapping[str, np.ndarray], baselines: Sequence[str]) -> None:
    """A memory is measured only against one with the same budget: the first baseline that has it, or the first row."""
    budgets = {row["memory"]: row.get("attempt_budget", 1) for row in rows}
    for row in rows:
        name = row["memory"]
        found = intervals.rate(outcomes[name])
        row["success"] = found.mean
        row["interval"] = [found.low, found.high]
        baseline = next(other for other in [*baselines, *budgets] if budgets.get(other) == budgets[name])
        row["versus"] = None
        if baseline != name:
            gains = outcomes[name] - outcomes[baseline]
            found = intervals.difference(gains)
            by_task = gains.sum(1)
            row["versus"] = {"baseline": baseline, "difference": found.mean, "interval": [found.low, found.high]}
            row["versus"] |= {"p": found.p, "helped": int((by_task > 0).sum()), "harmed": int((by_task < 0).sum())}


def correct(rows: Sequence[Row]) -> None:
    """Adds Holm's correction for all the tests in the table."""
    tests = [row["versus"] for row in rows if row["versus"]]
    for test, adjusted in zip(tests, intervals.holm([test["p"] for test in tests]), strict=True):
        test["p_holm"] = adjusted
