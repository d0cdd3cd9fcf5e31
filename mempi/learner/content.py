"""The content head's loss: the cross-entropy of each group's best hints, weighted by their advantages."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from torch import Tensor

from mempi.finetuning.engine import Engine, LossTerm
from mempi.learner.evidence import Situation


class Lesson(NamedTuple):
    """What the guide is to write in a situation."""

    situation: Situation
    targets: Mapping[str, float]  # each hint's weight


def content_loss_terms(engine: Engine, lessons: Sequence[Lesson]) -> list[LossTerm]:
    """−Σ weight · log π(hint | situation), over the hints' mean length, as a term for each micro-batch."""
    guide = engine.guide
    with engine.gathered_weights() if guide.vision else nullcontext():
        prompts = [guide.encode(*lesson.situation.shown) for lesson in lessons]
    pairs = []
    weights: list[float] = []
    for prompt, lesson in zip(prompts, lessons, strict=True):
        pairs += [(prompt, guide.prompt.encode_hint(guide.tokenizer, hint)) for hint in lesson.targets]
        weights += lesson.targets.values()
    token_weights = [[weight] * len(hint) for weight, (_, hint) in zip(weights, pairs, strict=True)]
    total_weight = sum(map(sum, token_weights))

    def term(rows: slice) -> Tensor:
        log_probs = guide.score_once(pairs[rows]).log_probs
        own_weights = log_probs.new_tensor([weight for hint in token_weights[rows] for weight in hint])
        return -(own_weights * log_probs).sum() / total_weight

    return [partial(term, rows) for rows in engine.micro_batches(pairs)]
