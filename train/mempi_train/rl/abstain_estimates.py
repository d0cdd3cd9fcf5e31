"""A running estimate of each task's reward without a hint. The agent is frozen, so training does not change it."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from mempi.types import Episode
from mempi_train.rl.groups import Branch, Group

VISITS, PLAYS, REWARD, SUCCESSES = range(4)


class AbstainEstimates:
    """The abstain branch is played on a task's first visit and every `every`-th after it. 1 turns the estimate off."""

    def __init__(self, task_ids: Sequence[str], every: int) -> None:
        self._every = every
        self._row = {task_id: row for row, task_id in enumerate(task_ids)}
        self.sums = torch.zeros(len(task_ids), 4, dtype=torch.float64)

    def skippable(self, task_ids: Sequence[str]) -> set[str]:
        """Those whose abstain branch need not be played this time."""
        sums = {each: self.sums[self._row[each]] for each in task_ids}
        return {each for each, its in sums.items() if its[PLAYS] and its[VISITS] % self._every}

    def apply(self, groups: Sequence[Group]) -> list[Group]:
        """Learns from the abstain branches that were played, and gives every group the mean of its task."""
        return list(map(self._estimated, groups)) if self._every > 1 else list(groups)

    def _estimated(self, group: Group) -> Group:
        sums = self.sums[self._row[group.context.task.id]]
        silent = [b for b in group.branches if not b.sample]
        sums[VISITS] += 1
        for branch in silent:
            sums += sums.new_tensor([0, 1, branch.reward, branch.episode.success])
        if not sums[PLAYS]:
            return group
        stand_in = Episode(group.context.task, "", (), "success" if sums[SUCCESSES] else "failure")
        episode = silent[0].episode if silent else stand_in
        estimate = Branch(None, episode, (sums[REWARD] / sums[PLAYS]).item(), played=bool(silent))
        return replace(group, branches=[estimate, *(branch for branch in group.branches if branch.sample)])
