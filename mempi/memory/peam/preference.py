"""Behaviour cloning plus DPO, in one loss. TRL's `DPOTrainer` takes no example that lacks a rejected reply."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mempi.finetuning.engine import Engine, LossTerm
from mempi.finetuning.sft import SftLoop
from mempi.guide.guide import Guide
from mempi.guide.prefix_trees import PromptHintPairs


class Choice(NamedTuple):
    """A prompt and its replies, as token ids."""

    prompt: list[int]
    chosen: list[int]
    rejected: list[int]  # empty where only the right reply is known


Reply = tuple[int, int]  # a choice's number, and CHOSEN or REJECTED

CHOSEN = 0
REJECTED = 1


@torch.no_grad()
def totals(guide: Guide, branches: PromptHintPairs) -> Tensor:
    """Each reply's log-probability, with shape [branches] and without gradients."""
    return _sums(guide.score(branches).log_probs, branches)


def preference_loss(
    scores: Tensor,  # [choices, 2]: the log-probabilities of the chosen and of the rejected reply
    reference_margins: Tensor,  # [choices]: chosen minus rejected, under the reference
    paired: Tensor,  # [choices], true where there is a rejected reply
    tokens: int,
    choices: int,
    beta: float,
    weight: float,
) -> Tensor:
    """These choices' scalar share of a batch's loss. The whole batch has `choices`, with `tokens` chosen tokens.

    DPO is a mean over all the choices. Over the pairs alone, a lone pair would weigh as much as a batch of cloning.
    """
    margins = (scores[:, 0] - scores[:, 1] - reference_margins)[paired]
    cloning = -scores[:, 0].sum() / tokens
    dpo = -torch.nn.functional.logsigmoid(beta * margins).sum() / choices
    return cloning + weight * dpo


def train_choices(guide: Guide, choices: Sequence[Choice], beta: float, weight: float, **schedule: Any) -> None:
    """Trains the guide in place, on cross-entropy plus `weight` times the DPO loss, whose KL coefficient is `beta`.

    DPO's reference is the guide as it is now. `schedule` has `SftLoop`'s keywords.
    """
    engine = Engine(guide)
    device = guide.backbone.device
    zero = torch.zeros((), device=device)

    def replies_of(numbers: Iterable[int]) -> list[Reply]:
        return [(n, side) for n in numbers for side in (CHOSEN, REJECTED) if side == CHOSEN or choices[n].rejected]

    def branches(replies: Sequence[Reply]) -> PromptHintPairs:
        return [
            (choices[n].prompt, choices[n].rejected if side == REJECTED else choices[n].chosen) for n, side in replies
        ]

    def margin(number: int) -> Tensor:
        return -totals(guide, branches(replies_of([number]))).diff()[0] if choices[number].rejected else zero

    reference_margins = torch.stack([margin(number) for number in range(len(choices))])

    def term(tokens: int, batch_size: int, replies: list[Reply]) -> Tensor:
        """One pass with a graph. Where a pair does not fit in one, each reply's term holds the other's score fixed."""
        numbers = list(dict.fromkeys(number for number, _ in replies))
        others = [reply for reply in replies_of(numbers) if reply not in replies]
        scores = dict(zip(others, totals(guide, branches(others)), strict=True)) if others else {}
        own = branches(replies)
        scores.update(zip(replies, _sums(guide.score_once(own).log_probs, own), strict=True))
        table = torch.stack([scores.get((n, side), zero) for n in numbers for side in (CHOSEN, REJECTED)]).view(-1, 2)
        paired = torch.tensor([bool(choices[number].rejected) for number in numbers], device=device)
        loss = preference_loss(table, reference_margins[numbers], paired, tokens, batch_size, beta, weight)
        is_counted = replies[0][1] == REJECTED  # by the chosen reply's term, so this one adds only its gradient
        return loss - loss.detach() if is_counted else loss

    def loss_terms(batch: Sequence[int]) -> list[LossTerm]:
        tokens = sum(len(choices[number].chosen) for number in batch)
        replies = replies_of(batch)
        return [partial(term, tokens, len(batch), replies[cut]) for cut in engine.micro_batches(branches(replies))]

    SftLoop(engine, range(len(choices)), loss_terms, **schedule).run()


def _sums(log_probs: Tensor, branches: PromptHintPairs) -> Tensor:
    """From the replies' tokens [tokens] to the replies [branches]."""
    return torch.stack([part.sum() for part in log_probs.split([len(reply) for _, reply in branches])])
