"""What a branch earns."""

from mempi.types import Episode


def outcome_minus_length(
    episode: Episode, length_share: float, length_weight: float = 0.1, partial_credit: float = 0.0
) -> float:
    """The default reward: 1 for a success, less a penalty on the hint's length.

    `length_share` is the hint's length over the longest allowed. A failure earns `partial_credit` of its score.
    """
    outcome = 1.0 if episode.success else partial_credit * episode.score
    return outcome - length_weight * length_share
