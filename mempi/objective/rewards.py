"""What a branch earns."""

from mempi.objective.score_scale import ScoreScales
from mempi.types import Episode

# A failure's credit is its share of the scale, up to this part of what the costliest success earns.
LINEAR_SHARE = 2 / 3
MIN_CEILING = 0.01


def outcome_minus_length(
    episode: Episode,
    length_share: float,
    length_weight: float = 0.1,
    partial_credit: float = 0.0,
    score_scales: ScoreScales | None = None,
) -> float:
    """The default reward: 1 for a success, less a penalty on the hint's length.

    `length_share` is the hint's length over the longest allowed. A failure earns `partial_credit` of its score, as a
    share of the scale that the trainer measures. While `length_weight` is below 1, that is always less than a success
    with the longest hint earns. A success that scores above the others earns the same credit for the difference.
    """
    scale = (score_scales or ScoreScales()).of(episode)
    if episode.success:
        outcome = 1 + _saturate(partial_credit * scale.margin(episode.score), 1.0)
    else:
        credit = partial_credit * scale.share(episode.score)
        ceiling = max(1 - length_weight, MIN_CEILING)
        outcome = _saturate(credit, ceiling) if credit >= 0 else -_saturate(-credit, 1.5)
    return outcome - length_weight * length_share


def _saturate(value: float, ceiling: float) -> float:
    """The value itself at first; then it keeps rising, ever more slowly, and stays below the ceiling."""
    knee = LINEAR_SHARE * ceiling
    if value <= knee:
        return value
    excess = value - knee
    room = 0.99 * (ceiling - knee)
    return knee + room / (1 + room / excess)
