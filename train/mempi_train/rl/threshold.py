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
CLEAR_STANDARD_ERRORS = 2.0  # of a difference on validation alone, so that four tasks to none are not enough


class Trial(NamedTuple):
    """What speaking gained on one task, and how likely the guide was to speak before it had seen that."""

    speak_probability: float
    gain: float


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


def silence_is_safe(threshold: float, trials: Sequence[Trial]) -> bool:
    """Whether the trials show that staying silent below that threshold loses next to nothing."""
    forgone_gains = [trial.gain for trial in trials if trial.speak_probability < threshold]
    standard_error = math.sqrt(sum(gain**2 for gain in forgone_gains))
    return sum(forgone_gains) + STANDARD_ERRORS * standard_error <= TOLERATED_LOSS * len(trials)


def hints_clearly_harm(threshold: float, trials: Sequence[Trial]) -> bool:
    """Whether those below the threshold do. Hints that help on the training tasks may still harm on new ones."""
    forgone_gains = [trial.gain for trial in trials if trial.speak_probability < threshold]
    return sum(forgone_gains) < -CLEAR_STANDARD_ERRORS * math.hypot(*forgone_gains)


def best_threshold(validation: Sequence[Group], training: Sequence[Trial], reward: Reward, hint_price: float) -> float:
    """The one that does best on validation, among those whose silence has evidence behind it."""
    trials = trials_of(validation, reward, hint_price)
    safe = [
        threshold
        for threshold in THRESHOLDS
        if silence_is_safe(threshold, [*trials, *training]) or hints_clearly_harm(threshold, trials)
    ]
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
