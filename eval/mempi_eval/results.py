"""From each memory's trials to the rows of `results.json`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

from mempi.errors import require
from mempi.rollout.attempts import Trial
from mempi.rollout.suite import BaseSuite
from mempi_eval.evaluator import MemoryResult
from mempi_eval.outcomes import Paired, add_holm

FORMAT = 1
MOSTLY = 0.5

Row = dict[str, Any]


def mean(values: Iterable[float]) -> float | None:
    """None where there are no values."""
    listed = list(values)
    return fmean(listed) if listed else None


def summarise(
    played: Mapping[str, MemoryResult],
    paired: Paired,
    task_count: int,
    count_tokens: Callable[[str], int],
    kind_of: Callable[[str], str] | None,
    baselines: Sequence[str],
) -> list[Row]:
    """A row for each memory, over the tasks that ended without a fault for all of them."""
    require(
        paired.tasks,
        "no task was played without a fault by every memory; mend the faults in the log, or compare fewer memories",
    )
    rows = []
    for name, result in played.items():
        success_by_task = dict(zip(paired.tasks, paired.successes[name][:, 0].tolist(), strict=True))
        row = _row(result, success_by_task, count_tokens, kind_of)
        rows.append({"memory": name, **row, "faults": task_count - _sound_tasks(result, paired, name)})
    add_intervals(rows, paired, baselines)
    correct(rows)
    return rows


def add_suite_measures(rows: Sequence[Row], suite: BaseSuite) -> None:
    """Adds the figures that the suite itself derives from each memory's success by kind."""
    success = {row["memory"]: {kind: cell["success"] for kind, cell in row.get("by_kind", {}).items()} for row in rows}
    figures = suite.measure(success)
    for row in rows:
        row["measures"] |= figures.get(row["memory"], {})


def add_intervals(rows: Sequence[Row], paired: Paired, baselines: Sequence[str]) -> None:
    """A memory is measured only against one with the same budget: the first baseline that has it, or the first row."""
    budgets = {row["memory"]: row.get("attempt_budget", 1) for row in rows}
    for row in rows:
        name = row["memory"]
        baseline = next(other for other in [*baselines, *budgets] if budgets.get(other) == budgets[name])
        row.update(paired.rate(name))
        row["versus"] = None if baseline == name else paired.test(name, baseline)


def correct(rows: Sequence[Row]) -> None:
    """Adds Holm's correction for all the tests in the table."""
    add_holm([row["versus"] for row in rows if row["versus"]])


def _sound_tasks(result: MemoryResult, paired: Paired, name: str) -> int:
    """How many tasks the memory played without a fault. Where it is scored on samples, a task needs one of those."""
    task_ids = {trial.episode.task.id for trial in result.trials if not trial.episode.fault}
    if any(outcome.is_sample for outcome in paired.outcomes if outcome.name == name):
        return sum(bool(result.facts["samples"]["successes"].get(task_id)) for task_id in task_ids)
    return len(task_ids)


def _row(
    result: MemoryResult,
    success_by_task: Mapping[str, float],
    count_tokens: Callable[[str], int],
    kind_of: Callable[[str], str] | None,
) -> Row:
    """One memory's figures, on the tasks in `success_by_task`."""

    def measure(trials: Sequence[Trial]) -> Row:
        hints_by_trial = [[hint for episode in trial.attempts for hint in episode.hints] for trial in trials]
        return {
            "tasks": len(trials),
            "success": mean(success_by_task[trial.episode.task.id] for trial in trials),
            "first_success": mean(trial.attempts[0].success for trial in trials),
            "speak_rate": mean(map(bool, hints_by_trial)),
            "hint_tokens": mean(sum(map(count_tokens, hints)) for hints in hints_by_trial),
        }

    places = [place for place, trial in enumerate(result.trials) if trial.episode.task.id in success_by_task]
    trials = [result.trials[place] for place in places]
    memory_tokens = [result.memory_tokens[place] for place in places]
    agent_tokens = [sum(episode.tokens for episode in trial.attempts) for trial in trials]
    seconds = [sum(episode.seconds for episode in trial.attempts) for trial in trials]
    episodes = [episode for trial in trials for episode in trial.attempts]
    row = {
        **measure(trials),
        "hint_faults": sum(trial.episode.blamed_on_hint for trial in trials),
        "score": mean(trial.episode.score for trial in trials),
        "attempts": len(episodes) / len(trials),
        "agent_tokens": mean(agent_tokens) or None,  # an agent need not count them
        "memory_tokens": mean(memory_tokens),
        "episode_seconds": mean(seconds),
        "episode_deviation_seconds": pstdev(seconds),
        "inadmissible_share": mean(not step.admissible for episode in episodes for step in episode.steps),
        **result.facts,
        "stream": {
            "success": [int(trial.episode.success) for trial in trials],
            "first_success": [int(trial.attempts[0].success) for trial in trials],
            "score": [round(trial.episode.score, 4) for trial in trials],
            "tokens": [round(sum(tokens)) for tokens in zip(agent_tokens, memory_tokens, strict=True)],
        },
    }
    if kind_of:
        kinds = {task_id: kind_of(task_id) for task_id in success_by_task}
        row["by_kind"] = {
            kind: measure([trial for trial in trials if kinds[trial.episode.task.id] == kind])
            for kind in sorted(set(kinds.values()))
        }
    return row
