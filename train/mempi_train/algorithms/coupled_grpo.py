"""`algo=grpo_coupled`: stock GRPO, in which the decision is sampled like any token."""

from collections.abc import Sequence

from mempi.errors import require
from mempi_train.algorithms.base import Algorithm
from mempi_train.rl.groups import Group


class CoupledGrpo(Algorithm):
    """Compares the branches of each group with `algo.advantage`, a `GroupAdvantage`."""

    def advantages(self, groups: Sequence[Group]) -> list[Group]:
        for group in groups:
            found = self.advantage(group.rewards, group.spoke)
            sound = len(found.decision) == len(found.content) == len(group.branches)
            require(sound, "algo.advantage must give a decision and a content advantage for each branch")
            for branch, decision, content in zip(group.branches, found.decision, found.content, strict=True):
                branch.decision_advantage = decision
                branch.content_advantages = [content] * len(branch.ids)
        return list(groups)
