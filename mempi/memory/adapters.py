"""Several policies on one base model."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial

import torch

from mempi.guide.backbone import Lora
from mempi.guide.guide import Guide
from mempi.guide.prompt import PromptFormat
from mempi.models.freeing import drop_model

Weights = dict[str, torch.Tensor]


class Adapters:
    """Named LoRA adapters that take turns in one model's LoRA slot, so training one cannot touch another.

    They are kept on the CPU, and outlast the model. `place` is the model's device and dtype.
    """

    def __init__(self, model: str, prompt: PromptFormat, lora: Lora, place: tuple[str, str], seed: int) -> None:
        self._create = partial(Guide.create, model, prompt, lora, *place)
        self._seed = seed
        self.weights: dict[str, Weights] = {}
        self._in_use: str | None = None

    @cached_property
    def guide(self) -> Guide:
        """The model with its LoRA slot, loaded on first use."""
        torch.manual_seed(self._seed)
        guide = self._create()
        self._blank = _copy(guide)
        self._in_use = None
        return guide

    @torch.no_grad()
    def using(self, name: str) -> Guide:
        """The model with that adapter in its slot, until another is asked for. A new name has an untrained one."""
        guide = self.guide
        if name != self._in_use:
            for key, weight in guide.trainable_weights().items():
                weight.copy_(self.weights.get(name, self._blank)[key])
            self._in_use = name
        return guide

    @contextmanager
    def changing(self, name: str) -> Iterator[Guide]:
        """As `using`, and keeps what the block makes of the adapter, unless it raises."""
        guide = self.using(name)
        self._in_use = None  # until it is whole
        yield guide
        self.weights[name] = _copy(guide)
        self._in_use = name

    def replace(self, weights: dict[str, Weights]) -> None:
        """Takes these adapters in place of all that it has."""
        self.weights = weights
        self._in_use = None

    def close(self) -> None:
        """Frees the model, and keeps the adapters."""
        drop_model(self, "guide")


def _copy(guide: Guide) -> Weights:
    return {name: weight.detach().to("cpu", copy=True) for name, weight in guide.trainable_weights().items()}
