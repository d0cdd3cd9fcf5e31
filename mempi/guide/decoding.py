"""Two ways to lay out a model's cache while hints grow. Both give the same numbers.

`advance(rows, tokens)` continues row `rows[i]` with `tokens[i]`, and returns logits [rows, vocabulary] and states
[rows, width]. With `rows=None` every row goes on, and nothing passes between the host and the device.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicLayer

from mempi.guide.scoring import LAST_STATES
from mempi.models.tokens import additive, positions


class RowEach:
    """Decoding in a batch, where every hint has a copy of its prompt's cache. Any model can do this."""

    def __init__(self, forward: Callable[..., Any], cache: Any, mask: Tensor, precision: torch.dtype | None) -> None:
        """`cache` and `mask` [prompts, tokens] come from the forward pass over the left-padded prompts.

        With a `precision`, the model is given its attention mask ready-made.
        """
        self._precision = precision
        self._forward = forward
        self._cache = cache
        self._mask = mask
        self._attends = not all(getattr(cache, "is_linear", [False]))  # a recurrent model masks its new tokens alone

    def advance(self, rows: list[int] | None, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """One token more for each row."""
        if rows is not None and rows != list(range(len(self._mask))):
            self._cache.reorder_cache(torch.tensor(rows, device=self._mask.device))
            self._mask = self._mask[rows]
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        mask = additive(self._mask.bool(), self._precision).transpose(0, 2) if self._precision else self._mask
        output = self._forward(
            input_ids=tokens[:, None],
            attention_mask=mask if self._attends else None,
            position_ids=positions(self._mask)[:, -1:],
            cache=self._cache,
            use_cache=True,
            output_hidden_states=LAST_STATES,
        )
        return output.logits[:, -1], output.hidden_states[-1][:, -1].float()


class OneSequence:
    """The prompts and all their hints lie in one sequence, where a token sees its ancestors. Nothing is copied."""

    def __init__(
        self, forward: Callable[..., Any], cache: Any, mask: Tensor, precision: torch.dtype, room: int
    ) -> None:
        """`mask` is the prompts' padding mask, [prompts, tokens]. `room` is the most tokens that the hints can add."""
        self._forward = forward
        self._cache = cache
        self._precision = precision
        real = mask.bool()
        for index, layer in enumerate(cache.layers):
            keys, values = (each.transpose(1, 2)[real].transpose(0, 1)[None] for each in (layer.keys, layer.values))
            cache.layers[index] = _RoomyLayer(keys, values, room)
        self._visible = torch.arange(len(mask), device=mask.device)[:, None] == real.nonzero()[:, 0]  # [rows, keys]

    def advance(self, rows: list[int] | None, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """One token more for each row."""
        ancestors = self._visible if rows is None else self._visible[rows]
        self._visible = torch.cat([ancestors, torch.eye(len(tokens), dtype=torch.bool, device=tokens.device)], 1)
        output = self._forward(
            input_ids=tokens[None],
            attention_mask=additive(self._visible, self._precision),
            position_ids=self._visible.sum(-1)[None] - 1,
            cache=self._cache,
            use_cache=True,
            output_hidden_states=LAST_STATES,
        )
        return output.logits[0], output.hidden_states[-1][0].float()


class _RoomyLayer(DynamicLayer):
    """A cache layer with preallocated room; the usual one copies all the earlier tokens at every step.

    Keys and values are [1, heads, tokens, head width].
    """

    def __init__(self, keys: Tensor, values: Tensor, room: int) -> None:
        super().__init__()
        self.lazy_initialization(keys, values)
        self._stores = [torch.nn.functional.pad(each, (0, 0, 0, room)) for each in (keys, values)]
        self.keys, self.values = (store[:, :, : keys.shape[2]] for store in self._stores)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        self._stores[0][:, :, start:end] = key_states
        self._stores[1][:, :, start:end] = value_states
        self.keys, self.values = (store[:, :, :end] for store in self._stores)
        return self.keys, self.values
