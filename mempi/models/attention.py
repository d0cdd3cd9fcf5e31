"""Attention whose memory is linear in the prompt: a prompt is plain causal attention, and only hints need a mask.

A forward pass is given a `layout` in place of a mask over all its tokens. Without a mask, PyTorch can take its flash
kernel.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from mempi.models.tokens import additive

NAME = "mempi_layout"
# These ask for more than a masked softmax.
SPECIAL = ("dropout", "position_bias", "softcap", "s_aux", "output_attentions")

# Each takes queries, keys and values [rows, heads, tokens, head width], and gives [rows, queries, heads, head width].
Attend = Callable[..., Tensor]


@dataclass(frozen=True)
class Tree:
    """Tokens that see only one another. The first `trunk` are a plain sequence, and the others branch off it."""

    trunk: int
    mask: Tensor  # [1, 1, branching tokens, all the tree's tokens], additive

    @property
    def size(self) -> int:
        """Its number of tokens."""
        return self.mask.shape[-1]


@dataclass(frozen=True)
class Forest:
    """The layout of one row that holds trees, one after another."""

    trees: Sequence[Tree]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, causal: Attend, masked: Attend) -> Tensor:
        """Keys that come before the first query, as in prefix tuning, are seen by every tree."""
        shared = key.shape[2] - query.shape[2]
        sizes = [tree.size for tree in self.trees]
        keys, values = (_after_shared(each, shared, sizes) for each in (key, value))
        parts = []
        for tree, queries, its_keys, its_values in zip(self.trees, query.split(sizes, 2), keys, values, strict=True):
            trunk, branches = queries.split([tree.trunk, tree.size - tree.trunk], 2)
            end = shared + tree.trunk
            parts.append(causal(trunk, its_keys[:, :, :end], its_values[:, :, :end]))
            if tree.size > tree.trunk:
                mask = nn.functional.pad(tree.mask, (shared, 0)) if shared else tree.mask
                parts.append(masked(branches, its_keys, its_values, mask))
        return torch.cat(parts, 1)

    def dense_mask(self) -> Tensor:
        """[1, 1, tokens, tokens], for a model that takes no layout."""
        blocks = []
        for tree in self.trees:
            trunk = torch.ones(tree.trunk, tree.size, dtype=torch.bool, device=tree.mask.device).tril()
            blocks.append(torch.cat([trunk, tree.mask[0, 0] == 0]))
        return additive(torch.block_diag(*blocks), self.trees[0].mask.dtype)


@dataclass(frozen=True)
class LeftPadded:
    """The layout of a batch of plain sequences of these lengths, each at the end of its row."""

    lengths: Sequence[int]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, causal: Attend, masked: Attend) -> Tensor:
        """Each row attends on its own, and the padding gets zeros."""
        width = query.shape[2]
        shared = key.shape[2] - width
        rows = []
        for length, queries, *context in zip(self.lengths, query.split(1), key.split(1), value.split(1), strict=True):
            keys, values = (_after_shared(each, shared, [width - length, length])[1] for each in context)
            attended = causal(queries[:, :, -length:], keys, values)
            rows.append(nn.functional.pad(attended, (0, 0, 0, 0, width - length, 0)))
        return torch.cat(rows)


@dataclass(frozen=True)
class Lanes:
    """The layout of one decoding step. The keys lie in lanes of one length, and each new token reads a single lane.

    A lane's tokens sit side by side in its seats, and attend together, so that its keys are read once.
    """

    seat_of_token: Tensor  # [tokens]: an index into all the lanes' seats, laid end to end
    token_in_seat: Tensor  # [lanes, seats]; an empty seat repeats the first token, and its result is dropped
    mask: Tensor  # [lanes, 1, seats, columns read], additive
    _folded_masks: dict[int, Tensor] = field(default_factory=dict)  # by the heads that share a key head

    @classmethod
    def of(cls, visible: Tensor, lanes: Tensor, seats: Tensor, shape: tuple[int, int], like: Tensor) -> "Lanes":
        """`visible` [tokens, columns] is what each token sees of its lane. `shape` counts the lanes and their seats."""
        seat_of_token = lanes * shape[1] + seats
        tokens = torch.arange(len(lanes), device=like.device)
        token_in_seat = tokens.new_zeros(shape[0] * shape[1]).index_copy_(0, seat_of_token, tokens)
        mask = additive(visible.index_select(0, token_in_seat), like.dtype)
        return cls(seat_of_token, token_in_seat.view(shape), mask.view(shape[0], 1, shape[1], -1))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, causal: Attend, masked: Attend) -> Tensor:
        """The queries are one row of new tokens, and the keys one row of lanes."""
        lanes, _, _, columns = self.mask.shape
        sharing = query.shape[1] // key.shape[1]
        if sharing not in self._folded_masks:  # once a step, and not in every layer
            self._folded_masks[sharing] = self.mask.repeat(1, 1, sharing, 1)
        seated = query[0].index_select(1, self.token_in_seat.flatten()).unflatten(1, (lanes, -1)).transpose(0, 1)
        keys, values = (states[0].unflatten(1, (lanes, -1)).transpose(0, 1)[:, :, :columns] for states in (key, value))
        attended = masked(seated, keys, values, self._folded_masks[sharing])
        return attended.flatten(0, 1).index_select(0, self.seat_of_token)[None]


Layout = Forest | LeftPadded | Lanes


def layout_inputs(layout: Layout, like: Tensor) -> dict[str, Any]:
    """What a forward pass is given for a layout. The empty mask keeps the model from building its own."""
    return {"layout": layout, "attention_mask": like.new_empty(1, 1, 0, 0)}


def use_layouts(model: Any) -> bool:
    """Switches the model, or the language part of a vision model, from SDPA to this attention. False if it cannot."""
    text = model.config.get_text_config()
    if text._attn_implementation == "sdpa" and model.get_decoder()._can_set_attn_implementation():
        AttentionInterface.register(NAME, _attend)
        AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation({"" if text is model.config else "text_config": NAME})
    return bool(text._attn_implementation == NAME)


def avoid_cudnn_attention() -> None:
    """Keeps PyTorch from giving attention to cuDNN, for the whole process.

    On H100 and later it would take the masked calls. It has given NaN gradients at some lengths (pytorch 196678), and
    plans anew for each shape, and batches seldom have the same. A context would not reach a recomputed layer.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def _attend(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    layout: Layout | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    is_special = any(torch.is_tensor(options.get(name)) or options.get(name) for name in SPECIAL)
    if layout and not is_special:
        scale = options.get("scaling")
        return layout.attend(query, key, value, partial(_causal, scale=scale), partial(_masked, scale=scale)), None
    return AttentionInterface()["sdpa"](layer, query, key, value, attention_mask, **options)


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    earlier = key.shape[2] - query.shape[2]
    if earlier:  # the kernel lines the first query up with the first key
        query = nn.functional.pad(query, (0, 0, earlier, 0))
    # On CUDA only the flash kernel, which needs 16 bits, shares key heads; the fallback would be quadratic.
    if query.is_cuda and not _flash_can_run(query):
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    attended = nn.functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=scale, enable_gqa=key.shape[1] != query.shape[1]
    )
    return attended[:, :, earlier:].transpose(1, 2)


def _flash_can_run(query: Tensor) -> bool:
    is_half = query.dtype != torch.float32 or torch.is_autocast_enabled("cuda")
    is_ampere = torch.cuda.get_device_capability(query.device) >= (8, 0)
    return is_half and is_ampere and query.shape[-1] <= 128 and torch.backends.cuda.is_flash_attention_available()


def _masked(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """The heads that share a key head become more queries of it, since no masked CUDA kernel shares key heads."""
    rows, heads, queries, width = query.shape
    sharing = heads // key.shape[1]
    folded = query.reshape(rows, -1, sharing * queries, width)
    if mask.shape[2] < sharing * queries:
        mask = mask.repeat(1, 1, sharing, 1)
    attended = nn.functional.scaled_dot_product_attention(folded, key, value, mask, scale=scale)
    return attended.reshape(rows, heads, queries, -1).transpose(1, 2)


def _after_shared(states: Tensor, shared: int, sizes: Sequence[int]) -> Sequence[Tensor]:
    """Cuts keys or values into pieces of these sizes, each behind the `shared` tokens that they all begin with."""
    start, *pieces = states.split([shared, *sizes], 2)
    return [torch.cat([start, piece], 2) for piece in pieces] if shared else pieces
