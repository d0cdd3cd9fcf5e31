"""Writing hints. Each prompt is encoded once, however many hints it gets, and finished rows leave the batch.

This is not `generate`: a model's own generation settings would shape the samples but not their log-probabilities.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mempi.guide.beam_search import beam_search
from mempi.guide.decoding import OneSequence, RowEach
from mempi.guide.prefix_trees import TREE_TOKENS
from mempi.guide.scoring import LAST_STATES
from mempi.guide.tree_support import TreeSupport
from mempi.models.attention import LeftPadded, layout_inputs
from mempi.models.tokens import is_plain, pad, positions

# In one sequence every token is compared with every prompt. Past this many, copying their caches is cheaper.
SHARING_PROMPTS = 16
# The tokens between two looks at which hints have ended. A look makes the host wait until a GPU has caught up.
LOOK_EVERY = {"cpu": 1, "cuda": 8, "mps": 8}


@dataclass(frozen=True)
class Sample:
    """One hint that the guide wrote, with what an RL update needs of it."""

    ids: tuple[int, ...]  # as sampled, with the end token unless the hint was cut off
    log_probs: tuple[float, ...]
    text: str
    cut_off: bool
    states: Tensor = field(compare=False, repr=False)  # [tokens, width]: the state before each, for a critic
    sampler_log_probs: tuple[float, ...] | None = None  # where another engine drew it

    @property
    def length(self) -> int:
        """The number of tokens, not counting the end token."""
        return len(self.ids) - (not self.cut_off)


class _Step(NamedTuple):
    """One token of each hint that was not known to have ended."""

    hints: list[int]
    tokens: Tensor  # [hints]
    log_probs: Tensor  # [hints]
    states: Tensor  # [hints, width]


class Prefill:
    """A batch of prompts after one forward pass: enough to decide, and the start of any number of hints."""

    def __init__(
        self,
        forward: Callable[..., Any],
        prompts: Sequence[Sequence[int]],
        like: Tensor,
        trees: Callable[[], TreeSupport],
    ) -> None:
        """`like` gives the device and the precision. `trees` runs the model, so it is asked only if needed."""
        self._forward = forward
        self._precision = like.dtype
        self._trees = trees
        ids, self._mask = pad(prompts, like.device, left=True)
        lengths = list(map(len, prompts))
        width = max(lengths)
        # For padded rows the model would build a mask of width × width.
        is_ragged = min(lengths) < width > TREE_TOKENS and not trees().dense and width <= trees().limit
        output = forward(
            input_ids=ids,
            position_ids=positions(self._mask),
            use_cache=True,
            logits_to_keep=1,
            output_hidden_states=LAST_STATES,
            **(layout_inputs(LeftPadded(lengths), like) if is_ragged else {"attention_mask": self._mask}),
        )
        self.features: Tensor = output.hidden_states[-1][:, -1].to(torch.float32, copy=True)  # [prompts, width]
        self.logits = output.logits[:, -1]  # [prompts, vocabulary]
        self._cache = output.cache

    def write(
        self, owners: Sequence[int], tokenizer: Any, max_tokens: int, temperature: float, generator: torch.Generator
    ) -> list[Sample]:
        """One hint for each entry of `owners`, an index into the prompts. Temperature 0 is greedy. Call it once."""
        if not owners:
            return []
        end = tokenizer.eos_token_id
        logits = self.logits
        hidden = self.features
        device = logits.device
        look_every = LOOK_EVERY[device.type]
        decoder = self._decoder(owners, max_tokens)
        row_of = dict(enumerate(owners))  # for each unfinished hint
        rows = torch.tensor(owners, device=device)
        has_ended = torch.zeros_like(rows, dtype=torch.bool)
        steps = []
        for number in range(max_tokens):
            scores = (logits.float() / (temperature or 1.0)).log_softmax(-1)[rows]
            tokens = _draw(scores, generator) if temperature else scores.argmax(-1)
            steps.append(_Step(list(row_of), tokens, scores.gather(-1, tokens[:, None])[:, 0], hidden[rows]))
            if number == max_tokens - 1:
                break
            has_ended |= tokens == end
            parents = None
            if number % look_every == 0:
                latest = tokens.masked_fill(has_ended, end).tolist()
                row_of, parents, following = _regroup(row_of, latest, end, share_rows=look_every == 1)
                if not row_of:
                    break
                rows = torch.tensor(list(row_of.values()), device=device)
                tokens = torch.tensor(following, device=device)
                has_ended = torch.zeros_like(rows, dtype=torch.bool)
            with torch.inference_mode():
                logits, hidden = decoder.advance(parents, tokens)
        return _samples(steps, tokenizer)

    def likeliest(self, widths: Sequence[int], tokenizer: Any, max_tokens: int) -> list[list[str]]:
        """For each prompt, up to its width of different hints, the likeliest first. Like `write`, call it once."""
        decoder = self._decoder([row for row, width in enumerate(widths) for _ in range(width)], max_tokens)
        found = beam_search(decoder, self.logits, widths, tokenizer.eos_token_id, max_tokens)
        texts = [[tokenizer.decode(list(ids), skip_special_tokens=True).strip() for ids in own] for own in found]
        return [list(dict.fromkeys(own)) for own in texts]

    def _decoder(self, owners: Sequence[int], max_tokens: int) -> RowEach | OneSequence:
        cache = self._cache
        prompts, width = self._mask.shape
        shared = len(owners) > len(set(owners)) and prompts <= SHARING_PROMPTS
        wants_own_mask = shared or LOOK_EVERY[self._mask.device.type] > 1  # to build one, the model looks too
        takes_mask = wants_own_mask and is_plain(cache, width) and width + max_tokens <= self._trees().limit
        if shared and takes_mask:
            return OneSequence(self._forward, cache, self._mask, self._precision, len(owners) * max_tokens)
        return RowEach(self._forward, cache, self._mask, self._precision if takes_mask else None)


def _regroup(
    row_of: dict[int, int], tokens: Sequence[int], end: int, share_rows: bool
) -> tuple[dict[int, int], list[int], list[int]]:
    """Drops the hints that have ended. Returns the others' new rows, and for each row its old one and its token.

    With `share_rows`, hints that agree so far have one row, so every later token must be looked at too.
    """
    forks: dict[tuple[int, int, int], int] = {}
    going_on = {}
    for (hint, row), token in zip(row_of.items(), tokens, strict=True):
        if token != end:
            going_on[hint] = forks.setdefault((row, token, 0 if share_rows else hint), len(forks))
    return going_on, [row for row, _, _ in forks], [token for _, token, _ in forks]


def _samples(steps: Sequence[_Step], tokenizer: Any) -> list[Sample]:
    """Each hint up to its first end token."""
    end = tokenizer.eos_token_id
    tokens = torch.cat([step.tokens for step in steps]).tolist()
    log_probs = torch.cat([step.log_probs for step in steps]).tolist()
    states = torch.cat([step.states for step in steps]).cpu()
    places: list[list[int]] = [[] for _ in steps[0].hints]
    for place, hint in enumerate(hint for step in steps for hint in step.hints):
        if not places[hint] or tokens[places[hint][-1]] != end:
            places[hint].append(place)
    ids = [[tokens[place] for place in own] for own in places]
    texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
    return [
        Sample(tuple(row), tuple(log_probs[place] for place in own), text.strip(), row[-1] != end, states[own])
        for own, row, text in zip(places, ids, texts, strict=True)
    ]


def _draw(log_probs: Tensor, generator: torch.Generator) -> Tensor:
    """Samples a token for each row: [rows, vocabulary] -> [rows]."""
    # One uniform number a row, drawn on the CPU: much cheaper than multinomial, and one generator serves any device.
    totals = log_probs.exp().cumsum(-1)
    shares = torch.rand(len(totals), 1, generator=generator).to(totals.device, non_blocking=totals.is_cuda)
    return torch.searchsorted(totals, shares * totals[:, -1:], right=True)[:, 0].clamp(max=totals.shape[1] - 1)
