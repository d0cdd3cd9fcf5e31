"""95% intervals and tests. Outcomes come as a matrix, with a row for each task and a column for each seed.

An outcome is 1 or 0, or the share of a task's plays that succeeded. Either way the task is the unit: playing it again
tells more about that task, and nothing about the tasks that were not played.
"""

from collections.abc import Sequence
from math import comb, inf, sqrt
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy import special

Z = float(special.ndtri(0.975))
GAIN_LEVELS = 120  # the exact test rounds a gain to a multiple of one over this
PASS_AT = (1, 2, 5, 10, 20, 50, 100)


class Estimate(NamedTuple):
    """A mean with its 95% confidence interval."""

    mean: float
    low: float
    high: float
    p: float = 1.0  # against a mean of zero; for differences


def rate(successes: np.ndarray) -> Estimate:
    """The success rate of outcomes [tasks, seeds].

    It has Wilson's interval, or, where seeds differ, one that also holds the spread between them.
    """
    if _seeds_differ(successes):
        return _within(_crossed(successes), 0.0)
    count = _effective_count(successes)
    mean = float(successes.mean())
    centre = (mean + Z**2 / (2 * count)) / (1 + Z**2 / count)
    half = Z * sqrt(mean * (1 - mean) / count + Z**2 / (4 * count**2)) / (1 + Z**2 / count)
    return Estimate(mean, min(max(centre - half, 0.0), mean), max(min(centre + half, 1.0), mean))


def difference(gains: np.ndarray) -> Estimate:
    """The mean of paired differences [tasks, seeds], each from -1 to 1.

    Where the seeds agree, as a single one does: Agresti and Min's interval, and an exact test of the gains' signs,
    which with one play of each task is McNemar's.
    """
    if _seeds_differ(gains):
        return _within(_crossed(gains), -1.0)
    by_task = gains[:, 0]
    count = len(gains) + 2  # their two added tasks: half a task helped, half a task harmed, and one unchanged
    centre = float(by_task.sum()) / count
    mean_square = (float((by_task**2).sum()) + 1) / count
    half = Z * sqrt((mean_square - centre**2) / count)
    return Estimate(float(gains.mean()), max(centre - half, -1.0), min(centre + half, 1.0), _sign_flip_p(by_task))


def mean_score(scores: np.ndarray) -> Estimate:
    """The mean of scores [tasks, seeds] on any scale, or of their paired differences, with Student's interval."""
    if _seeds_differ(scores):
        return _crossed(scores)
    mean = float(scores.mean())
    if len(scores) < 2:
        return Estimate(mean, -inf, inf)
    return _student(mean, float(scores[:, 0].std(ddof=1)) / sqrt(len(scores)), len(scores) - 1)


def average(parts: Sequence[Estimate], floor: float) -> Estimate:
    """The mean over independent suites, each with the same weight. The interval goes no lower than `floor`."""
    mean = fmean(part.mean for part in parts)
    below = sqrt(sum((part.mean - part.low) ** 2 for part in parts)) / len(parts)
    above = sqrt(sum((part.high - part.mean) ** 2 for part in parts)) / len(parts)
    error = (below if mean > 0 else above) / Z
    p = 2 * float(special.ndtr(-abs(mean) / error)) if error else float(not mean)
    return Estimate(mean, max(mean - below, floor), min(mean + above, 1.0), p)


def holm(ps: Sequence[float]) -> list[float]:
    """Holm's adjusted p-values: the chance of any false finding among them all stays under the level."""
    adjusted = [1.0] * len(ps)
    highest = 0.0
    for rank, index in enumerate(sorted(range(len(ps)), key=ps.__getitem__)):
        adjusted[index] = highest = max(highest, min((len(ps) - rank) * ps[index], 1.0))
    return adjusted


def pass_at(samples: Sequence[Sequence[int]]) -> dict[str, float]:
    """The unbiased estimate that one of k samples passes. A task counts for each k that it has samples for."""
    found = {}
    for k in sorted({*PASS_AT, max(map(len, samples), default=0)} - {0}):
        if enough := [each for each in samples if len(each) >= k]:
            found[f"pass@{k}"] = fmean(1 - comb(len(each) - sum(each), k) / comb(len(each), k) for each in enough)
    return found


def _effective_count(successes: np.ndarray) -> float:
    """How many tasks, played once each, would give as certain a rate.

    Shares vary less than ones and zeros do. Wilson's Z² added tasks keep their full variance, so that a few tasks
    whose shares happen to agree do not pass for certainty.
    """
    tasks = len(successes)
    averaged_out = float((successes * (1 - successes)).mean()) * tasks / (tasks + Z**2)
    if not averaged_out:
        return tasks
    variance = float(successes.mean() * (1 - successes.mean()))
    return tasks * variance / (variance - averaged_out)


def _sign_flip_p(gains: np.ndarray) -> float:
    """The chance of a sum as far from zero, if each task's gain were as likely to have had the other sign."""
    levels = np.rint(gains * GAIN_LEVELS).astype(int)
    levels = levels[levels != 0]
    if not len(levels):
        return 1.0
    levels //= np.gcd.reduce(np.abs(levels))
    lesser_side = min(levels[levels > 0].sum(), -levels[levels < 0].sum())
    chances = np.zeros(lesser_side + 1)  # that the gains on one side sum to 0, 1, and so on
    chances[0] = 1.0
    for size in np.abs(levels):
        chances[size:] += chances[:-size].copy()
        chances /= 2
    return min(2 * float(chances.sum()), 1.0)


def _seeds_differ(outcomes: np.ndarray) -> bool:
    return len(outcomes) > 1 and bool((outcomes != outcomes[:, :1]).any())


def _crossed(outcomes: np.ndarray) -> Estimate:
    """Tasks and seeds as crossed random effects, with Satterthwaite's degrees of freedom."""
    tasks, seeds = outcomes.shape
    mean = float(outcomes.mean())
    by_task = outcomes.mean(1, keepdims=True)
    by_seed = outcomes.mean(0, keepdims=True)
    task_square = seeds * by_task.var(ddof=1)
    seed_square = tasks * by_seed.var(ddof=1)
    rest = ((outcomes - by_task - by_seed + mean) ** 2).sum() / ((tasks - 1) * (seeds - 1))
    task_part = max(task_square, rest)
    seed_part = max(seed_square - rest, 0.0)
    total = task_part + seed_part
    freedom = max(total**2 / (task_part**2 / (tasks - 1) + seed_part**2 / (seeds - 1)), seeds - 1)
    return _student(mean, sqrt(total / (tasks * seeds)), freedom)


def _student(mean: float, error: float, freedom: float) -> Estimate:
    half = float(special.stdtrit(freedom, 0.975)) * error
    p = 2 * float(special.stdtr(freedom, -abs(mean) / error)) if error else float(not mean)
    return Estimate(mean, mean - half, mean + half, p)


def _within(estimate: Estimate, floor: float) -> Estimate:
    return estimate._replace(low=max(estimate.low, floor), high=min(estimate.high, 1.0))
