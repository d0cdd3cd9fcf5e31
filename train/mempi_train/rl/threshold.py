"""Choosing the speak threshold. Silence needs evidence, since a few lucky validation tasks could otherwise buy it."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from mempi.types import Reward
from mempi_train.rl.groups import Branch, Group

# Coarse, and nearest to one half first, so that a few lucky tasks cannot pull the threshold far.
THRESHOLDS = (0.5, 0.6, 0.4, 0.7, 0.3, 0.8, 0.2, 0.9, 0.1, 0.0)
TOLERATED_LOSS = 0.01  # of the mean reward over all tasks
STANDARD_ERRORS = 1.0  # by which the loss is taken to be worse than it was measured
CLEAR_STANDARD_ERRORS = 2.0  # of a difference that is beyond doubt; four tasks to none are not enough


class Trial(NamedTuple):
    """What speaking gained on one task, and how likely the guide was to speak before it had seen that."""

    speak_probability: float
    gain: float
    variance: float = 0.0  # of that gain, where it is the critic's estimate


def trials_of(groups: Sequence[Group], reward: Reward, hint_price: float) -> list[Trial]:
    """One for each group that was played both ways. Hints pay `hint_price` for their length, and nothing else."""

    def worth(branches: Sequence[Branch]) -> float:
        return fmean(reward(branch.episode, 0.0) - hint_price * branch.length_share for branch in branches)

    trials = []
    for group in groups:
        hinted = [branch for branch in group.branches if branch.sample]
        bare = [branch for branch in group.branches if not branch.sample]
        if hinted and bare:
            trials.append(Trial(group.speak_probability, worth(hinted) - worth(bare)))
    return trials


def forgone_gain(threshold: float, trials: Sequence[Trial]) -> tuple[float, float]:
    """The mean reward that is lost by staying silent below that threshold, and its standard error."""
    silenced = [trial for trial in trials if trial.speak_probability < threshold]
    count = max(len(trials), 1)
    variance = sum(trial.gain**2 + trial.variance for trial in silenced)
    return sum(trial.gain for trial in silenced) / count, math.sqrt(variance) / count


def silence_has_evidence(threshold: float, validation: Sequence[Trial], training: Sequence[Trial]) -> bool:
    """Whether the trials show that staying silent below that threshold loses next to nothing."""
    pooled_loss, pooled_error = forgone_gain(threshold, [*validation, *training])
    if pooled_loss + STANDARD_ERRORS * pooled_error <= TOLERATED_LOSS:
        return True
    loss, error = forgone_gain(threshold, validation)
    if loss + CLEAR_STANDARD_ERRORS * error < 0:  # hints that help on the training tasks may harm on new ones
        return True
    training_loss, training_error = forgone_gain(threshold, training)
    training_objects = training_loss - CLEAR_STANDARD_ERRORS * training_error > TOLERATED_LOSS
    return loss + STANDARD_ERRORS * error <= TOLERATED_LOSS and not training_objects


def best_threshold(validation: Sequence[Group], training: Sequence[Trial], reward: Reward, hint_price: float) -> float:
    """The one that does best on validation, among those whose silence has evidence behind it."""
    trials = trials_of(validation, reward, hint_price)
    safe = [threshold for threshold in THRESHOLDS if silence_has_evidence(threshold, trials, training)]
    return max(safe, key=lambda threshold: _merit(chosen_branches(threshold, validation), reward, hint_price))


def chosen_branches(threshold: float, groups: Sequence[Group]) -> list[Branch]:
    """Of each validation group, the branch that a guide with that threshold takes."""
    return [group.branches[group.speak_probability >= threshold] for group in groups]


def _merit(chosen: Sequence[Branch], reward: Reward, hint_price: float) -> tuple[float, ...]:
    """Success comes first, then the reward without its length term. Unless tokens have a price, they break ties."""
    cost = hint_price * fmean(branch.length_share for branch in chosen)
    return (
        fmean(branch.episode.success for branch in chosen) - cost,
        fmean(reward(branch.episode, 0.0) for branch in chosen),
        fmean(branch.reward for branch in chosen),
    )
