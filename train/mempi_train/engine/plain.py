"""Data parallelism: every rank holds the whole guide, and the gradients are summed once for each step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from mempi.errors import require
from mempi.guide.guide import Guide
from mempi.guide.scoring import TREE_TOKENS, Branches
from mempi.models.gradient_checkpointing import enable_gradient_checkpointing
from mempi.models.tokens import fill_batches
from mempi_configs.schema import DistributedConfig
from mempi_eval.ranks.team import Team

Part = Callable[[], Tensor]  # a share of the loss that takes one forward pass
MOMENTS = ("step", "exp_avg", "exp_avg_sq")
BUCKET_NUMBERS = 2**26


class Engine:
    """Every rank is given the same list of parts, and runs its share of them."""

    def __init__(self, guide: Guide, team: Team, options: DistributedConfig, max_grad_norm: float, tokens: int) -> None:
        """`tokens` is the size of a pass."""
        self.guide = guide
        self.team = team
        self.options = options
        self.max_grad_norm = max_grad_norm
        self.weights = guide.trainable_weights()
        guide.passes([], 1)  # its first call runs the model, which later only all ranks together may
        # On a CPU, attention soon costs more than a longer sequence saves.
        self._tokens = min(tokens, TREE_TOKENS) if guide.backbone.device.type == "cpu" else tokens
        if options.gradient_checkpointing:
            found = enable_gradient_checkpointing(guide.backbone, 0)
            require(found, "this model has no layers that distributed.gradient_checkpointing could recompute")
        elif options.recomputes_long_passes:
            enable_gradient_checkpointing(guide.backbone, self._tokens)
        self.accelerator, stepped = self._prepare()
        self.optimizer = torch.optim.Adam([{"params": stepped}, {"params": list(guide.head.parameters())}])

    def passes(self, branches: Branches) -> list[slice]:
        return self.guide.passes(branches, self._tokens)

    def mine(self, parts: Sequence[Any]) -> Sequence[Any]:
        return parts[self.team.rank :: self.team.size]

    def backward(self, parts: Sequence[Part]) -> None:
        for part in self.mine(parts):
            part().backward()
        self._sum_gradients()

    def step(self, rate: float, head_rate: float = 0.0) -> float:
        """Returns the norm of the backbone's gradient."""
        norms = []
        for group, its_rate in zip(self.optimizer.param_groups, (rate, head_rate), strict=True):
            group["lr"] = its_rate
            norms.append(nn.utils.clip_grad_norm_(group["params"], self.max_grad_norm).item())
        require_finite(sum(norms))
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norms[0]

    def total(self, sums: Mapping[str, float]) -> dict[str, float]:
        gathered = self.team.gather(dict(sums))
        return {name: sum(each.get(name, 0.0) for each in gathered) for name in sorted(set().union(*gathered))}

    @contextmanager
    def whole(self) -> Iterator[None]:
        """All ranks enter together. Inside, each may run the guide as it likes, without gradients."""
        yield

    def state(self) -> dict[str, Tensor]:
        """Whole tensors, whatever the strategy and the number of ranks. All ranks call it together."""
        tensors = {f"backbone/{name}": self._weight(weight) for name, weight in self.weights.items()}
        tensors |= self.guide.head.state_dict(prefix="head/")
        for index, weight in enumerate([*self.weights.values(), *self.guide.head.parameters()]):
            tensors |= {f"optimizer/{index}/{name}": each for name, each in self._moments(weight).items()}
        return {name: tensor.detach().contiguous() for name, tensor in tensors.items()}

    @torch.no_grad()
    def load(self, tensors: Mapping[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            self._set_weight(weight, tensors[f"backbone/{name}"])
        for name, tensor in self.guide.head.state_dict(prefix="head/").items():
            tensor.copy_(tensors[name])
        for index, weight in enumerate([*self.weights.values(), *self.guide.head.parameters()]):
            if f"optimizer/{index}/step" in tensors:
                self._set_moments(weight, {name: tensors[f"optimizer/{index}/{name}"] for name in MOMENTS})

    def close(self) -> None:
        """Lets go of whatever would keep the guide in memory."""

    def _prepare(self) -> tuple[Any, list[nn.Parameter]]:
        """The accelerator, and the backbone's weights that `optimizer` steps."""
        cpu_ranks = self.team.size > 1 and self.guide.backbone.device.type == "cpu"
        return Accelerator(device_placement=False, cpu=cpu_ranks), list(self.weights.values())

    def _sum_gradients(self) -> None:
        weights = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        for bucket in fill_batches(weights, Tensor.numel, BUCKET_NUMBERS) if self.team.size > 1 else ():
            flat = torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in bucket])
            summed = self.accelerator.reduce(flat, "sum").split([weight.numel() for weight in bucket])
            for weight, gradient in zip(bucket, summed, strict=True):
                weight.grad = gradient.view_as(weight)

    def _weight(self, weight: nn.Parameter) -> Tensor:
        return weight

    def _set_weight(self, weight: nn.Parameter, value: Tensor) -> None:
        weight.copy_(value)

    def _moments(self, weight: nn.Parameter) -> dict[str, Tensor]:
        return dict(self.optimizer.state.get(weight, {}))

    def _set_moments(self, weight: nn.Parameter, moments: Mapping[str, Tensor]) -> None:
        placed = {
            name: each.to(weight.device if name != "step" else "cpu", copy=True) for name, each in moments.items()
        }
        self.optimizer.state[weight] = placed


def require_finite(norm: float) -> None:
    require(norm < float("inf"), "the gradient is not finite; lower the learning rate")
