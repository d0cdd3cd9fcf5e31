"""How many tokens a model can read at all."""

import sys
from typing import Any


def position_limit(model: Any) -> int:
    """Only a causal model with learned positions, such as GPT-2, has one: past it, it indexes out of a table."""
    learned = any(name.endswith((".wpe", ".embed_positions")) for name, _ in model.named_modules())
    if model.config.is_encoder_decoder or not learned:
        return sys.maxsize
    return getattr(model.config, "max_position_embeddings", None) or sys.maxsize
