"""Training a guide: `train`, the algorithms, and the `mempi-train`, `mempi-export` and `mempi-serve` commands."""

from typing import TYPE_CHECKING

from mempi.utils.imports import lazy_exports
from mempi_train.api import TrainingResult, train

if TYPE_CHECKING:
    from mempi_train.algorithms.base import Algorithm
    from mempi_train.algorithms.coupled_grpo import CoupledGrpo
    from mempi_train.algorithms.grpo import Grpo
    from mempi_train.algorithms.micro_batch import MicroBatch
    from mempi_train.algorithms.ppo import Ppo
    from mempi_train.rl.groups import Branch, Group
    from mempi_train.rl.history import History
    from mempi_train.rl.proposers import Proposer
    from mempi_train.rl.task_sampler import TaskSampler

__all__ = [
    "Algorithm",
    "Branch",
    "CoupledGrpo",
    "Group",
    "Grpo",
    "History",
    "MicroBatch",
    "Ppo",
    "Proposer",
    "TaskSampler",
    "TrainingResult",
    "train",
]

# Loaded on first use, since the commands check their config before they import torch.
__getattr__ = lazy_exports(
    __name__,
    {
        "Algorithm": "mempi_train.algorithms.base",
        "Branch": "mempi_train.rl.groups",
        "CoupledGrpo": "mempi_train.algorithms.coupled_grpo",
        "Group": "mempi_train.rl.groups",
        "Grpo": "mempi_train.algorithms.grpo",
        "History": "mempi_train.rl.history",
        "MicroBatch": "mempi_train.algorithms.micro_batch",
        "Ppo": "mempi_train.algorithms.ppo",
        "Proposer": "mempi_train.rl.proposers",
        "TaskSampler": "mempi_train.rl.task_sampler",
    },
)
