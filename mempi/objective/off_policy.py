"""Learning from outcomes that were logged, where each choice had a known probability and cannot be played again."""

import torch
from torch import Tensor


def inverse_propensity(probabilities: Tensor, cap: float) -> Tensor:
    """Weights under which a rare choice counts as much as a common one. The cap trades a bias for less variance."""
    return 1 / probabilities.clamp(min=1 / cap)


def correlation_z(first: Tensor, second: Tensor, weights: Tensor | None = None) -> float:
    """The covariance of two [records] tensors, in standard errors: about standard normal if they are unrelated."""
    weights = torch.ones_like(first) if weights is None else weights
    shares = weights / weights.sum()
    products = weights * (first - shares @ first) * (second - shares @ second)
    spread = products.square().sum().sqrt()
    return float(products.sum() / spread) if spread else 0.0
