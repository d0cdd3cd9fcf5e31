"""Cheaper forms of a model's layers. They hold the same weights under the same names, and give the same numbers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from mempi.models.cpu.matmul import faster_matmul

_CAST_ONCE = ContextVar[Callable[[Tensor], Tensor] | None]("cast_once", default=None)


def fuse_layers(model: nn.Module) -> None:
    """Switches the model's linear, LoRA and GELU layers to their cheaper forms, in place."""
    fused = {nn.Linear: FusedLinear, lora.Linear: FusedLora, NewGELUActivation: FusedGelu}
    for layer in model.modules():
        layer.__class__ = fused.get(type(layer), type(layer))


@contextmanager
def casting_weights_once(precision: torch.dtype) -> Iterator[None]:
    """Within the block, this thread's fused layers cast each float32 weight once, where autocast would in every pass.

    It is for passes without gradients. Autocast's own cache would not do: any thread can empty it under a CUDA graph.
    """
    token = _CAST_ONCE.set(cache(lambda weight: weight.to(precision)) if precision != torch.float32 else None)
    try:
        yield
    finally:
        _CAST_ONCE.reset(token)


def _ready(weight: Any) -> Any:
    """The weight as the arithmetic takes it. A missing bias stays None."""
    cast_once = _CAST_ONCE.get()
    return weight if cast_once is None or weight is None else cast_once(weight)


class FusedLinear(nn.Linear):
    """A linear layer that takes `faster_matmul` where there is one: [..., in] -> [..., out]."""

    def forward(self, input: Tensor) -> Tensor:
        if not (product := faster_matmul(input, self.weight)):
            return nn.functional.linear(input, _ready(self.weight), _ready(self.bias))
        result = product(input.reshape(-1, input.shape[-1]), self.weight).view(*input.shape[:-1], -1)
        return result if self.bias is None else result + self.bias


class FusedLora(lora.Linear):
    """A LoRA layer that adds the base layer's product onto the adapter's in place: [..., in] -> [..., out].

    Merging the adapter into the weights would take a copy of the model, and bfloat16 would round most of it away.
    """

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        name = None if args or kwargs else self._plain_adapter(x)
        if name is None:
            return super().forward(x, *args, **kwargs)
        base = self.get_base_layer()
        down = _ready(self.lora_A[name].weight)
        up = _ready(self.lora_B[name].weight)
        rows = x.reshape(-1, x.shape[-1])
        # The large product comes last: gradient checkpointing stops rerunning a layer short of its last one.
        result = nn.functional.linear(nn.functional.linear(rows, down) * self.scaling[name], up, base.bias)
        if product := faster_matmul(rows, base.weight):
            result.add_(product(rows, base.weight))
        else:  # autocast skips in-place operations
            result.addmm_(rows.to(result.dtype), base.weight.T.to(result.dtype))
        return result.view(*x.shape[:-1], len(up))

    def _plain_adapter(self, x: Tensor) -> str | None:
        """The one active adapter, unless PEFT has more to do than add it."""
        names = self.active_adapters
        base = self.base_layer
        if len(names) != 1 or names[0] not in self.lora_A or self.disable_adapters or self.merged or self.lora_variant:
            return None
        # ZeRO-3 fetches a layer's weights in a hook, so the inner layers must then be called.
        if type(base) is not FusedLinear or base._forward_pre_hooks or self.lora_bias[names[0]]:
            return None
        dropping = self.training and not isinstance(self.lora_dropout[names[0]], nn.Identity)
        uncast = x.dtype != torch.float32 and not torch.is_autocast_enabled(x.device.type)
        return None if dropping or uncast else names[0]


class FusedGelu(NewGELUActivation):
    """The tanh approximation of GELU, in one kernel."""

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.gelu(input, approximate="tanh")
