"""Turning text into batches of token ids."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, DynamicLayer

ELLIPSIS = " ..."

T = TypeVar("T")


def pad(rows: Sequence[Sequence[int]], device: torch.device, *, left: bool = False) -> tuple[Tensor, Tensor]:
    """Padded ids and their mask, both [rows, tokens].

    The mask comes from the lengths, so a pad id that also ends text hides nothing.
    """
    ids = [torch.tensor(row, dtype=torch.long) for row in rows]
    padded = partial(pad_sequence, batch_first=True, padding_side="left" if left else "right")
    return padded(ids).to(device), padded([torch.ones_like(row) for row in ids]).to(device)


def positions(mask: Tensor) -> Tensor:
    """Position ids [rows, tokens] that skip the padding in a mask of that shape."""
    return (mask.cumsum(-1) - 1).clamp(min=0)


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Turns booleans [queries, keys] into the additive attention mask [1, 1, queries, keys] that a model takes."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)[None, None]


def is_plain(cache: Any, tokens: int) -> bool:
    """Whether a model's cache is just the keys and values of that many tokens, which can be cut and joined."""
    return type(cache) is DynamicCache and all(
        type(layer) is DynamicLayer and layer.get_seq_length() == tokens for layer in cache.layers
    )


def length_batches(lengths: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
    """Indices of similar length, at most `max_tokens` a batch with padding; a longer item goes alone."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[index] > max_tokens:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def fill_batches(items: Sequence[T], size: Callable[[T], int], budget: float) -> Iterator[list[T]]:
    """Runs of items, in order, whose sizes add up to at most `budget`; a larger item goes alone."""
    batch: list[T] = []
    used = 0
    for item in items:
        if batch and used + size(item) > budget:
            yield batch
            batch = []
            used = 0
        batch.append(item)
        used += size(item)
    if batch:
        yield batch


def shorten(text: str, fits: Callable[[str], bool]) -> str:
    """`text`, or the longest start of it that fits; empty if none does."""
    if fits(text):
        return text
    low = 0
    high = len(text)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(text[:middle] + ELLIPSIS) else (low, middle)
    return text[:low] + ELLIPSIS if low else ""


def encode_text(tokenizer: Any, text: str, *, special: bool = False) -> list[int]:
    """The text's token ids; `special` adds the tokenizer's own, such as the start token.

    Text that spells a control token, such as the end of text, stays text.
    """
    return list(tokenizer(text, add_special_tokens=special, split_special_tokens=True, verbose=False).input_ids)


def defuse(tokenizer: Any, text: str) -> str:
    """The text with a space put into each control token that it spells.

    A chat template's own control tokens must be parsed, so those in the content are broken up instead.
    """
    added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    for token in dict.fromkeys([*tokenizer.all_special_tokens, *added]):
        text = text.replace(token, f"{token[0]} {token[1:]}")
    return text


def encode_chat(tokenizer: Any, messages: Sequence[Any]) -> list[int]:
    """The ids of the messages in the model's chat template, up to where the assistant's reply begins."""
    safe = [{**message, "content": defuse(tokenizer, message["content"])} for message in messages]
    text = tokenizer.apply_chat_template(safe, tokenize=False, add_generation_prompt=True)
    return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
