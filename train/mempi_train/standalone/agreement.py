"""How closely an export follows the two-headed guide."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mempi_train.standalone.answers import Answer
from mempi_train.standalone.folding import end_tokens

NEAR_TIE = 0.2  # logits. Any rounding turns such ties, and a long hint has some.


@dataclass
class Agreement:
    """Counts over the tasks of the check. Hints are compared where both the guide and the export speak."""

    tasks: int = 0
    guide_speaks: int = 0
    same_decisions: int = 0
    hints: int = 0
    same_hints: int = 0
    changed_hints: int = 0  # at some token, the export prefers another by more than a near tie

    @property
    def share(self) -> float:
        """Of the tasks, those with the guide's decision and no changed hint. One wrong word can spoil a hint."""
        return (self.same_decisions - self.changed_hints) / self.tasks

    def __str__(self) -> str:
        decisions = (
            f"it decides as the guide does on {self.same_decisions} of {self.tasks} tasks "
            f"({self.same_decisions / self.tasks:.1%}), of which the guide speaks on {self.guide_speaks}"
        )
        if not self.hints:
            return decisions
        return (
            f"{decisions}; where both speak, {self.same_hints} of {self.hints} hints are the same, "
            f"and {self.changed_hints} differ by more than a near tie"
        )


@torch.no_grad()
def measure_agreement(model: Any, tokenizer: Any, seen: Iterable[tuple[Answer, Tensor]]) -> Agreement:
    """Compares the guide's answers with the model's greedy tokens, given its states along each hint."""
    agreement = Agreement()
    for answer, states in seen:
        logits = model.get_output_embeddings()(states)
        best_logits, chosen = logits.max(-1)
        is_same = tuple(chosen.tolist()) == answer.hint
        is_blank = is_same and not tokenizer.decode(list(answer.hint), skip_special_tokens=True).strip()
        speaks = chosen[0].item() not in end_tokens(tokenizer) and not is_blank
        agreement.tasks += 1
        agreement.guide_speaks += answer.speaks
        agreement.same_decisions += speaks == answer.speaks
        if speaks and answer.speaks:
            leads = best_logits - logits[range(len(logits)), list(answer.hint)]
            agreement.hints += 1
            agreement.same_hints += is_same
            agreement.changed_hints += leads.max().item() > NEAR_TIE
    return agreement
