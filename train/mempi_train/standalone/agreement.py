"""How closely an export follows the two-headed guide."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mempi_train.standalone.answers import Answer
from mempi_train.standalone.folding import ABSTAIN


@dataclass
class Agreement:
    """Counts over the tasks of the check. Hints are compared where both the guide and the export speak."""

    tasks: int = 0
    guide_speaks: int = 0
    same_decisions: int = 0  # an export that abstains in the middle of a hint has not decided as the guide did
    hints: int = 0
    same_hints: int = 0
    tokens: int = 0
    same_tokens: int = 0  # the export's choice, after the guide's own tokens so far

    @property
    def lowest_share(self) -> float:
        """Of the decisions, or of the hints' tokens if that is lower."""
        return min(self.same_decisions / self.tasks, self.same_tokens / self.tokens if self.tokens else 1.0)

    def __str__(self) -> str:
        decisions = (
            f"it decides as the guide does on {self.same_decisions} of {self.tasks} tasks "
            f"({self.same_decisions / self.tasks:.1%}), of which the guide speaks on {self.guide_speaks}"
        )
        if not self.hints:
            return decisions
        return (
            f"{decisions}; where both speak, {self.same_hints} of {self.hints} hints are the same, "
            f"and {self.same_tokens / self.tokens:.1%} of their tokens"
        )


@torch.no_grad()
def measure_agreement(model: Any, tokenizer: Any, seen: Iterable[tuple[Answer, Tensor]]) -> Agreement:
    """Compares the guide's answers with the model's greedy tokens, given its states along each hint."""
    abstain = tokenizer.get_added_vocab().get(ABSTAIN)
    agreement = Agreement()
    for answer, states in seen:
        chosen = model.get_output_embeddings()(states).argmax(-1).tolist()
        matches = [token == wanted for token, wanted in zip(chosen, answer.hint, strict=True)]
        says_nothing = all(matches) and not tokenizer.decode(chosen, skip_special_tokens=True).strip()
        speaks = chosen[0] not in (abstain, tokenizer.eos_token_id) and not says_nothing
        is_cut = speaks and abstain in chosen
        agreement.tasks += 1
        agreement.guide_speaks += answer.speaks
        agreement.same_decisions += speaks == answer.speaks and not is_cut
        if speaks and answer.speaks:
            agreement.hints += 1
            agreement.same_hints += all(matches)
            agreement.tokens += len(matches)
            agreement.same_tokens += sum(matches)
    return agreement
