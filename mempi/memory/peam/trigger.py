"""What is worth consolidating, and when. Every input is a share or a ratio, so no threshold depends on scale."""

from collections.abc import Mapping, Sequence
from math import sqrt
from statistics import NormalDist, fmean, median
from typing import NamedTuple

WINDOW = 10
LEVEL = 0.05


class Candidate(NamedTuple):
    """The statistics of a category that decide whether it is worth consolidating."""

    cost: float  # of a slow episode, in any unit
    stability: float  # the share of its tasks that were solved
    redundancy: float  # the share of those that the fast module has been taught already
    risk: float  # how similar it is to another category that is consolidated


def worthiness(candidates: Mapping[str, Candidate]) -> dict[str, float]:
    """Each category's priority for consolidation: cost and stability raise it, redundancy and risk lower it."""
    max_cost = max(each.cost for each in candidates.values()) or 1.0
    return {
        name: 0.4 * each.cost / max_cost + 0.3 * each.stability - 0.2 * each.redundancy - 0.1 * each.risk
        for name, each in candidates.items()
    }


def failures_rose(failed: Sequence[bool]) -> bool:
    """Whether the last `WINDOW` episodes failed more often than the earlier ones, by a one-sided z-test."""
    earlier = failed[:-WINDOW]
    recent = failed[-WINDOW:]
    if not earlier or not 0 < (pooled := fmean(failed)) < 1:
        return False
    z = (fmean(recent) - fmean(earlier)) / sqrt(pooled * (1 - pooled) * (1 / len(recent) + 1 / len(earlier)))
    return z > NormalDist().inv_cdf(1 - LEVEL)


def due(category: str, failed: Sequence[bool], candidates: Mapping[str, Candidate], is_new: bool) -> bool:
    """Whether to consolidate now: the category's priority is at least the median, and its failure rate has risen.

    A new category has no earlier rate to rise from, so a full window of episodes is enough for it.
    """
    priorities = worthiness(candidates)
    high_priority = priorities[category] >= median(priorities.values()) - 1e-9
    return high_priority and (len(failed) >= WINDOW if is_new else failures_rose(failed))
