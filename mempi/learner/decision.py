"""The decision head's fit: a logistic regression towards the better of speaking and silence."""

import torch
from torch import Tensor

from mempi.guide.head import LinearHead
from mempi.objective.linear_fit import fit_logistic

PENALTY = 10.0  # on the squares of the weights, for gains on a scale of about 1
FOLDS = 4


def fit_decision(head: LinearHead, features: Tensor, gains: Tensor, penalty: float) -> None:
    """Fits the head in place. A situation's `gains` entry is what speaking earns over silence, and its size the weight.

    `features` is [situations, width].
    """
    head.fit(features.to(head.weight.device), lambda rows: fit_logistic(rows, gains > 0, gains.abs(), penalty))


@torch.no_grad()
def held_out_probabilities(features: Tensor, gains: Tensor, penalty: float) -> Tensor:
    """Each situation's probability of speaking, by a head that was fitted without it. They show how the head errs."""
    folds = torch.arange(len(gains)) % FOLDS
    probabilities = torch.full((len(gains),), 0.5)
    for fold in folds.unique() if len(gains) > 1 else ():
        head = LinearHead(features.shape[1])
        fit_decision(head, features[folds != fold], gains[folds != fold], penalty)
        probabilities[folds == fold] = head(features[folds == fold]).sigmoid()
    return probabilities
