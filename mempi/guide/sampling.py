"""Writing hints. Each prompt is encoded once, however many hints it gets, and finished rows leave the batch.

This is not `generate`: a model's own generation settings would shape the samples but not their log-probabilities.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mempi.tokens import pad, positions


@dataclass(frozen=True)
class Sample:
    ids: tuple[int, ...]  # as sampled, with the end token unless the hint was cut off
    log_probs: tuple[float, ...]
    text: str
    cut_off: bool
    states: Tensor = field(compare=False, repr=False)  # the hidden state behind each token, for a critic
    sampler_log_probs: tuple[float, ...] | None = None  # where another engine drew it

    @property
    def length(self) -> int:
        return len(self.ids) - (not self.cut_off)


class Prefill:
    """A batch of prompts after one forward pass: enough to decide, and the start of any number of hints."""

    def __init__(self, forward: Callable[..., Any], prompts: Sequence[Sequence[int]], device: torch.device) -> None:
        self._forward = forward
        ids, self._mask = pad(prompts, device, left=True)
        output = forward(
            input_ids=ids,
            attention_mask=self._mask,
            position_ids=positions(self._mask),
            use_cache=True,
            logits_to_keep=1,
            output_hidden_states=True,
        )
        self.features: Tensor = output.hidden_states[-1][:, -1].float()
        self.logits, self._cache = output.logits[:, -1], output.cache

    def write(
        self, owners: Sequence[int], tokenizer: Any, max_tokens: int, temperature: float, generator: torch.Generator
    ) -> list[Sample]:
        """One hint for each entry of `owners`, an index into the prompts. Temperature 0 is greedy. Call it once."""
        if not owners:
            return []
        end, device = tokenizer.eos_token_id, self._mask.device
        ids: list[list[int]] = [[] for _ in owners]
        log_probs: list[list[float]] = [[] for _ in owners]
        states: list[list[Tensor]] = [[] for _ in owners]
        row_of = dict(enumerate(owners))  # for each unfinished hint; hints that agree so far share a row
        logits, hidden, mask, cache = self.logits, self.features, self._mask, self._cache
        attends = not all(getattr(cache, "is_linear", [False]))  # a recurrent model masks its new tokens alone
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
            row_of, rows = following, [row for row, _ in forks]
            if rows != list(range(len(mask))):
                cache.reorder_cache(torch.tensor(rows, device=device))
            mask = torch.nn.functional.pad(mask[rows], (0, 1), value=1)
            output = self._forward(
                input_ids=torch.tensor([[token] for _, token in forks], device=device),
                attention_mask=mask if attends else None,
                position_ids=positions(mask)[:, -1:],
                cache=cache,
                use_cache=True,
                output_hidden_states=True,
            )
            logits, hidden = output.logits[:, -1], output.hidden_states[-1][:, -1].float()
        texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
        return [
            Sample(tuple(row), tuple(scores), text.strip(), row[-1] != end, torch.stack(behind).cpu())
            for row, scores, text, behind in zip(ids, log_probs, texts, states, strict=True)
        ]


def _draw(log_probs: Tensor, generator: torch.Generator) -> Tensor:
    # One uniform number a row, drawn on the CPU: much cheaper than multinomial, and one generator serves any device.
    totals = log_probs.exp().cumsum(-1)
    points = torch.rand(len(totals), 1, generator=generator).to(totals.device) * totals[:, -1:]
    return torch.searchsorted(totals, points, right=True).clamp(max=totals.shape[1] - 1)
