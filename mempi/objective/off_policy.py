"""Learning from outcomes that were logged, where each choice had a known probability and cannot be played again."""

import torch
from torch import Tensor


def inverse_propensity(probabilities: Tensor, cap: float) -> Tensor:
    """Weights under which a rare choice counts as much as a common one. The cap trades a bias for less variance."""
    return 1 / probabilities.clamp(min=1 / cap)


def logged_hint_loss(log_probs: Tensor, above: Tensor, below: Tensor) -> Tensor:
    """Raises a hint's probability by how far its scores were `above` the mean, and lowers it by how far `below`.

    All are [hints], with each hint's whole log-probability. The second term is the unlikelihood, −log(1 − p). A policy
    gradient vanishes on a hint that the guide is sure of, and runs away on one that it no longer writes; this does
    neither.
    """
    log_unlikely = (-log_probs.clamp(max=-1e-6).expm1()).log()
    return -(above * log_probs + below * log_unlikely)


def doubly_robust_gain(
    scores: Tensor, spoke: Tensor, hint_probability: Tensor, with_hint: Tensor, without: Tensor, cap: float
) -> Tensor:
    """For each record, an estimate of what speaking gains over silence. All are [records].

    `with_hint` and `without` are a critic's predictions. Its errors are corrected by the logged decision's probability.
    """
    weight = inverse_propensity(torch.where(spoke, hint_probability, 1 - hint_probability), cap)
    return with_hint - without + weight * torch.where(spoke, scores - with_hint, without - scores)


def correlation_z(first: Tensor, second: Tensor, weights: Tensor | None = None) -> float:
    """The covariance of two [records] tensors, in standard errors: about standard normal if they are unrelated."""
    weights = torch.ones_like(first) if weights is None else weights
    shares = weights / weights.sum()
    products = weights * (first - shares @ first) * (second - shares @ second)
    spread = products.square().sum().sqrt()
    return float(products.sum() / spread) if spread else 0.0
