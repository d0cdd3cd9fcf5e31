"""A guide that is trained as prefix vectors on a frozen model: PEFT's prefix tuning."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PrefixTuningConfig, get_peft_model
from safetensors.torch import load_file

from mempi.guide.guide import Guide
from mempi.guide.prompt import PromptFormat
from mempi.guide.storage import ADAPTER, read_settings
from mempi.models.loading import load_model, loading, pick_device, pick_dtype, stable_name

PROJECTION_WIDTH = 256


class PrefixGuide(Guide):
    """A guide whose only trained weights are a prefix of virtual tokens.

    PEFT's own forward would add the prefix again at every token, and takes no tree mask, so it is added here.
    """

    @classmethod
    def start(cls, model: str, prompt: PromptFormat, length: int, projected: bool, device: str, dtype: str) -> Guide:
        """An untrained guide with `length` virtual tokens. With `projected`, they are trained through an MLP."""
        place = pick_device(device)
        precision = pick_dtype(dtype, place)
        config = PrefixTuningConfig(
            task_type="CAUSAL_LM",
            num_virtual_tokens=length,
            prefix_projection=projected,
            encoder_hidden_size=PROJECTION_WIDTH,
            init_weights="zero",
        )
        base = load_model(model, place, precision)
        base.name_or_path = stable_name(model)
        return cls(get_peft_model(base, config), model, prompt, precision)

    @classmethod
    def from_pretrained(cls, path: str | Path, device: str = "auto", dtype: str = "auto") -> Guide:
        """PEFT stores the prefix as the projection left it, so further training changes the vectors directly."""
        settings = read_settings(Path(path))
        with loading(str(path)):
            vectors = load_file(Path(path, ADAPTER))["prompt_embeddings"]
            guide = cls.start(settings.base_model or "", settings.prompt, len(vectors), False, device, dtype)
            guide.backbone.prompt_encoder["default"].load_prompt_embeddings(vectors)
        return guide

    def _run(self, model: Callable[..., Any] | None = None, **inputs: Any) -> Any:
        ids = inputs["input_ids"]  # [rows, tokens]
        length = self.backbone.active_peft_config.num_virtual_tokens
        mask = inputs.get("attention_mask")
        positions = inputs.get("position_ids")
        if mask is not None:
            inputs["attention_mask"] = torch.nn.functional.pad(mask, (length, 0), value=int(mask.dim() == 2))
        if positions is not None:
            inputs["position_ids"] = positions + length
        if inputs.get("cache") is None:
            cache = inputs["cache"] = self.backbone.get_prompt(len(ids))
            if not inputs.get("use_cache", True):
                # A checkpointed layer runs twice, and must find the prefix alone in the cache both times.
                cache.update = partial(_after_prefix, cache.layers)
        return super()._run(self.backbone.get_base_model(), **inputs)


def _after_prefix(
    layers: Sequence[Any], keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *_: Any, **__: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """A cache's `update` that stores nothing. All tensors are [rows, heads, tokens, head width]."""
    prefix = layers[layer_idx]
    if not prefix.is_initialized:  # PEFT skips a layer of another shape
        return keys, values
    return torch.cat([prefix.keys, keys], -2), torch.cat([prefix.values, values], -2)
