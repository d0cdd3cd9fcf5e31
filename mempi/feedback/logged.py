"""Scored records as token ids and tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mempi.feedback.records import Record
from mempi.guide.guide import Guide
from mempi.learner.evidence import Situation
from mempi.utils.seeding import digest


class Logged:
    """Tensors are [records], on the CPU. `recency` is each record's weight for its age."""

    def __init__(self, guide: Guide, records: Sequence[Record], recency: Sequence[float]) -> None:
        numbers = {shown: number for number, shown in enumerate(dict.fromkeys(each.shown for each in records))}
        self.records = records
        # Live traffic has no task ids, and two situations may differ in their screenshots alone.
        self.situations = [Situation(digest(each.screenshot), *each.shown) for each in records]
        self.shown = list(numbers)  # each context once
        self.prompts = guide.encode_all(self.shown)
        self.contexts = [numbers[each.shown] for each in records]
        self.hints = [tuple(guide.prompt.encode_hint(guide.tokenizer, r.hint)) if r.hint else () for r in records]
        self.spoke = torch.tensor([bool(each.hint) for each in records])
        self.scores = _floats([each.score for each in records])
        self.probability = _floats([each.probability for each in records])
        self.recency = _floats(recency)

    @torch.no_grad()
    def log_probs(self, guide: Guide) -> Tensor:
        """Of each record's whole hint, and 0 where it had none."""
        pairs = sorted(set(zip(self.contexts, self.hints, strict=True)))
        tokens = guide.score([(self.prompts[context], hint) for context, hint in pairs]).log_probs.cpu()
        sums = dict(zip(pairs, map(torch.sum, tokens.split([len(hint) for _, hint in pairs])), strict=True))
        return torch.stack([sums[pair] for pair in zip(self.contexts, self.hints, strict=True)])


def _floats(values: Sequence[Any]) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)
