"""Two ways to lay out a model's cache while hints grow. Both give the same numbers.

Each takes, for every hint that goes on, the row that it comes from and its new token.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mempi.tokens import additive, positions


class RowEach:
    """Every hint has a copy of its prompt. Any model can do this."""

    def __init__(self, forward: Callable[..., Any], cache: Any, mask: Tensor) -> None:
        self._forward, self._cache, self._mask = forward, cache, mask
        self._attends = not all(getattr(cache, "is_linear", [False]))  # a recurrent model masks its new tokens alone

    def advance(self, rows: Sequence[int], tokens: Sequence[int]) -> tuple[Tensor, Tensor]:
        device = self._mask.device
        if list(rows) != list(range(len(self._mask))):
            self._cache.reorder_cache(torch.tensor(rows, device=device))
        self._mask = torch.nn.functional.pad(self._mask[list(rows)], (0, 1), value=1)
        output = self._forward(
            input_ids=torch.tensor(tokens, device=device)[:, None],
            attention_mask=self._mask if self._attends else None,
            position_ids=positions(self._mask)[:, -1:],
            cache=self._cache,
            use_cache=True,
            output_hidden_states=True,
        )
        return output.logits[:, -1], output.hidden_states[-1][:, -1].float()


class OneSequence:
    """The prompts and all their hints lie in one sequence, where a token sees its ancestors. Nothing is copied."""

    def __init__(self, forward: Callable[..., Any], cache: Any, mask: Tensor, precision: torch.dtype) -> None:
        self._forward, self._cache, self._precision = forward, cache, precision
        real = mask.bool()
        for layer in cache.layers:
            layer.keys, layer.values = (
                each.transpose(1, 2)[real].transpose(0, 1)[None] for each in (layer.keys, layer.values)
            )
        self._visible = torch.arange(len(mask), device=mask.device)[:, None] == real.nonzero()[:, 0]

    def advance(self, rows: Sequence[int], tokens: Sequence[int]) -> tuple[Tensor, Tensor]:
        device = self._visible.device
        self._visible = torch.cat([self._visible[list(rows)], torch.eye(len(rows), dtype=torch.bool, device=device)], 1)
        output = self._forward(
            input_ids=torch.tensor([tokens], device=device),
            attention_mask=additive(self._visible, self._precision),
            position_ids=self._visible.sum(-1)[None] - 1,
            cache=self._cache,
            use_cache=True,
            output_hidden_states=True,
        )
        return output.logits[0], output.hidden_states[-1][0].float()
