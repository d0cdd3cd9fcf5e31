"""Two ways to lay out a model's cache while hints grow. Both give the same numbers.

A decoder starts with one row for each of its prompts. `advance(parents, tokens)` makes new rows, of which row `i`
continues the old row `parents[i]` with `tokens[i]`. It returns logits [rows, vocabulary] and states [rows, width].
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from mempi.guide.scoring import LAST_STATES
from mempi.models.attention import Lanes, layout_inputs
from mempi.models.tokens import positions

ALIGNMENT = 16  # of a lane's length; CUDA's masked attention would copy any other mask in every layer


@dataclass(frozen=True)
class PromptCache:
    """What one forward pass over left-padded prompts leaves behind."""

    prompts: list[int]  # each row's number in the whole batch
    cache: Any
    mask: Tensor  # [prompts, tokens]

    @property
    def width(self) -> int:
        """The tokens in a row, with its padding."""
        return self.mask.shape[1]


class RowEach:
    """The plain decoder: every hint has a copy of its prompt's cache. Any model can do this."""

    def __init__(self, forward: Callable[..., Any], read: PromptCache) -> None:
        self.prompts = read.prompts
        self._forward = forward
        self._cache = read.cache
        self._mask = read.mask
        # A recurrent model masks its new tokens alone.
        self._attends = not all(getattr(read.cache, "is_linear", [False]))

    def advance(self, parents: list[int], tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Continues each parent row with a token."""
        if parents != list(range(len(self._mask))):
            self._cache.reorder_cache(torch.tensor(parents, device=self._mask.device))
            self._mask = self._mask[parents]
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        output = self._forward(
            input_ids=tokens[:, None],
            attention_mask=self._mask if self._attends else None,
            position_ids=positions(self._mask)[:, -1:],
            cache=self._cache,
            use_cache=True,
            output_hidden_states=LAST_STATES,
        )
        return output.logits[:, -1], output.hidden_states[-1][:, -1].float()


class SharedPrompts:
    """A static cache with one lane for each prompt, so that a prompt's keys are read once for all its hints.

    A lane holds the prompt's tokens, and after them its hints' tokens in the order in which they were written. A row
    is a set of its lane's columns, so rows branch and end without any key being copied.
    """

    def __init__(
        self,
        forward: Callable[..., Any],
        caches: Sequence[PromptCache],
        prompts: Sequence[int],
        room: int,
        like: Tensor,
    ) -> None:
        """Moves those `prompts` out of the caches, which it empties. `room` is the most tokens that a lane can gain.

        `like` gives the device and the precision.
        """
        self.prompts = list(prompts)
        self._forward = forward
        self._like = like
        width = max(read.width for read in caches)
        self._length = lane_length(width, room)
        moves = [_Move.of(read, self.prompts) for read in caches]

        self._visible = like.new_zeros(len(prompts), self._length, dtype=torch.bool)  # [rows, columns]
        for move in moves:
            self._visible[move.lanes, : move.read.width] = move.read.mask[move.rows].bool()
        self._positions = self._visible.sum(-1)  # [rows]: of each row's next token
        self._lane_of_row = list(range(len(prompts)))
        self._free_column = torch.tensor(width, device=like.device)  # a graph must find it on the device
        self._columns_used = width

        self._target = _WriteTarget(self._positions)
        self._cache = DynamicCache()
        self._cache.layers = [self._moved_layer(moves, index) for index in range(len(caches[0].cache.layers))]

    def advance(self, parents: list[int], tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Continues each parent row with a token, and reads no column beyond those in use."""
        self.branch(parents)
        self._columns_used += self._seats
        return self.step(tokens, self._columns_used)

    def branch(self, parents: list[int]) -> None:
        """Replaces the rows with copies of these, and gives each a seat among the rows of its lane."""
        self._lane_of_row = [self._lane_of_row[parent] for parent in parents]
        taken = Counter[int]()
        seat_of_row = []
        for lane in self._lane_of_row:
            seat_of_row.append(taken[lane])
            taken[lane] += 1
        self._seats = max(taken.values())
        old_rows, self._row_lanes, self._row_seats = torch.tensor(
            [parents, self._lane_of_row, seat_of_row], device=self._like.device
        )
        self._visible = self._visible[old_rows]
        self._positions = self._positions[old_rows]

    def step(self, tokens: Tensor, columns_read: int | None = None) -> tuple[Tensor, Tensor]:
        """Continues every row with its token. Between two `branch` calls, every step runs the same kernels.

        Nothing passes between the host and the device, and all that changes is changed in place.
        """
        columns = self._free_column + self._row_seats
        self._visible.scatter_(1, columns[:, None], True)
        self._target.places = self._row_lanes * self._length + columns
        seating = len(self.prompts), self._seats
        layout = Lanes.of(self._visible[:, :columns_read], self._row_lanes, self._row_seats, seating, self._like)
        output = self._forward(
            input_ids=tokens[None],
            position_ids=self._positions[None],
            cache=self._cache,
            use_cache=True,
            output_hidden_states=LAST_STATES,
            **layout_inputs(layout, self._like),
        )
        self._free_column += self._seats
        self._positions += 1
        return output.logits[0], output.hidden_states[-1][0].float()

    def _moved_layer(self, moves: Sequence["_Move"], index: int) -> "_LaneLayer":
        """One layer of the static cache. Its old form is freed, so that the prompts are never held twice."""
        stores = []
        for name in ("keys", "values"):
            _, heads, _, head_width = getattr(moves[0].read.cache.layers[index], name).shape
            # Zeros, since a masked column is still multiplied by its weight of 0.
            store = self._like.new_zeros(heads, len(self.prompts), self._length, head_width)
            for move in moves:
                states = getattr(move.read.cache.layers[index], name)[move.rows]
                store[:, move.lanes, : move.read.width] = states.transpose(0, 1).to(store.dtype)
            stores.append(store.flatten(1, 2)[None])
        for move in moves:
            move.read.cache.layers[index] = None
        return _LaneLayer(stores[0], stores[1], self._target)


def lane_length(prompt_tokens: int, room: int) -> int:
    """The columns of a lane that holds a prompt and that many tokens of hints."""
    return -(-(prompt_tokens + room) // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class _Move:
    """The rows of a prompt cache that go into the static cache, and the lane of each."""

    read: PromptCache
    rows: Tensor
    lanes: Tensor

    @classmethod
    def of(cls, read: PromptCache, prompts: Sequence[int]) -> "_Move":
        lane_of_prompt = {prompt: lane for lane, prompt in enumerate(prompts)}
        rows = [row for row, prompt in enumerate(read.prompts) if prompt in lane_of_prompt]
        lanes = [lane_of_prompt[read.prompts[row]] for row in rows]
        return cls(read, *torch.tensor([rows, lanes], dtype=torch.long, device=read.mask.device))


@dataclass
class _WriteTarget:
    """Where the layers put the current step's keys and values."""

    places: Tensor  # [rows]: indices into the lanes, laid end to end


class _LaneLayer(DynamicLayer):
    """One layer's lanes, laid end to end as one sequence: [1, heads, lanes × columns, head width]."""

    def __init__(self, keys: Tensor, values: Tensor, target: _WriteTarget) -> None:
        super().__init__()
        self.lazy_initialization(keys, values)
        self.keys = keys
        self.values = values
        self._target = target

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys.index_copy_(2, self._target.places, key_states.to(self.keys.dtype))
        self.values.index_copy_(2, self._target.places, value_states.to(self.values.dtype))
        return self.keys, self.values


Decoder = RowEach | SharedPrompts
