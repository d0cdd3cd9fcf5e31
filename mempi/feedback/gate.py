"""Decides, on records that no update trains on, whether a new version may replace the old."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from mempi.feedback.logged import Logged
from mempi.guide.guide import Guide
from mempi.learner.critic import Critic
from mempi.objective.off_policy import correlation_z, inverse_propensity

MAX_WEIGHT = 20.0


class Behaviour(NamedTuple):
    """What a version makes of each record. All are [records]."""

    speaks: Tensor
    agrees: Tensor  # it would serve just what the record had
    log_probs: Tensor  # of the record's hint
    values: Tensor  # the critic's cautious estimate for what it would serve

    @classmethod
    def of(cls, guide: Guide, logged: Logged, critic: Critic) -> "Behaviour":
        """Runs the guide on the records' contexts."""
        given = guide.advise_batch(logged.shown)
        hints = [given[context].text for context in logged.contexts]
        agrees = [hint == record.hint for hint, record in zip(hints, logged.records, strict=True)]
        speaks = torch.tensor(list(map(bool, hints)))
        return cls(speaks, torch.tensor(agrees), logged.log_probs(guide), cautious_values(critic, logged, hints))


def cautious_values(critic: Critic, logged: Logged, hints: Sequence[str | None]) -> Tensor:
    """[records]: a standard deviation below what each hint is believed to score in its record's situation."""
    beliefs = critic.beliefs([(situation, [hint]) for situation, hint in zip(logged.situations, hints, strict=True)])
    values = torch.cat([belief.mean - belief.covariance.diagonal().sqrt() for belief in beliefs])
    return values.clamp(critic.lowest, critic.highest).float()


@dataclass(frozen=True)
class Verdict:
    """The gate's two figures, and why it refuses, if it does."""

    p_value: float  # of the new version's moving towards what scored well by chance alone
    gain: float  # in mean score, by a cautious estimate
    refusal: str | None


def judge(
    old: Behaviour, new: Behaviour, logged: Logged, expected: Tensor, significance: float, margin: float
) -> Verdict:
    """`expected` has the `cautious_values` of the answers that the records really got.

    A new version mostly differs in hints that nobody has tried, so the log cannot prove its gain. It can show that
    the update learned something that holds on other records, and that it gives up little that is known to work.
    """
    decision_shift = new.speaks.float() - old.speaks.float()
    hint_shift = ((new.log_probs - old.log_probs) / 2).tanh()  # the probabilities' difference over their sum
    shift = torch.where(logged.spoke, decision_shift + hint_shift * (old.speaks & new.speaks), -decision_shift)
    # After the world has changed, a good update moves away from what scored well in the older records.
    p_value = NormalDist().cdf(-correlation_z(shift, logged.scores, logged.recency))

    # Doubly robust (Dudík et al., 2011). By weights alone, a mere change of wording would drown the gain in noise.
    weights = inverse_propensity(logged.probability, MAX_WEIGHT) * (new.agrees.float() - old.agrees.float())
    gains = new.values - old.values + weights * (logged.scores - expected)
    gain = float((logged.recency * gains).sum() / logged.recency.sum())
    refusal = None
    if p_value > significance:
        refusal = "it did not move towards what scored well, by more than chance would"
    elif gain < -margin * float(logged.scores.max() - logged.scores.min()):
        refusal = "it gives up answers that were working"
    return Verdict(p_value, gain, refusal)
