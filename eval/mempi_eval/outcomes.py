"""The long table of outcomes, a row for each play, and its pairing by task and seed.

A comparison, its verdict, a merge and a sweep all pair their outcomes here.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from mempi.rollout.attempts import Trial
from mempi_eval import intervals

MAX_UNGRADED_SCORES = 3  # lost, half done and won


class Outcome(NamedTuple):
    """How one play of a task ended. A fault has none."""

    name: str  # of what is compared: a memory, or a setting of a sweep
    seed: int
    task_id: str
    success: bool
    attempts: int = 1  # that the play was allowed
    temperature: float = 0.0  # of the agent, at its first attempt
    is_sample: bool = False  # one of the further plays that `compare.samples` adds to the first
    score: float = 0.0  # of a first play; a sample keeps none


def outcomes_of(
    rows: Iterable[Mapping[str, Any]], trials: Mapping[str, Sequence[Trial]], seed: int = 0
) -> Iterator[Outcome]:
    """Those of one comparison. Its first plays are in `trials`, and its samples in the `rows` of its results."""
    for row in rows:
        name = row["memory"]
        attempts = row.get("attempt_budget", 1)
        for trial in trials[name]:
            if not trial.episode.fault:
                episode = trial.episode
                yield Outcome(name, seed, episode.task.id, episode.success, attempts, score=episode.score)
        if samples := row.get("samples"):
            for task_id, successes in samples["successes"].items():
                for success in successes:
                    yield Outcome(name, seed, task_id, bool(success), 1, samples["temperature"], is_sample=True)


@dataclass(frozen=True)
class Paired:
    """Outcomes on the tasks and seeds that all names have."""

    tasks: list[str]
    seeds: list[int]
    successes: dict[str, np.ndarray]  # by name, [tasks, seeds]: the share of the scored plays that succeeded
    outcomes: list[Outcome]  # behind those shares, with every first play

    @property
    def scores(self) -> dict[str, np.ndarray]:
        """By name, [tasks, seeds]: those of the first plays."""
        first = {(play.name, play.task_id, play.seed): play.score for play in self.outcomes if not play.is_sample}
        return {
            name: np.array([[first[name, task_id, seed] for seed in self.seeds] for task_id in self.tasks])
            for name in self.successes
        }

    def rate(self, name: str) -> dict[str, Any]:
        """The fields of a row that give its success."""
        estimate = intervals.rate(self.successes[name])
        fields: dict[str, Any] = {"success": estimate.mean, "interval": [estimate.low, estimate.high]}
        plays = [outcome for outcome in self.outcomes if outcome.name == name]
        if sample := next((play for play in plays if play.is_sample), None):
            fields["sample_temperature"] = sample.temperature
            fields["first_play_success"] = fmean(play.success for play in plays if not play.is_sample)
        return fields

    def test(self, name: str, baseline: str) -> dict[str, Any]:
        """The paired test of one name against another."""
        gains = self.successes[name] - self.successes[baseline]
        estimate = intervals.difference(gains)
        gain_by_task = gains.sum(1).round(9)  # shares that cancel may leave a rounding error
        return {
            "baseline": baseline,
            "difference": estimate.mean,
            "interval": [estimate.low, estimate.high],
            "p": estimate.p,
            "helped": int((gain_by_task > 0).sum()),
            "harmed": int((gain_by_task < 0).sum()),
        }


def pair(outcomes: Iterable[Outcome], names: Sequence[str]) -> Paired:
    """Keeps the seeds that all the names played, and the tasks that all have an outcome for with each of those."""
    outcomes = list(outcomes)
    seeds = _shared([{outcome.seed for outcome in outcomes if outcome.name == name} for name in names])
    outcomes = _without_unmatched_samples([outcome for outcome in outcomes if outcome.seed in seeds])
    temperatures = {outcome.name: outcome.temperature for outcome in outcomes if outcome.is_sample}

    # By name and seed, then by task. A rate is that of one temperature, and never of a mixture.
    scored = defaultdict[tuple[str, int], dict[str, list[bool]]](dict)
    first_played = defaultdict[tuple[str, int], set[str]](set)
    for outcome in outcomes:
        if outcome.temperature == temperatures.get(outcome.name, 0.0):
            scored[outcome.name, outcome.seed].setdefault(outcome.task_id, []).append(outcome.success)
        if not outcome.is_sample:
            first_played[outcome.name, outcome.seed].add(outcome.task_id)

    tasks = _shared([first_played[name, seed] & scored[name, seed].keys() for name in names for seed in seeds])
    successes = {
        name: np.array([[fmean(scored[name, seed][task_id]) for seed in seeds] for task_id in tasks]) for name in names
    }
    kept_tasks = set(tasks)
    return Paired(tasks, seeds, successes, [outcome for outcome in outcomes if outcome.task_id in kept_tasks])


def pair_comparison(rows: Sequence[Mapping[str, Any]], trials: Mapping[str, Sequence[Trial]]) -> Paired:
    """The pairing of one comparison's memories."""
    return pair(outcomes_of(rows, trials), [row["memory"] for row in rows])


def is_graded(scores: Iterable[float], success_varies: bool) -> bool:
    """Whether the scores tell what success does not: they come in degrees, or they differ where success never does."""
    return len(set(scores)) > (MAX_UNGRADED_SCORES if success_varies else 1)


def add_holm(tests: Sequence[dict[str, Any]]) -> None:
    """Gives each test a `p_holm`, which is corrected for all of them."""
    for test, adjusted in zip(tests, intervals.holm([test["p"] for test in tests]), strict=True):
        test["p_holm"] = adjusted


def _without_unmatched_samples(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Names with equal attempts are tested against each other, so either all are scored on samples or none is."""
    sampled = {(outcome.name, outcome.seed) for outcome in outcomes if outcome.is_sample}
    unmatched = {outcome.attempts for outcome in outcomes if (outcome.name, outcome.seed) not in sampled}
    return [outcome for outcome in outcomes if not (outcome.is_sample and outcome.attempts in unmatched)]


def _shared(sets: Sequence[set[Any]]) -> list[Any]:
    return sorted(set.intersection(*sets)) if sets else []
