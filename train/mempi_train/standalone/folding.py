"""Folds the decision head into the output layer, as the row of one new token that ends the reply.

The head and the output layer are both linear in the last hidden state. So a row can be found whose logit beats every
other token's just where the head would abstain, and never within a hint. No other weight changes.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from mempi.guide.head import LinearHead
from mempi_train.standalone.answers import Answer, margin_of

ABSTAIN = "<|abstain|>"
SHARPNESS = 100.0  # the token's logit for each unit of the head's, so that sampling too leaves the decision alone
HINT_MARGIN = 3.0  # within a hint, the row must speak by this many of the head's logits
PENALTY = 2e-3  # on leaving the head's own weights, as a share of a feature's mean square
NEWTON_STEPS = 30


def always_speaks(head: LinearHead, threshold: float) -> bool:
    """Whether there is no decision to fold, as in a Stage 1 guide, whose head is untrained."""
    is_constant = not head.weight.any()
    return threshold <= 0 or (is_constant and head.bias.sigmoid().item() >= threshold)


@torch.no_grad()
def fit_abstain_row(model: Any, head: LinearHead, threshold: float, seen: Iterable[tuple[Answer, Tensor]]) -> Tensor:
    """The output layer's row [width] for `ABSTAIN`.

    `seen` has the guide's answers with the states of `model`. If that is quantised, the fit makes up for it.
    """
    deciding = []
    targets = []
    within_hints = []
    for answer, states in seen:
        best_other_logit = model.get_output_embeddings()(states[0]).max().item()
        deciding.append(states[0].cpu())
        targets.append(answer.margin - best_other_logit / SHARPNESS)
        within_hints.append(states[1:].cpu())
    deciding_states = torch.stack(deciding).double()
    start = _without_bias(head, threshold, deciding_states.mean(0))
    speaking = _fit(start, deciding_states, torch.tensor(targets).double(), torch.cat(within_hints).double())
    return -SHARPNESS * speaking.float()


@torch.no_grad()
def add_abstain_token(model: Any, tokenizer: Any, row: Tensor) -> None:
    """Gives the tokenizer and the model `ABSTAIN`. It is never read, so tied embeddings can stay tied."""
    tokenizer.add_tokens([ABSTAIN], special_tokens=True)
    token = tokenizer.convert_tokens_to_ids(ABSTAIN)
    if token >= len(model.get_output_embeddings().weight):  # some models have rows to spare
        model.resize_token_embeddings(token + 1, mean_resizing=False)
        model.get_input_embeddings().weight[token] = 0
    output = model.get_output_embeddings()
    output.weight[token] = row.to(output.weight)
    if output.bias is not None:
        output.bias[token] = 0


def end_tokens(tokenizer: Any) -> list[int]:
    """The tokens that end a reply: the guide's own, and then `ABSTAIN` if the tokenizer has it."""
    added = tokenizer.get_added_vocab()
    return [tokenizer.eos_token_id, *([added[ABSTAIN]] if ABSTAIN in added else [])]


def _without_bias(head: LinearHead, threshold: float, mean_state: Tensor) -> Tensor:
    """The head as weights alone [width]. States vary little along their mean, so that direction carries the bias."""
    weight = (head.weight / head.scale).cpu().double()
    bias = margin_of(head(torch.zeros_like(head.mean)), threshold).item()
    return weight + bias * mean_state / mean_state.square().sum()


def _fit(start: Tensor, deciding: Tensor, targets: Tensor, within_hints: Tensor) -> Tensor:
    """Weights near `start` [width] that map `deciding` [tasks, width] to `targets` [tasks].

    The states `within_hints` [tokens, width] add a squared hinge loss, which is minimised by Newton's method.
    """
    ridge = PENALTY * deciding.square().mean() * len(deciding) * torch.eye(len(start), dtype=start.dtype)
    fixed_curvature = deciding.T @ deciding + ridge
    fixed_pull = deciding.T @ targets + ridge @ start
    weights = start
    is_close = None
    for _ in range(NEWTON_STEPS):
        was_close, is_close = is_close, within_hints @ weights < HINT_MARGIN
        if was_close is not None and torch.equal(was_close, is_close):
            break
        close = within_hints[is_close]
        weights = torch.linalg.solve(fixed_curvature + close.T @ close, fixed_pull + HINT_MARGIN * close.sum(0))
    return weights
