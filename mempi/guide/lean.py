"""Cheaper linear layers for decoding, where a layer sees a few tokens and its overhead outweighs its arithmetic."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn


@contextmanager
def lean_layers(model: nn.Module) -> Iterator[None]:
    """An adapter is merged into its layer's product. Merging it into the weights would take a copy of the model, and
    bfloat16 would round most of it away."""
    lean = {layer: forward for layer in model.modules() if (forward := _lean(layer))}
    for layer, forward in lean.items():
        layer.forward = forward
    try:
        yield
    finally:
        for layer in lean:
            vars(layer).pop("forward", None)


def _lean(layer: Any) -> Callable[[Tensor], Tensor] | None:
    base = layer.base_layer if type(layer) is lora.Linear else layer
    if type(base) is not nn.Linear or "forward" in vars(layer):
        return None
    if layer is base:
        return partial(_product, base, None)
    special = layer.disable_adapters or layer.merged or layer.lora_variant or any(layer.lora_bias.values())
    if special or len(layer.lora_A) != 1 or layer.active_adapters != list(layer.lora_A):
        return None
    (name,) = layer.active_adapters
    return partial(_product, base, (layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]))


def _product(base: nn.Linear, adapter: tuple[Tensor, Tensor, float] | None, inputs: Tensor) -> Tensor:
    # With the weights on the left, a CPU shares so narrow a product among its threads far better.
    columns = inputs.reshape(-1, inputs.shape[-1]).T
    result = base.weight @ columns
    if adapter:
        down, up, scale = adapter
        result = torch.addmm(result, up, down @ columns, alpha=scale)
    rows = result.T.contiguous().view(*inputs.shape[:-1], -1)
    return rows if base.bias is None else rows + base.bias.to(rows.dtype)
