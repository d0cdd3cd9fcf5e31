"""Which tasks a step trains on. Those that the guide already gets solved teach little, so they come up less often."""

from collections.abc import Sequence
from statistics import fmean

import torch

from mempi.types import Bank
from mempi_train.rl.groups import Group

# The failure rate assumed, until it is played, for a task that the bank has a hint for.
TAUGHT_FAILURE_RATE = 0.1


class Curriculum:
    """A suite is drawn from by its weight, and in it a task by 1 - focus + focus × its last failure rate."""

    def __init__(self, shares: Sequence[tuple[float, Sequence[str]]], bank: Bank, focus: float) -> None:
        taught = {entry.task_id for entry in bank}
        self._ids = [task_id for _, task_ids in shares for task_id in task_ids]
        self._focus = focus
        self._shares = [share for share, _ in shares]
        self._sizes = [len(task_ids) for _, task_ids in shares]
        self._index = {task_id: index for index, task_id in enumerate(self._ids)}
        self.failure_rates = torch.tensor([TAUGHT_FAILURE_RATE if each in taught else 1.0 for each in self._ids])

    def draw(self, count: int, seed: int) -> list[str]:
        parts = (1 - self._focus + self._focus * self.failure_rates).split(self._sizes)
        weights = torch.cat([share * part / part.sum() for share, part in zip(self._shares, parts, strict=True)])
        drawn = torch.multinomial(weights, min(count, len(weights)), generator=torch.Generator().manual_seed(seed))
        return [self._ids[index] for index in drawn.tolist()]

    def observe(self, groups: Sequence[Group]) -> None:
        for group in groups:
            branches = [branch for branch in group.branches if branch.sample] or group.branches
            self.failure_rates[self._index[group.context.task.id]] = fmean(not b.episode.success for b in branches)
