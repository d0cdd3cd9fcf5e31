"""Attention under a branch mask, for a CPU, whose kernel would compare each token with every later one too."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "mempi_blocks"
BLOCK_TOKENS = 192
# These ask for more than a masked softmax.
SPECIAL = ("dropout", "position_bias", "softcap", "s_aux", "output_attentions")


def attend_in_blocks(model: Any) -> None:
    """Has the model attend a block of queries at a time, skipping the later keys that the block cannot see.

    It changes only a text model on a CPU that uses SDPA.
    """
    config = model.config
    usual = config._attn_implementation == "sdpa" and not config.sub_configs and model._can_set_attn_implementation()
    if usual and model.device.type == "cpu":
        AttentionInterface.register(NAME, _attend)
        AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation(NAME)


def _attend(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, head width] and returns [batch, queries, heads, head width], as SDPA's does."""
    mask = attention_mask
    special = any(torch.is_tensor(options.get(name)) or options.get(name) for name in SPECIAL)
    if special or mask is None or not mask.is_floating_point() or mask.shape != (1, 1, query.shape[2], key.shape[2]):
        return AttentionInterface()["sdpa"](layer, query, key, value, mask, **options)
    blocks = []
    for queries, rows in zip(query.split(BLOCK_TOKENS, 2), mask.split(BLOCK_TOKENS, 2), strict=True):
        seen = slice(_seen(rows) if query.shape[2] > BLOCK_TOKENS else None)
        attended = nn.functional.scaled_dot_product_attention(
            queries, key[:, :, seen], value[:, :, seen], rows[..., seen], scale=options.get("scaling"), enable_gqa=True
        )
        blocks.append(attended.transpose(1, 2))
    return torch.cat(blocks, 1), None


def _seen(rows: Tensor) -> int:
    """Past how many keys none of these mask rows [1, 1, queries, keys] sees any."""
    return rows.shape[-1] - int((rows[0, 0].amax(0) > torch.finfo(rows.dtype).min).flip(0).byte().argmax())
