"""Which tasks a step trains on."""

import random
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from mempi.errors import require
from mempi.utils.hooks import HasHooks
from mempi.utils.seeding import derive_seed
from mempi_train.rl.groups import Group

if TYPE_CHECKING:
    from mempi_train.rl.history import History

POOL_FACTOR = 3  # the critic is asked about this many tasks for each that is drawn
LEAST_DOUBT = 0.01  # in reward, so that no task is given up for good
OUTSIDE_POOL = 1e-12  # the weight of a task that it was not asked about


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


class BySuite(TaskSampler):
    """The on-policy algorithms' default. A suite is drawn from by its weight, and its tasks evenly."""

    def __init__(self, shares: Sequence[tuple[float, Sequence[str]]]) -> None:
        self._shares = shares

    def draw(self, count: int, seed: int) -> list[str]:
        return self._draw(count, seed, lambda task_id: 1.0)

    def _draw(self, count: int, seed: int, weight_of: Callable[[str], float]) -> list[str]:
        """Within its suite, a task is drawn by its weight."""
        task_ids = [task_id for _, suite_ids in self._shares for task_id in suite_ids]
        parts = [(share, torch.tensor(list(map(weight_of, suite_ids)))) for share, suite_ids in self._shares]
        weights = torch.cat([share * part / part.sum() for share, part in parts])
        drawn = torch.multinomial(weights, min(count, len(weights)), generator=torch.Generator().manual_seed(seed))
        return [task_ids[index] for index in drawn.tolist()]


class InDoubt(BySuite):
    """The default learner's. Of a pool of tasks, it favours those whose best hint the critic is least sure of.

    `doubts` gives that for the tasks that have been played. Any other is as doubtful as the worst of those.
    """

    def __init__(
        self, shares: Sequence[tuple[float, Sequence[str]]], doubts: Callable[[Sequence[str], int], dict[str, float]]
    ) -> None:
        super().__init__(shares)
        self._doubts = doubts

    def draw(self, count: int, seed: int) -> list[str]:
        pool = super().draw(POOL_FACTOR * count, derive_seed(seed, "pool"))
        doubts = self._doubts(pool, seed)
        weights = {task_id: (doubt + LEAST_DOUBT) ** 2 for task_id, doubt in doubts.items()}
        weights = {task_id: weights.get(task_id, max(weights.values(), default=1.0)) for task_id in pool}
        return self._draw(count, seed, lambda task_id: weights.get(task_id, OUTSIDE_POOL))
