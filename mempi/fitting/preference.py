"""Behaviour cloning plus DPO, in one loss. TRL's `DPOTrainer` takes no example that lacks a rejected reply."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mempi.fitting.sft import GuideTrainer, train_rows
from mempi.guide.guide import Guide
from mempi.guide.scoring import Branches


class Choice(NamedTuple):
    prompt: list[int]
    chosen: list[int]
    rejected: list[int]  # empty where only the right reply is known


def totals(guide: Guide, branches: Branches, model: Any = None) -> Tensor:
    """Each reply's log-probability."""
    parts = guide.score(branches, model=model).log_probs.split([len(reply) for _, reply in branches])
    return torch.stack([part.sum() for part in parts])


def preference_loss(scores: Tensor, before: Tensor, paired: Tensor, tokens: int, beta: float, weight: float) -> Tensor:
    """`scores` has a row for each choice: the log-probabilities of its chosen and its rejected reply."""
    margins = (scores[:, 0] - scores[:, 1] - before)[paired]
    return -scores[:, 0].sum() / tokens - weight * torch.nn.functional.logsigmoid(beta * margins).sum() / max(
        len(margins), 1
    )


def train_choices(guide: Guide, choices: Sequence[Choice], beta: float, weight: float, **settings: Any) -> None:
    """DPO's reference is the guide as it is now."""

    def both(rows: Sequence[Choice], model: Any = None) -> Tensor:
        return totals(guide, [(row.prompt, reply) for row in rows for reply in row[1:]], model).view(-1, 2)

    with torch.no_grad():
        before = torch.cat(
            [
                -both([each]).diff()[0] if each.rejected else torch.zeros(1, device=guide.backbone.device)
                for each in choices
            ]
        )

    class Trainer(GuideTrainer):
        def compute_loss(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> Tensor:
            rows = [choices[number] for number in inputs["numbers"]]
            paired = torch.tensor([bool(row.rejected) for row in rows], device=before.device)
            tokens = sum(len(row.chosen) for row in rows)
            return preference_loss(both(rows, model), before[inputs["numbers"]], paired, tokens, beta, weight)

    rows = [{"input_ids": choice.prompt, "number": number} for number, choice in enumerate(choices)]
    train_rows(Trainer, guide, rows, lambda batch: {"numbers": [row["number"] for row in batch]}, **settings)
