"""A run's verdict, in sentences: whether Stage 2 beat Stage 1, Stage 1 no memory, and a baseline the guide."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mempi.runtime.training_record import TrainingRecord
from mempi_eval import intervals
from mempi_eval.episodes import EPISODES, read_trials
from mempi_eval.outcomes import is_graded, pair_comparison
from mempi_eval.results import Row

NO_MEMORY = "none"
STAGE_ONE = "distilled"
STAGE_TWO = "mempi"
NO_GUIDE = "This run trained no guide (distill.enabled=false and algo.steps=0), so there is no stage to judge."
TITLES = {NO_MEMORY: "no memory", STAGE_ONE: "Stage 1", STAGE_TWO: "Stage 2"}


def verdict(
    rows: Sequence[Row],
    outcomes: Mapping[str, np.ndarray],
    failed: Sequence[str] = (),
    record: TrainingRecord | None = None,
    scores: Mapping[str, np.ndarray] | None = None,
) -> list[str]:
    """`outcomes` and `scores` have each row's successes and scores [tasks, seeds].

    Without a training run or a guide there is nothing to say.
    """
    by_name = {row["memory"]: row for row in rows}
    if not {STAGE_ONE, STAGE_TWO} & {*by_name, *failed}:
        if not record:
            return []
        if rows and not (record.has_stage_one or record.steps):
            return [NO_GUIDE]
    # A row knows which guide played; one of an earlier release does not, and its guide is the run's.
    step = by_name.get(STAGE_TWO, {}).get("guide_step", record.exported_step() if record else None)
    has_stage_one = STAGE_ONE in by_name or not record or record.has_stage_one
    titles = TITLES | ({STAGE_TWO: "the exported guide"} if step == 0 else {})
    table = _Table(by_name, _measures(outcomes, scores or {}), failed, titles)
    sentences = [_nothing_added(record, has_stage_one)] if step == 0 else []
    if not has_stage_one:
        return [*sentences, "This run has no Stage 1.", table.judge(STAGE_TWO, NO_MEMORY), *table.better_baseline()]
    sentences += [table.judge(STAGE_TWO, STAGE_ONE), table.judge(STAGE_ONE, NO_MEMORY)]
    if STAGE_ONE not in by_name and {STAGE_TWO, NO_MEMORY} <= by_name.keys():
        sentences.append(table.judge(STAGE_TWO, NO_MEMORY))
    return [*sentences, *table.better_baseline()]


def verdict_of(results: Mapping[str, Any], folder: Path, run: Path | None) -> list[str]:
    """The verdict in `results`. For those of an earlier release, it is worked out from the episodes in `folder`."""
    if "verdict" in results or "merged" in results:
        return list(results.get("verdict", ()))
    if not (folder / EPISODES).exists():
        return [f"There is no verdict, as the run's {EPISODES} is gone."]
    paired = pair_comparison(results["results"], read_trials(folder))
    return verdict(results["results"], paired.successes, record=TrainingRecord.read(run), scores=paired.scores)


def verdict_without_comparison(run: Path) -> list[str]:
    """For a training run that played no memory."""
    return verdict([], {}, record=TrainingRecord.read(run))


def _nothing_added(record: TrainingRecord | None, has_stage_one: bool) -> str:
    writer = "Stage 1's" if has_stage_one else "the untrained model's"
    if record and not record.steps:
        return f"Stage 2 was not run (algo.steps=0), so the hints of {STAGE_TWO} are {writer}."
    return (
        "Stage 2 added nothing: no step did better on validation than step 0, so step 0's guide was exported, "
        f"and the hints of {STAGE_TWO} are {writer}."
    )


@dataclass
class _Measure:
    name: str
    values: Mapping[str, np.ndarray]  # by memory, [tasks, seeds]
    estimate: Callable[[np.ndarray], intervals.Estimate]  # of the mean of paired differences

    def gain(self, name: str, baseline: str) -> intervals.Estimate:
        return self.estimate(self.values[name] - self.values[baseline])

    def sentence(self, name: str, baseline: str, subject: str, theirs: str) -> str:
        found = self.gain(name, baseline)
        tasks, seeds = self.values[name].shape
        played = f"{tasks} task{'s' * (tasks != 1)}" + (f" and {seeds} seeds" if seeds > 1 else "")
        figures = (
            f"{self.name} {self.values[name].mean():.3f} against {self.values[baseline].mean():.3f} on {played}, "
            f"a paired difference of {found.mean:+.3f} with the 95% interval [{found.low:+.3f}, {found.high:+.3f}]"
        )
        if found.low > 0:
            return f"{subject} beat {theirs}: {figures}."
        if found.high < 0:
            return f"{subject} did worse than {theirs}: {figures}."
        return f"{subject} was not shown to beat {theirs}: {figures}, which includes zero."


def _measures(successes: Mapping[str, np.ndarray], scores: Mapping[str, np.ndarray]) -> list[_Measure]:
    """Success, and the score if that is graded. Where all plays count as won or all as lost, the score alone."""
    by_success = _Measure("success", successes, intervals.difference)
    ends = {share for shares in successes.values() for share in shares.flat}
    success_varies = ends not in ({0}, {1})
    if not is_graded((score for own in scores.values() for score in own.flat), success_varies):
        return [by_success]
    by_score = _Measure("score", scores, intervals.mean_score)
    return [by_success, by_score] if success_varies else [by_score]


@dataclass
class _Table:
    rows: Mapping[str, Row]
    measures: Sequence[_Measure]  # the first decides which baseline is better than the guide
    failed: Sequence[str]
    titles: Mapping[str, str]

    def judge(self, name: str, baseline: str) -> str:
        """A sentence for each measure, on whether the memory beat the baseline."""
        ours = self.titles.get(name, f"the baseline {name}")
        theirs = self.titles[baseline]
        if obstacle := self._obstacle(name, baseline):
            return f"Whether {ours} beat {theirs} is not known: {obstacle}."
        subjects = ours[0].upper() + ours[1:], "By score, it"
        return " ".join(
            measure.sentence(name, baseline, subject, theirs)
            for measure, subject in zip(self.measures, subjects, strict=False)
        )

    def better_baseline(self) -> list[str]:
        """A sentence on the best memory that beat the guide and can be served in its place, if there is one."""
        guide = STAGE_TWO if STAGE_TWO in self.rows else STAGE_ONE
        measure = self.measures[0]
        winners = [
            name
            for name, row in self.rows.items()
            if row.get("servable") and not self._obstacle(name, guide)
            if measure.gain(name, guide).low > 0
        ]
        if not winners:
            return []
        best = max(winners, key=lambda name: measure.values[name].mean())
        return [f"{self.judge(best, guide)} To serve it: mempi-serve checkpoint=<run>/memories/{best}"]

    def _obstacle(self, *names: str) -> str | None:
        if failed := [name for name in names if name in self.failed]:
            return f"{' and '.join(failed)} failed"
        if missing := [name for name in names if name not in self.rows]:
            were, them = ("was", "it") if len(missing) == 1 else ("were", "them")
            return f"{' and '.join(missing)} {were} not played; add {them} to memories"
        if len({self.rows[name].get("attempt_budget", 1) for name in names}) > 1:
            return f"{' and '.join(names)} had different numbers of attempts"
        return None
