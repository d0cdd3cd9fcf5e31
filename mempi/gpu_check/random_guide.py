"""A guide of any shape with random weights, and random tokens for it to read."""

import random
from pathlib import Path

import torch
from transformers import Qwen2ForCausalLM

from mempi.guide.backbone import Lora
from mempi.guide.guide import Guide
from mempi.guide.prompt import PromptFormat
from mempi.models.loading import pick_device, pick_dtype
from mempi.models.tiny import tiny_tokenizer
from mempi.sizing.shapes import Shape

GAIN = 1.2  # of each matrix; it is what the usual spread of 0.02 gives at a 7B model's width
ADAPTER_GAIN = 0.1
POSITIONS = 2**17


def random_guide(shape: Shape, folder: Path, prompt: PromptFormat, lora: Lora, device: str, dtype: str) -> Guide:
    """Writes a random model into `folder`, and loads a guide from there as a run would."""
    torch.manual_seed(0)
    config = shape.config(max_position_embeddings=POSITIONS, initializer_range=GAIN / shape.width**0.5, eos_token_id=0)
    with pick_device(device) as place:
        model = Qwen2ForCausalLM._from_config(config, dtype=pick_dtype(dtype, place))
    model.save_pretrained(folder)
    del model
    tiny_tokenizer().save_pretrained(folder)
    guide = Guide.create(str(folder), prompt, lora, device, dtype)
    with torch.no_grad():
        # These start at zero, which would hide the adapters and the head from every check.
        guide.head.weight.normal_(std=shape.width**-0.5)
        for name, weight in guide.trainable_weights().items():
            if "lora_B" in name:
                weight.normal_(std=ADAPTER_GAIN / lora.rank**0.5)
    return guide


def random_tokens(guide: Guide, count: int, seed: int) -> list[int]:
    """Token ids, none of which ends a text."""
    return random.Random(seed).choices(range(1, guide.backbone.config.vocab_size), k=count)
