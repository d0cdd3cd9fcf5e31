"""Gradient checkpointing. The model's own switch works only in training mode, which would also turn dropout on."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache
from transformers.modeling_layers import GradientCheckpointingLayer

from mempi.models.cpu.allocator import return_freed_memory


def enable_gradient_checkpointing(backbone: nn.Module, above_tokens: float) -> bool:
    """Checkpoints each layer in micro-batches of over `above_tokens` tokens. False if the model has no such layers.

    A checkpointed layer keeps only its input, and runs again for its gradient.
    """
    layers = [module for module in backbone.modules() if isinstance(module, GradientCheckpointingLayer)]
    for layer in layers:
        plain = layer.forward.plain if isinstance(layer.forward, _CheckpointedForward) else layer.forward
        layer.forward = _CheckpointedForward(plain, above_tokens, outer=layer in (layers[0], layers[-1]))
    return bool(layers)


@dataclass
class _CheckpointedForward:
    plain: Callable[..., Any]
    above_tokens: float
    outer: bool  # the first layer or the last

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        hidden: Tensor = arguments[0] if arguments else options["hidden_states"]
        if not torch.is_grad_enabled() or hidden.shape[:-1].numel() <= self.above_tokens:
            return self.plain(*arguments, **options)
        # ZeRO-3 frees a weight between the forward and the backward pass, so its shape is not checked.
        output = checkpoint(partial(self._run, options), *arguments, use_reentrant=False, determinism_check="none")
        if self.outer and hidden.is_cpu:
            return_freed_memory()  # the graph's small nodes keep the dropped activations' space from being used again
        return output

    def _run(self, options: dict[str, Any], *arguments: Any) -> Any:
        return self.plain(*map(_unchanging, arguments), **{name: _unchanging(each) for name, each in options.items()})


def _unchanging(argument: Any) -> Any:
    """A layer adds to a KV cache, such as prefix tuning's. It gets a copy, or its second run would find the first's."""
    if not isinstance(argument, Cache):
        return argument
    cache = copy(argument)
    cache.layers = list(map(copy, argument.layers))
    return cache
