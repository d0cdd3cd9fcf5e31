"""Trains the content head on logged hints and their scores."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mempi.feedback.logged import Logged
from mempi.finetuning.engine import Engine, LossTerm
from mempi.finetuning.sft import SftLoop
from mempi.guide.guide import Guide
from mempi.guide.prefix_trees import Ids
from mempi.objective.off_policy import inverse_propensity, logged_hint_loss

MAX_WEIGHT = 4.0  # so that one lucky sample cannot outweigh a hint that has often worked


class Tried(NamedTuple):
    """A hint for a prompt, with the weighted sums by which its scores lay above the mean, and below it."""

    prompt: Ids
    hint: Ids
    above: float
    below: float


def tried_hints(logged: Logged) -> list[list[Tried]]:
    """Each prompt's hints, each of them once."""
    advantages = logged.scores - (logged.recency * logged.scores).sum() / logged.recency.sum()
    advantages *= logged.recency * inverse_propensity(logged.probability, MAX_WEIGHT)
    sums = defaultdict[tuple[int, tuple[int, ...]], list[float]](lambda: [0.0, 0.0])
    for context, hint, advantage in zip(logged.contexts, logged.hints, advantages.tolist(), strict=True):
        if hint and advantage:
            sums[context, hint][advantage < 0] += abs(advantage)
    by_prompt = defaultdict(list)
    for (context, hint), (above, below) in sums.items():
        by_prompt[context].append(Tried(logged.prompts[context], hint, above, below))
    return list(by_prompt.values())


def train_content(guide: Guide, logged: Logged, **schedule: Any) -> None:
    """Trains the backbone in place. `schedule` has `SftLoop`'s keywords."""
    engine = Engine(guide)
    examples = tried_hints(logged)

    def term(rows: Sequence[Tried], total: float) -> Tensor:
        log_probs = guide.score_once([row[:2] for row in rows]).log_probs
        whole = torch.stack([part.sum() for part in log_probs.split([len(row.hint) for row in rows])])
        above, below = log_probs.new_tensor([(row.above, row.below) for row in rows]).T
        return logged_hint_loss(whole, above, below).sum() / total

    def loss_terms(batch: Sequence[list[Tried]]) -> list[LossTerm]:
        rows = [row for family in batch for row in family]
        total = sum(row.above + row.below for row in rows)
        return [partial(term, rows[cut], total) for cut in engine.micro_batches([row[:2] for row in rows])]

    if examples:
        SftLoop(engine, examples, loss_terms, **schedule).run()
