"""A model of any shape that mempi loads by name, with no weights on disk."""

from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM

from mempi.models.tiny import tiny_tokenizer
from mempi.sizing.shapes import Shape

END_TOKEN = 0


@contextmanager
def shaped_model(shape: Shape, device: str, card_bytes: int) -> Iterator[str]:
    """Yields the name of a model that is made on `device` as it loads. Batches are sized for a card of `card_bytes`."""

    def from_config(name: str, dtype: torch.dtype, **_: Any) -> Any:
        with torch.device(device):
            return AutoModelForCausalLM.from_config(config, dtype=dtype)

    config = shape.config(eos_token_id=END_TOKEN, pad_token_id=END_TOKEN)
    with (
        TemporaryDirectory() as folder,
        patch("transformers.AutoModelForCausalLM.from_pretrained", from_config),
        patch("mempi.guide.guide.gpu_bytes", lambda _: card_bytes),
        patch("mempi.llm.local_model.gpu_bytes", lambda _: card_bytes),
    ):
        config.save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
        yield folder
