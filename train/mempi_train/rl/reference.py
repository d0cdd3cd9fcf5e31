"""The KL reference: the guide's trained weights as they were when Stage 2 began.

Switching adapters off would give the base model, not the Stage 1 guide.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed, nn

from mempi.guide.guide import Guide
from mempi.runtime.distributed.world import World


class Reference:
    """A copy of the trained weights. Under full fine-tuning, each rank keeps only its shard of it."""

    def __init__(self, guide: Guide, world: World) -> None:
        backbone = guide.backbone
        weights = guide.trainable_weights()
        self._backbone = backbone
        self._ranks = 1 if hasattr(backbone, "peft_config") else world.size
        self._shapes = {name: weight.shape for name, weight in weights.items()}
        # Autocast rounds a linear layer's weight anyway, so the copy loses nothing by being rounded now.
        linear = {f"{name}.weight" for name, layer in backbone.named_modules() if isinstance(layer, nn.Linear)}
        self.shards: dict[str, Tensor] = {}
        for name, weight in weights.items():
            padded = nn.functional.pad(weight.detach().flatten(), (0, -weight.numel() % self._ranks))
            shard = padded.view(self._ranks, -1)[world.rank % self._ranks]
            self.shards[name] = shard.to(guide.precision if name in linear else weight.dtype, copy=True)

    @contextmanager
    def gathered(self) -> Iterator[Callable[..., Any]]:
        """Yields a stand-in for the backbone that runs the reference. All ranks enter together."""
        weights = {name: self._whole(name) for name in self.shards}
        try:
            yield lambda **inputs: torch.func.functional_call(self._backbone, weights, kwargs=inputs)
        finally:
            weights.clear()

    def _whole(self, name: str) -> Tensor:
        flat = shard = self.shards[name]
        if self._ranks > 1:
            flat = shard.new_empty(self._ranks * len(shard))
            distributed.all_gather(list(flat.chunk(self._ranks)), shard)
        return flat[: self._shapes[name].numel()].view(self._shapes[name])
