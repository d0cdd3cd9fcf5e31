"""Which tasks a step trains on."""

import random
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch

from mempi.errors import require
from mempi.types import Bank
from mempi.utils.hooks import HasHooks
from mempi_train.rl.groups import Group

if TYPE_CHECKING:
    from mempi_train.rl.history import History

# The failure rate assumed, until it is played, for a task that the bank has a hint for.
TAUGHT_FAILURE_RATE = 0.1


class TaskSampler(HasHooks):
    """Draws each step's tasks; this base class draws them evenly. Change your state only in `observe`."""

    task_ids: Sequence[str]  # the training tasks
    history: "History"  # every earlier training episode

    def setup(self, task_ids: Sequence[str], history: "History") -> None:
        """Called once, before the first step and before `load_state_dict`."""
        self.task_ids = task_ids
        self.history = history

    def draw(self, count: int, seed: int) -> Sequence[str]:
        """The ids of up to `count` different tasks. Take all randomness from `seed`, or a resumed run will differ."""
        return random.Random(seed).sample(self.task_ids, min(count, len(self.task_ids)))

    def observe(self, groups: Sequence[Group]) -> None:
        """Hears of a step's groups once they have been trained on."""

    def state_dict(self) -> Mapping[str, Any]:
        """Your own state, for checkpoints. Each value is a tensor, or something that JSON can hold."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes back what `state_dict` gave. Tensors come on the CPU."""
        require(not state, f"{type(self).__name__} saves a state, so it needs a load_state_dict")


class FailureFocus(TaskSampler):
    """The default. Tasks that the guide already gets solved teach little, so they come up less often.

    A suite is drawn from by its weight, and in it a task by 1 - focus + focus × its last failure rate.
    """

    def __init__(self, shares: Sequence[tuple[float, Sequence[str]]], bank: Bank, focus: float) -> None:
        taught = {entry.task_id for entry in bank}
        self._ids = [task_id for _, task_ids in shares for task_id in task_ids]
        self._focus = focus
        self._shares = [share for share, _ in shares]
        self._sizes = [len(task_ids) for _, task_ids in shares]
        self._index = {task_id: index for index, task_id in enumerate(self._ids)}
        self.failure_rates = torch.tensor([TAUGHT_FAILURE_RATE if task_id in taught else 1.0 for task_id in self._ids])

    def draw(self, count: int, seed: int) -> list[str]:
        parts = (1 - self._focus + self._focus * self.failure_rates).split(self._sizes)
        weights = torch.cat([share * part / part.sum() for share, part in zip(self._shares, parts, strict=True)])
        drawn = torch.multinomial(weights, min(count, len(weights)), generator=torch.Generator().manual_seed(seed))
        return [self._ids[index] for index in drawn.tolist()]

    def observe(self, groups: Sequence[Group]) -> None:
        for group in groups:
            branches = [branch for branch in group.branches if branch.sample] or group.branches
            failure_rate = fmean(not branch.episode.success for branch in branches)
            self.failure_rates[self._index[group.context.task.id]] = failure_rate

    def state_dict(self) -> dict[str, Any]:
        return {"failure_rates": self.failure_rates}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.failure_rates.copy_(state["failure_rates"])
