"""The memory that one token takes in a language model, worked out from the model's config."""

from typing import Any


def cache_bytes_per_token(config: Any, number_bytes: int) -> int:
    """The bytes of one token's keys and values in all the layers, where a cached number takes `number_bytes`."""
    text = config.get_text_config()
    heads = getattr(text, "num_attention_heads", 1)
    head_width = getattr(text, "head_dim", None) or text.hidden_size // heads
    kv_heads = getattr(text, "num_key_value_heads", None) or heads
    return int(2 * text.num_hidden_layers * kv_heads * head_width * number_bytes)


def activation_bytes_per_token(config: Any, number_bytes: int, state_bytes: int | None = None) -> int:
    """The bytes that one token takes in a pass without gradients: four hidden states, and an MLP's three wide tensors.

    `state_bytes` is the size of a number in a hidden state, if it differs from that in the arithmetic.
    """
    text = config.get_text_config()
    mlp_width = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
    return int(4 * text.hidden_size * (state_bytes or number_bytes) + 3 * mlp_width * number_bytes)


def sampling_bytes_per_row(config: Any) -> int:
    """The bytes that drawing one token takes: four float32 tensors as wide as the vocabulary."""
    return int(4 * 4 * config.get_text_config().vocab_size)
