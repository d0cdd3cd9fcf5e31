"""Scores a guide on the validation tasks, and picks its speak threshold there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from mempi.errors import require
from mempi.guide.guide import Guide
from mempi.rollout.scheduler import Scheduler
from mempi.types import Context, Reward
from mempi_train.rl.fork_points import advice
from mempi_train.rl.groups import Group, count_tokens, play_groups

# Coarse, and nearest to one half first, so that a few lucky tasks cannot pull the threshold far.
THRESHOLDS = (0.5, 0.6, 0.4, 0.7, 0.3, 0.8, 0.2, 0.9, 0.1)

OnAllRanks = Callable[[Callable[[], Sequence[Any]]], list[Any]]  # runs work on every rank, and pools the results


@dataclass(frozen=True)
class Validation:
    """Means over the validation tasks. The last two are with no hint and with one on every task."""

    threshold: float
    reward: float
    success: float
    speak_rate: float
    success_abstain: float
    success_speak: float


def _on_this_rank(work: Callable[[], Sequence[Any]]) -> list[Any]:
    return list(work())


def validate(
    guide: Guide,
    scheduler: Scheduler,
    contexts: Sequence[Context],
    reward: Reward,
    on_all_ranks: OnAllRanks = _on_this_rank,
) -> Validation:
    """Plays each task without a hint and with the greedy one, which gives the outcome at every threshold."""
    played = on_all_ranks(lambda: play_groups(guide, scheduler, contexts, lambda _: [False, True], reward, 0.0, seed=0))
    groups = [group for group in played if len(group.branches) == 2]
    require(groups, "every validation task ended in a fault")
    best = max((_at(threshold, groups) for threshold in THRESHOLDS), key=lambda found: found.reward)
    if not scheduler.rollout.asks_during_episode:
        return best
    # Those branches got their later hints at the old threshold.
    played = on_all_ranks(lambda: scheduler.play_advised(contexts, advice(guide, best.threshold)))
    episodes = [each for each in played if not each.fault]
    require(episodes, "every validation task ended in a fault")
    lengths = [count_tokens(guide, episode.hints) for episode in episodes]
    return replace(
        best,
        reward=fmean(reward(e, n / guide.prompt.max_hint_tokens) for e, n in zip(episodes, lengths, strict=True)),
        success=fmean(episode.success for episode in episodes),
        speak_rate=fmean(bool(episode.hints) for episode in episodes),
    )


def _at(threshold: float, groups: Sequence[Group]) -> Validation:
    chosen = [group.branches[group.speak_probability >= threshold] for group in groups]
    return Validation(
        threshold=threshold,
        reward=fmean(branch.reward for branch in chosen),
        success=fmean(branch.episode.success for branch in chosen),
        speak_rate=fmean(branch.sample is not None for branch in chosen),
        success_abstain=fmean(group.branches[0].episode.success for group in groups),
        success_speak=fmean(group.branches[1].episode.success for group in groups),
    )
