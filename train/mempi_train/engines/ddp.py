"""Data parallelism: every rank holds the whole guide, and the gradients are summed once for each step."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from torch import Tensor

from mempi.errors import require
from mempi.finetuning.engine import Engine, LossTerm
from mempi.guide.guide import Guide
from mempi.models.gradient_checkpointing import enable_gradient_checkpointing
from mempi.models.tokens import fill_batches
from mempi.runtime.distributed.options import DistributedConfig
from mempi.runtime.distributed.world import World

T = TypeVar("T")

BUCKET_NUMBERS = 2**26


class DdpEngine(Engine):
    """Every rank is given the same list of loss terms, and runs its shard of them."""

    def __init__(
        self, guide: Guide, world: World, options: DistributedConfig, max_grad_norm: float, micro_batch_tokens: int
    ) -> None:
        self.world = world
        self.options = options
        super().__init__(guide, max_grad_norm, micro_batch_tokens)

    @cached_property
    def accelerator(self) -> Any:
        """Made only where it is needed, since Accelerate keeps its settings for the whole process."""
        cpu_ranks = self.world.size > 1 and self.guide.backbone.device.type == "cpu"
        return Accelerator(device_placement=False, cpu=cpu_ranks)

    def shard(self, micro_batches: Sequence[T]) -> Sequence[T]:
        return micro_batches[self.world.rank :: self.world.size]

    def backward(self, terms: Sequence[LossTerm]) -> None:
        super().backward(terms)
        self._sum_gradients()

    def sum_over_ranks(self, sums: Mapping[str, float]) -> dict[str, float]:
        gathered = self.world.all_gather(dict(sums))
        return {name: sum(each.get(name, 0.0) for each in gathered) for name in sorted(set().union(*gathered))}

    def _prepare(self) -> list[torch.nn.Parameter]:
        if self.options.gradient_checkpointing:
            found = enable_gradient_checkpointing(self.guide.backbone, 0)
            require(found, "this model has no layers that distributed.gradient_checkpointing could recompute")
        elif self.options.checkpoints_long_micro_batches:
            enable_gradient_checkpointing(self.guide.backbone, self.micro_batch_tokens)
        return super()._prepare()

    def _sum_gradients(self) -> None:
        if self.world.size == 1:
            return
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        for bucket in fill_batches(weights, Tensor.numel, BUCKET_NUMBERS):
            flat = torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in bucket])
            summed = self.accelerator.reduce(flat, "sum").split([weight.numel() for weight in bucket])
            for weight, gradient in zip(bucket, summed, strict=True):
                weight.grad = gradient.view_as(weight)
