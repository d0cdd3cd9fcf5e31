"""Writing hints. Each prompt is encoded once, however many hints it gets, and finished rows leave the batch.

This is not `generate`: a model's own generation settings would shape the samples but not their log-probabilities.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mempi.guide.decoding import OneSequence, RowEach
from mempi.models.tokens import is_plain, pad, positions

# In one sequence every token is compared with every prompt. Past this many, copying their caches is cheaper.
SHARING_PROMPTS = 16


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


class Prefill:
    """A batch of prompts after one forward pass: enough to decide, and the start of any number of hints."""

    def __init__(
        self,
        forward: Callable[..., Any],
        prompts: Sequence[Sequence[int]],
        like: Tensor,
        tree_limit: Callable[[], float],
    ) -> None:
        """`like` gives the device and the precision. `tree_limit` runs the model, so it is asked only if needed."""
        self._forward = forward
        self._precision = like.dtype
        self._tree_limit = tree_limit
        ids, self._mask = pad(prompts, like.device, left=True)
        output = forward(
            input_ids=ids,
            attention_mask=self._mask,
            position_ids=positions(self._mask),
            use_cache=True,
            logits_to_keep=1,
            output_hidden_states=True,
        )
        self.features: Tensor = output.hidden_states[-1][:, -1].float()  # [prompts, width]
        self.logits = output.logits[:, -1]  # [prompts, vocabulary]
        self._cache = output.cache

    def write(
        self, owners: Sequence[int], tokenizer: Any, max_tokens: int, temperature: float, generator: torch.Generator
    ) -> list[Sample]:
        """One hint for each entry of `owners`, an index into the prompts. Temperature 0 is greedy. Call it once."""
        if not owners:
            return []
        end = tokenizer.eos_token_id
        ids: list[list[int]] = [[] for _ in owners]
        log_probs: list[list[float]] = [[] for _ in owners]
        states: list[list[Tensor]] = [[] for _ in owners]
        row_of = dict(enumerate(owners))  # for each unfinished hint; hints that agree so far share a row
        logits = self.logits
        hidden = self.features
        decoder = self._decoder(owners, max_tokens)
        for remaining in reversed(range(max_tokens)):
            scores = (logits.float() / (temperature or 1.0)).log_softmax(-1)[list(row_of.values())]
            tokens = _draw(scores, generator) if temperature else scores.argmax(-1, keepdim=True)
            drawn = zip(row_of.items(), tokens.tolist(), scores.gather(-1, tokens).tolist(), strict=True)
            forks: dict[tuple[int, int], int] = {}
            following = {}
            for (hint, row), (token,), (score,) in drawn:
                ids[hint].append(token)
                log_probs[hint].append(score)
                states[hint].append(hidden[row])
                if token != end:
                    following[hint] = forks.setdefault((row, token), len(forks))
            if not following or not remaining:
                break
            row_of = following
            with torch.inference_mode():
                logits, hidden = decoder.advance([row for row, _ in forks], [token for _, token in forks])
        texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
        return [
            Sample(tuple(row), tuple(scores), text.strip(), row[-1] != end, torch.stack(behind).cpu())
            for row, scores, text, behind in zip(ids, log_probs, texts, states, strict=True)
        ]

    def _decoder(self, owners: Sequence[int], max_tokens: int) -> RowEach | OneSequence:
        prompts, width = self._mask.shape
        shared = len(owners) > len(set(owners)) and prompts <= SHARING_PROMPTS
        if shared and is_plain(self._cache, width) and width + max_tokens <= self._tree_limit():
            return OneSequence(self._forward, self._cache, self._mask, self._precision, len(owners) * max_tokens)
        return RowEach(self._forward, self._cache, self._mask)


def _draw(log_probs: Tensor, generator: torch.Generator) -> Tensor:
    """Samples a token for each row: [rows, vocabulary] -> [rows, 1]."""
    # One uniform number a row, drawn on the CPU: much cheaper than multinomial, and one generator serves any device.
    totals = log_probs.exp().cumsum(-1)
    points = torch.rand(len(totals), 1, generator=generator).to(totals.device) * totals[:, -1:]
    return torch.searchsorted(totals, points, right=True).clamp(max=totals.shape[1] - 1)
