"""Decides, on records that no update trains on, whether a new version may replace the old."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from mempi.feedback.logged import Logged
from mempi.guide.guide import Guide
from mempi.objective.off_policy import correlation_z, inverse_propensity

MAX_WEIGHT = 20.0


class Behaviour(NamedTuple):
    """What a version makes of each record. All are [records]."""

    speaks: Tensor
    agrees: Tensor  # it would serve just what the record had
    log_probs: Tensor  # of the record's hint

    @classmethod
    def of(cls, guide: Guide, logged: Logged) -> "Behaviour":
        """Runs the guide on the records' contexts."""
        given = guide.advise_batch(logged.shown)
        hints = [given[context].text for context in logged.contexts]
        agrees = [hint == record.hint for hint, record in zip(hints, logged.records, strict=True)]
        return cls(torch.tensor(list(map(bool, hints))), torch.tensor(agrees), logged.log_probs(guide))


@dataclass(frozen=True)
class Verdict:
    """The gate's two figures, and why it refuses, if it does."""

    p_value: float  # of the new version's moving towards what scored well by chance alone
    gain: float  # in mean score, if a hint that was never tried is worth no more than silence
    refusal: str | None


def judge(
    old: Behaviour, new: Behaviour, logged: Logged, silence: Tensor, significance: float, margin: float
) -> Verdict:
    """`silence` is the score that each record's context is expected to get without a hint.

    A new version mostly differs in hints that nobody has tried, so the log cannot prove its gain. It can show that
    the update learned something that holds on other records, and that it gives up little that is known to work.
    """
    decision_shift = new.speaks.float() - old.speaks.float()
    hint_shift = ((new.log_probs - old.log_probs) / 2).tanh()  # the probabilities' difference over their sum
    shift = torch.where(logged.spoke, decision_shift + hint_shift * (old.speaks & new.speaks), -decision_shift)
    # After the world has changed, a good update moves away from what scored well in the older records.
    p_value = NormalDist().cdf(-correlation_z(shift, logged.scores, logged.recency))

    weights = inverse_propensity(logged.probability, MAX_WEIGHT) * (new.agrees.float() - old.agrees.float())
    gain = float((logged.recency * weights * (logged.scores - silence)).sum() / logged.recency.sum())
    refusal = None
    if p_value > significance:
        refusal = "it did not move towards what scored well, by more than chance would"
    elif gain < -margin * float(logged.scores.max() - logged.scores.min()):
        refusal = "it gives up answers that were working"
    return Verdict(p_value, gain, refusal)
