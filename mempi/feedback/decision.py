"""Fits the decision head to logged outcomes."""

import torch
from torch import Tensor

from mempi.feedback.logged import Logged
from mempi.guide.head import LinearHead
from mempi.objective.linear_fit import fit_logistic, fit_ridge
from mempi.objective.off_policy import doubly_robust_gain

CRITIC_PENALTY = 1000.0
PENALTIES = (1e6, 1e4, 1e3, 1e2, 1e1)  # of equally good ones, the first is taken; it all but ignores the context
FOLDS = 3
MAX_WEIGHT = 20.0
MIN_RECORDS = 10  # with a hint, and without


def critic(features: Tensor, scores: Tensor) -> LinearHead:
    """Predicts the score from features [records, width]."""
    return LinearHead(features.shape[1]).fit(features, lambda rows: fit_ridge(rows, scores, CRITIC_PENALTY))


@torch.no_grad()
def fit_decision(head: LinearHead, logged: Logged, features: Tensor) -> None:
    """Fits the head in place, so that it speaks where its probability is at least one half.

    One outcome says little of what a hint gained, so the penalty is chosen by cross-validation over the contexts.
    """
    spoke = logged.spoke
    with_hint, without = (critic(features[rows], logged.scores[rows])(features) for rows in (spoke, ~spoke))
    gains = doubly_robust_gain(logged.scores, spoke, logged.hint_probability, with_hint, without, MAX_WEIGHT)
    gains *= logged.recency
    gains /= gains.abs().mean().clamp(min=1e-12)  # the penalties then suit scores on any scale
    folds = torch.tensor(logged.contexts) % FOLDS

    def fitted(rows: Tensor, penalty: float) -> LinearHead:
        own = gains[rows]
        return LinearHead(features.shape[1]).fit(features[rows], lambda x: fit_logistic(x, own > 0, own.abs(), penalty))

    def gain_on_other_contexts(penalty: float) -> float:
        tests = [folds == fold for fold in folds.unique()]
        return sum(float(gains[test] @ (fitted(~test, penalty)(features[test]) >= 0).float()) for test in tests)

    penalty = max(PENALTIES, key=gain_on_other_contexts) if folds.any() else PENALTIES[0]
    head.load_state_dict(fitted(torch.ones_like(spoke), penalty).state_dict())
