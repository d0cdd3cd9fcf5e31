"""Linear heads that are fitted outright to a sliding window of steps: the decision head, and PPO's critic."""

import torch
from torch import Tensor

from mempi.guide.head import LinearHead
from mempi.objective.linear_fit import fit_logistic, fit_ridge


class WindowFit:
    """Ridge regression. Its whole state is `rows`, [examples, 2 + width]: the step, the target and the features."""

    def __init__(self, head: LinearHead, window: int, penalty: float) -> None:
        self.head = head
        self._window = window
        self._penalty = penalty
        self.rows = torch.zeros(0, 2 + len(head.weight))

    def add(self, step: int, features: list[Tensor], targets: list[float]) -> None:
        """Adds a step's examples, each with [width] features, and drops those that have left the window."""
        pairs = zip(features, targets, strict=True)
        new = [torch.cat([torch.tensor([float(step), target]), row.cpu()])[None] for row, target in pairs]
        self.rows = torch.cat([self.rows[self.rows[:, 0] > step - self._window], *new])

    def refit(self) -> None:
        """Sets the head's weights from the rows."""
        if len(self.rows):
            self.head.fit(self.rows[:, 2:].to(self.head.weight.device), lambda rows: self._fit(rows, self.rows[:, 1]))

    def _fit(self, features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return fit_ridge(features, targets, self._penalty)


class DecisionFit(WindowFit):
    """Targets are Δ. Cross-entropy towards the better branch, weighted by how much better it was."""

    def _fit(self, features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return fit_logistic(features, targets < 0, targets.abs(), self._penalty)
