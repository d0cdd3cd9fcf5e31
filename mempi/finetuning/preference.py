"""Behaviour cloning plus DPO, in one loss. TRL's `DPOTrainer` takes no example that lacks a rejected reply."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mempi.finetuning.engine import Engine, LossTerm
from mempi.finetuning.sft import SftLoop
from mempi.guide.guide import Guide
from mempi.guide.prefix_trees import PromptHintPairs
from mempi.models.tokens import fill_batches


class Choice(NamedTuple):
    """A prompt and its replies, as token ids."""

    prompt: list[int]
    chosen: list[int]
    rejected: list[int]  # empty where only the right reply is known


def totals(guide: Guide, branches: PromptHintPairs) -> Tensor:
    """Each reply's log-probability, with shape [branches]."""
    parts = guide.score(branches).log_probs.split([len(reply) for _, reply in branches])
    return torch.stack([part.sum() for part in parts])


def preference_loss(
    scores: Tensor,  # [choices, 2]: the log-probabilities of the chosen and of the rejected reply
    reference_margins: Tensor,  # [choices]: chosen minus rejected, under the reference
    paired: Tensor,  # [choices], true where there is a rejected reply
    tokens: int,
    pairs: int,
    beta: float,
    weight: float,
) -> Tensor:
    """These choices' scalar share of a batch's loss. The whole batch has `tokens` chosen tokens and `pairs` pairs."""
    margins = (scores[:, 0] - scores[:, 1] - reference_margins)[paired]
    cloning = -scores[:, 0].sum() / tokens
    dpo = -torch.nn.functional.logsigmoid(beta * margins).sum() / max(pairs, 1)
    return cloning + weight * dpo


def train_choices(guide: Guide, choices: Sequence[Choice], beta: float, weight: float, **schedule: Any) -> None:
    """Trains the guide in place, on cross-entropy plus `weight` times the DPO loss, whose KL coefficient is `beta`.

    DPO's reference is the guide as it is now. `schedule` has `SftLoop`'s keywords.
    """
    engine = Engine(guide)
    device = guide.backbone.device

    def both(rows: Sequence[Choice]) -> Tensor:
        return totals(guide, [(row.prompt, reply) for row in rows for reply in row[1:]]).view(-1, 2)

    with torch.no_grad():
        reference_margins = torch.cat(
            [-both([each]).diff()[0] if each.rejected else torch.zeros(1, device=device) for each in choices]
        )

    def term(tokens: int, pairs: int, numbers: list[int]) -> Tensor:
        rows = [choices[number] for number in numbers]
        paired = torch.tensor([bool(row.rejected) for row in rows], device=device)
        return preference_loss(both(rows), reference_margins[numbers], paired, tokens, pairs, beta, weight)

    def loss_terms(batch: Sequence[int]) -> list[LossTerm]:
        tokens = sum(len(choices[number].chosen) for number in batch)
        pairs = sum(bool(choices[number].rejected) for number in batch)
        micro_batches = fill_batches(batch, lambda number: sum(map(len, choices[number])), engine.micro_batch_tokens)
        return [partial(term, tokens, pairs, numbers) for numbers in micro_batches]

    SftLoop(engine, range(len(choices)), loss_terms, **schedule).run()
