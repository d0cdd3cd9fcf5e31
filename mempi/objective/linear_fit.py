"""Fitting a linear head outright. With few examples this beats gradient steps, and an early mistake does not last."""

import torch
from torch import Tensor

NEWTON_STEPS = 12


def fit_ridge(features: Tensor, targets: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """Weight [width] and scalar bias of a least-squares fit of targets [rows] to features [rows, width].

    `penalty` is the L2 coefficient on the weight.
    """
    x = features.cpu().double()
    y = targets.cpu().double()
    centre = x.mean(0)
    weight = _solve(x - centre, y - y.mean(), penalty)
    return weight.float(), (y.mean() - centre @ weight).float()


def fit_logistic(features: Tensor, targets: Tensor, weights: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """Weight [width] and scalar bias that minimise the weighted cross-entropy, by Newton's method.

    `features` is [rows, width]; `targets`, from 0 to 1, and `weights` are [rows]. `penalty` is the L2 coefficient.
    """
    x, y, w = (tensor.cpu().double() for tensor in (features, targets, weights))
    # A constant feature this large carries the bias almost unpenalised, yet finite when all targets agree.
    constant = 10 * penalty**0.5
    x = torch.nn.functional.pad(x, (0, 1), value=constant)
    solution = x.new_zeros(x.shape[1])
    for _ in range(NEWTON_STEPS):
        logits = x @ solution
        probability = logits.sigmoid()
        curvature = (probability * (1 - probability)).clamp(min=1e-3)
        root = (w * curvature).sqrt()
        solution = _solve(x * root[:, None], (logits + (y - probability) / curvature) * root, penalty)
    return solution[:-1].float(), (solution[-1] * constant).float()


def _solve(x: Tensor, y: Tensor, penalty: float) -> Tensor:
    """Ridge regression without a bias: x [rows, width] and y [rows] give a weight [width]."""
    rows, width = x.shape
    if rows < width:  # the same solution from the smaller system
        return x.T @ torch.linalg.solve(x @ x.T + penalty * torch.eye(rows, dtype=x.dtype), y)
    return torch.linalg.solve(x.T @ x + penalty * torch.eye(width, dtype=x.dtype), x.T @ y)
