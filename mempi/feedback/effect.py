"""Does the guide help? The conversations that it served as usual, against those held out at random."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import NormalDist, fmean
from typing import Any

from mempi.feedback.records import EXPLORING, HELD_OUT, USUAL

MIN_SCORES = 10  # in each arm, for an interval
# Arms whose shares of scored conversations differ by both of these are not compared.
MAX_SHARE_GAP = 0.05
MAX_SHARE_GAP_ERRORS = 3.0  # standard errors
Z = NormalDist().inv_cdf(0.975)

Outcome = tuple[str, float, str, float | None]  # version, holdout, arm and score


def effect(outcomes: Iterable[Outcome]) -> dict[str, Any]:
    """The gain in mean score with its 95% interval: for each period, and over all periods that have one.

    A period has one version and one held-out share. Pooling the records across shares would let a change in the
    traffic pass for an effect, so the periods' own effects are averaged, by their numbers of scores.
    A period is `lopsided`, and has no effect, if one arm is scored much more often than the other.
    """
    arms: dict[tuple[str, float], dict[str, list[float | None]]] = defaultdict(lambda: defaultdict(list))
    for version, holdout, arm, score in outcomes:
        arms[version, holdout][arm].append(score)
    periods = []
    measured = []
    for (version, holdout), given in arms.items():
        scores = {arm: [each for each in given[arm] if each is not None] for arm in (USUAL, HELD_OUT, EXPLORING)}
        counts = {
            arm: {"conversations": len(given[arm]), "scored": len(own), "mean": fmean(own) if own else None}
            for arm, own in scores.items()
        }
        parts = []
        is_lopsided = _is_lopsided(given[USUAL], given[HELD_OUT])
        if min(len(scores[USUAL]), len(scores[HELD_OUT])) >= MIN_SCORES and not is_lopsided:
            parts = [(scores[USUAL], scores[HELD_OUT])]
        period = {"version": version, "holdout": holdout, "lopsided": is_lopsided, "arms": counts}
        periods.append(period | _difference(parts))
        measured += parts
    return {**_difference(measured), "periods": periods}


def _is_lopsided(usual: Sequence[float | None], held_out: Sequence[float | None]) -> bool:
    """Whether the hint changes who sends a score, as when only successes are reported. The means then mislead."""
    if not (usual and held_out):
        return False
    usual_share, held_out_share, pooled = (
        fmean(score is not None for score in scores) for scores in (usual, held_out, [*usual, *held_out])
    )
    standard_error = math.sqrt(pooled * (1 - pooled) * (1 / len(usual) + 1 / len(held_out)))
    return abs(usual_share - held_out_share) > max(MAX_SHARE_GAP, MAX_SHARE_GAP_ERRORS * standard_error)


def _difference(parts: Sequence[tuple[list[float], list[float]]]) -> dict[str, Any]:
    """Agresti and Caffo's interval: each arm gets a lowest and a highest score more, shared out over the periods."""
    if not parts:
        return {"effect": None, "interval": None}
    scores = [score for part in parts for arm in part for score in arm]
    ends = (min(*scores, 0.0), max(*scores, 1.0))
    gain = centre = spread = 0.0
    for usual, held_out in parts:
        share = (len(usual) + len(held_out)) / len(scores)
        gain += share * (fmean(usual) - fmean(held_out))
        for arm, sign in ((usual, 1), (held_out, -1)):
            mean, squared_error = _padded(arm, ends, 1 / len(parts))
            centre += sign * share * mean
            spread += share**2 * squared_error
    return {"effect": gain, "interval": [centre - Z * math.sqrt(spread), centre + Z * math.sqrt(spread)]}


def _padded(scores: Sequence[float], ends: Sequence[float], weight: float) -> tuple[float, float]:
    """The mean and its squared standard error, when each of the `ends` counts as `weight` scores."""
    values = [*scores, *ends]
    weights = [1.0] * len(scores) + [weight] * len(ends)
    mean = fmean(values, weights)
    return mean, fmean([(value - mean) ** 2 for value in values], weights) / (sum(weights) - 1)
