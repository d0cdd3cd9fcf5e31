"""mempi-train algo._target_=my_algorithm.Reinforce +algo.momentum=0.8, from this folder."""

from torch import Tensor

from mempi_train import Algorithm, Group, MicroBatch


class Reinforce(Algorithm):
    """REINFORCE on whole branches, against a running mean of the reward. It has no ratio, no clip and no gate."""

    def __init__(self, momentum: float = 0.9) -> None:
        self.momentum = momentum
        self.baseline = 0.0

    def advantages(self, groups: list[Group]) -> list[Group]:
        for branch in (branch for group in groups for branch in group.branches):
            branch.decision_advantage = branch.reward - self.baseline
        return groups

    def loss(self, batch: MicroBatch) -> Tensor:
        log_probs = batch.decision_log_probs + batch.per_branch(batch.log_probs)  # [branches]
        loss = -(batch.decision_advantages * log_probs).sum() / batch.step_branches
        batch.metrics["reinforce_loss"] = loss.item()
        return loss

    def after_update(self, groups: list[Group], step: int) -> None:
        for group in groups:
            self.baseline += (1 - self.momentum) * (sum(group.rewards) / len(group.rewards) - self.baseline)

    def state_dict(self) -> dict[str, float]:
        return {"baseline": self.baseline}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.baseline = state["baseline"]
