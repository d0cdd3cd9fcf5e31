"""mempi-train algo._target_=my_replay.Replay +algo.steps_back=10, from this folder."""

from collections import defaultdict
from statistics import fmean

from mempi_train import Algorithm, Group


class Replay(Algorithm):
    """Off-policy: a step trains on all that its tasks were played with lately, against each task's mean reward.

    The inherited loss weights each old hint by how much likelier it is now than when it was sampled.
    """

    def __init__(self, steps_back: int = 10) -> None:
        self.steps_back = steps_back

    def advantages(self, groups: list[Group]) -> list[Group]:
        task_ids = [group.context.task.id for group in groups]
        replayed = self.history.groups(task_ids, since_step=self.history.step - self.steps_back)
        rewards = defaultdict(list)
        for group in replayed:
            rewards[group.context.task.id] += group.rewards
        for group in replayed:
            baseline = fmean(rewards[group.context.task.id])
            for branch in group.branches:
                branch.decision_advantage = branch.reward - baseline
                branch.content_advantages = [branch.reward - baseline] * len(branch.ids)
        return replayed
