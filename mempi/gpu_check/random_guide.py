"""A model of any shape with random weights, a guide on it, and random tokens for it to read."""

import random
import string
from itertools import count, islice, product
from pathlib import Path

import torch
from tokenizers import pre_tokenizers
from transformers import Qwen2ForCausalLM, Qwen2Tokenizer

from mempi.guide.backbone import Lora
from mempi.guide.guide import Guide
from mempi.guide.prompt import PromptFormat
from mempi.models.loading import pick_device, pick_dtype
from mempi.sizing.shapes import Shape

GAIN = 1.2  # of each matrix; it is what the usual spread of 0.02 gives at a 7B model's width
ADAPTER_GAIN = 0.1
POSITIONS = 2**17
END = "<|endoftext|>"
SPACE = "Ġ"  # as a byte-level tokenizer spells it
FIRST_WORD = 257  # after the end token and the bytes


def save_random_model(shape: Shape, folder: Path, device: str, dtype: str) -> None:
    """Writes a random Qwen2 model, with a tokenizer that can spell each of its tokens."""
    torch.manual_seed(0)
    config = shape.config(max_position_embeddings=POSITIONS, initializer_range=GAIN / shape.width**0.5, eos_token_id=0)
    with pick_device(device) as place:
        Qwen2ForCausalLM._from_config(config, dtype=pick_dtype(dtype, place)).save_pretrained(folder)
    _word_tokenizer(shape.vocabulary).save_pretrained(folder)


def _word_tokenizer(size: int) -> Qwen2Tokenizer:
    """Its tokens are the end token, the bytes, and then words with a space before them: a, b, …, aa, ab, …"""
    spellings = (letters for length in count(1) for letters in product(string.ascii_lowercase, repeat=length))
    words = [SPACE + "".join(letters) for letters in islice(spellings, size - FIRST_WORD)]
    tokens = [END, *sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    return Qwen2Tokenizer(vocab=vocabulary, merges=[(word[:-1], word[-1]) for word in words], eos_token=END)


def random_guide(model: Path, prompt: PromptFormat, lora: Lora, device: str, dtype: str) -> Guide:
    """Loads a guide on that model as a run would, and makes its adapters and its head random."""
    torch.manual_seed(0)
    guide = Guide.create(str(model), prompt, lora, device, dtype)
    with torch.no_grad():
        # These start at zero, which would hide them from every check.
        guide.head.weight.normal_(std=len(guide.head.weight) ** -0.5)
        for name, weight in guide.trainable_weights().items():
            if "lora_B" in name:
                weight.normal_(std=ADAPTER_GAIN / lora.rank**0.5)
    return guide


def random_tokens(guide: Guide, length: int, seed: int) -> list[int]:
    """The ids of random words."""
    return random.Random(seed).choices(range(FIRST_WORD, guide.backbone.config.vocab_size), k=length)
