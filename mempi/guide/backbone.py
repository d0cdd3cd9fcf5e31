"""The guide's language model, whole or under LoRA adapters."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig, get_peft_model

from mempi.errors import MempiError, first_line, require
from mempi.models.loading import is_seq2seq, load_model, stable_name


@dataclass(frozen=True)
class Lora:
    """The size of the LoRA adapters, and the layers that get them."""

    rank: int = 16
    alpha: float = 32.0
    modules: tuple[str, ...] = ()  # empty: every linear layer but the output


def check_backbone(name: str) -> None:
    """Refuses an encoder-decoder model, without loading its weights."""
    require(not is_seq2seq(name), f"a guide must be a causal language model, and {name} is an encoder-decoder")


def load_whole(name: str, device: torch.device, vision: bool) -> Any:
    """The model for full fine-tuning, in float32. With `vision`, all but its language model is frozen."""
    # Small updates vanish in bfloat16 weights, so trained weights stay float32 and only the arithmetic is cast.
    model = load_model(name, device, torch.float32, vision)
    if vision:
        model.requires_grad_(False)
        for part in (model.get_decoder(), model.get_output_embeddings()):
            part.requires_grad_(True)
    return model


def load_backbone(name: str, lora: Lora | None, device: torch.device, precision: torch.dtype, vision: bool) -> Any:
    """A trainable model: frozen in `precision` under new LoRA adapters, or whole if `lora` is None.

    Of a vision-language model, only the language model is trained.
    """
    check_backbone(name)
    if lora is None:
        return load_whole(name, device, vision)
    name = stable_name(name)
    model = load_model(name, device, precision, vision)
    model.name_or_path = name
    targets = _language_layers(model, lora.modules) if vision else list(lora.modules) or "all-linear"
    config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets, task_type="CAUSAL_LM")
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise MempiError(f"cannot add LoRA adapters to {name}: {first_line(error)}") from error


def _language_layers(model: Any, names: tuple[str, ...]) -> str:
    """A pattern, since the vision tower's layers have the same last names."""
    decoder = model.get_decoder()
    prefix = next(name for name, module in model.named_modules() if module is decoder)
    linear = {name.split(".")[-1] for name, module in decoder.named_modules() if isinstance(module, torch.nn.Linear)}
    return rf"{re.escape(prefix)}\..*\.({'|'.join(map(re.escape, names or sorted(linear)))})"
