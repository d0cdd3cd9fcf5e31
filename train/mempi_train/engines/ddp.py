"""Data parallelism: every rank holds the whole guide, and PyTorch's DDP reduces the gradients once for each step."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mempi.errors import require
from mempi.finetuning.engine import Engine, LossTerm
from mempi.guide.guide import Guide
from mempi.guide.prefix_trees import PromptHintPairs
from mempi.models.gradient_checkpointing import enable_gradient_checkpointing
from mempi.runtime.distributed.options import DistributedConfig
from mempi.runtime.distributed.world import World

T = TypeVar("T")


class LossModule(nn.Module):
    """What DDP or DeepSpeed wraps. The guide casts its own arithmetic inside a term, where neither undoes it."""

    def __init__(self, trained: nn.Module, ranks: int) -> None:
        super().__init__()
        self.trained = trained
        self._ranks = ranks

    def forward(self, term: LossTerm) -> Tensor:
        """The term's loss, scaled so that the mean over ranks, which both libraries take, is the sum."""
        return term() * self._ranks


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

    def micro_batches(self, branches: PromptHintPairs) -> list[slice]:
        return self.guide.micro_batches(branches, self.micro_batch_tokens, self.world.size)

    def shard(self, micro_batches: Sequence[T]) -> Sequence[T]:
        return micro_batches[self.world.rank :: self.world.size]

    def backward(self, terms: Sequence[LossTerm]) -> None:
        if self.world.size == 1:
            return super().backward(terms)
        *earlier, last = self.shard(terms) or [self._zero_loss]  # a rank with no term must still join the reduction
        with self._ddp.no_sync():
            for term in earlier:
                self._ddp(term).backward()
        self._ddp(last).backward()

    def sum_over_ranks(self, sums: Mapping[str, float]) -> dict[str, float]:
        gathered = self.world.all_gather(dict(sums))
        return {name: sum(each.get(name, 0.0) for each in gathered) for name in sorted(set().union(*gathered))}

    def _set_checkpointing(self) -> None:
        if self.options.gradient_checkpointing:
            found = enable_gradient_checkpointing(self.guide.backbone, 0)
            require(found, "this model has no layers that distributed.gradient_checkpointing could recompute")
        elif self.options.checkpoints_long_micro_batches:
            super()._set_checkpointing()

    @cached_property
    def _ddp(self) -> DistributedDataParallel:
        trained = nn.ParameterList([*self.weights.values(), *self.guide.head.parameters()])
        return DistributedDataParallel(
            LossModule(trained, self.world.size),
            init_sync=False,  # every rank has loaded the same weights
            find_unused_parameters=True,  # not every term reaches the decision head
            gradient_as_bucket_view=True,
        )

    def _zero_loss(self) -> Tensor:
        return self.guide.score([([0], [0])]).log_probs.sum() * 0
