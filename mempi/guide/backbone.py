"""The guide's language model, whole or under LoRA adapters."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model

from mempi.errors import MempiError, first_line, require
from mempi.pretrained import is_seq2seq, load_model


@dataclass(frozen=True)
class Lora:
    rank: int = 16
    alpha: float = 32.0
    modules: tuple[str, ...] = ()  # empty: every linear layer but the output


def check_backbone(name: str) -> None:
    require(not is_seq2seq(name), f"a guide must be a causal language model, and {name} is an encoder-decoder")


def load_backbone(name: str, lora: Lora | None, device: torch.device, precision: torch.dtype) -> Any:
    check_backbone(name)
    if lora is None:
        # Small updates vanish in bfloat16 weights, so trained weights stay float32 and only the arithmetic is cast.
        return load_model(name, device, torch.float32)
    # An adapter names its base model, and must find it again from any working folder.
    name = str(Path(name).resolve()) if Path(name).is_dir() else name
    model = load_model(name, device, precision)
    model.name_or_path = name
    targets = list(lora.modules) or "all-linear"
    config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets, task_type="CAUSAL_LM")
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise MempiError(f"cannot add LoRA adapters to {name}: {first_line(error)}") from error
