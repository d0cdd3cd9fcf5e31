"""A linear head on standardised hidden states: the decision head, and PPO's critic."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class LinearHead(nn.Module):
    """One number from a hidden state of size `width`: the logit of speaking, or a value.

    Starts at zero, so a fresh decision head speaks with probability exactly one half.
    """

    mean: Tensor  # [width]
    scale: Tensor  # [width]

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))
        self.bias = nn.Parameter(torch.zeros(()))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def standardise(self, features: Tensor) -> Tensor:
        """Centres and scales features [..., width] by the statistics from `calibrate`, in float32."""
        return (features.float() - self.mean) / self.scale

    def forward(self, features: Tensor) -> Tensor:
        """Maps features [..., width] to outputs [...]."""
        return self.standardise(features) @ self.weight + self.bias

    @torch.no_grad()
    def calibrate(self, features: Tensor) -> None:
        """Takes the mean and the scale for `standardise` from features [rows, width]."""
        spread = features.float().std(0, correction=0)
        self.mean.copy_(features.float().mean(0))
        # The floor keeps a feature that barely varies here from exploding on other prompts.
        self.scale.copy_(spread.clamp(min=0.1 * spread.mean().item()) if spread.max() > 1e-4 else 1 + spread)

    @torch.no_grad()
    def fit(self, features: Tensor, solve: Callable[[Tensor], tuple[Tensor, Tensor]]) -> "LinearHead":
        """Calibrates on features [rows, width], then sets the head outright and returns it.

        `solve` gives the weight [width] and the scalar bias for the standardised features.
        """
        self.calibrate(features)
        weight, bias = solve(self.standardise(features))
        self.weight.copy_(weight)
        self.bias.copy_(bias)
        return self
