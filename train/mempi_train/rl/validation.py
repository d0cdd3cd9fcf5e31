"""Scores a guide on the validation tasks, and picks its speak threshold there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from mempi.errors import require
from mempi.guide.guide import Guide
from mempi.objective.score_scale import ScoreScales
from mempi.rollout.scheduler import Scheduler
from mempi.types import Context, Reward
from mempi.utils.seeding import digest
from mempi.utils.text import clipped
from mempi_train.rl.fork_points import advice
from mempi_train.rl.groups import Branch, Group, count_tokens, play_groups, rescale

# Coarse, and nearest to one half first, so that a few lucky tasks cannot pull the threshold far.
THRESHOLDS = (0.5, 0.6, 0.4, 0.7, 0.3, 0.8, 0.2, 0.9, 0.1, 0.0)
FOLLOWED_TASKS = 5
MAX_TASK_CHARS = 600

OnAllRanks = Callable[[Callable[[], Sequence[Any]]], list[Any]]  # runs work on every rank, and pools the results


@dataclass(frozen=True)
class Validation:
    """Means over the validation tasks, and what it took to play them."""

    threshold: float
    reward: float
    success: float
    speak_rate: float
    success_abstain: float  # with no hint on any task
    success_speak: float  # with one on every task
    score: float = 0.0
    length_share: float = 0.0  # of the hints that were given, over the most that each task's may have
    episodes: int = 0
    agent_tokens: int = 0
    samples: list[dict[str, Any]] = field(default_factory=list)  # the hints for a few tasks, the same at every step


def _on_this_rank(work: Callable[[], Sequence[Any]]) -> list[Any]:
    return list(work())


def validate(
    guide: Guide,
    scheduler: Scheduler,
    contexts: Sequence[Context],
    reward: Reward,
    on_all_ranks: OnAllRanks = _on_this_rank,
    score_scales: ScoreScales | None = None,
    hint_price: float = 0.0,
) -> Validation:
    """Plays each task without a hint and with the greedy one, which gives the outcome at every threshold."""
    played = on_all_ranks(lambda: play_groups(guide, scheduler, contexts, both_decisions, reward, 0.0, seed=0))
    best = at_best_threshold(played, reward, score_scales, hint_price)
    if not scheduler.rollout.asks_during_episode:
        return best
    # Those branches got their later hints at the old threshold.
    played = on_all_ranks(lambda: scheduler.play_advised(contexts, advice(guide, best.threshold)))
    episodes = [each for each in played if not each.fault]
    require(episodes, "every validation task ended in a fault; dry_run=true checks the agent and the environment")
    lengths = [count_tokens(guide, episode.hints) for episode in episodes]
    return replace(
        best,
        score=fmean(episode.score for episode in episodes),
        length_share=fmean(lengths) / guide.prompt.max_hint_tokens,
        episodes=best.episodes + len(episodes),
        agent_tokens=best.agent_tokens + sum(episode.tokens for episode in episodes),
        reward=fmean(reward(e, n / guide.prompt.max_hint_tokens) for e, n in zip(episodes, lengths, strict=True)),
        success=fmean(episode.success for episode in episodes),
        speak_rate=fmean(bool(episode.hints) for episode in episodes),
    )


def both_decisions(speak_probability: float) -> list[bool]:
    """A validation group's branches: one abstains, and one speaks."""
    return [False, True]


def at_best_threshold(
    played: Sequence[Group], reward: Reward, score_scales: ScoreScales | None, hint_price: float
) -> Validation:
    """What groups with `both_decisions` give at the threshold that serves them best."""
    groups = [group for group in played if len(group.branches) == 2]
    require(groups, "every validation task ended in a fault, or is over guide.prompt.max_prompt_tokens")
    if score_scales:
        rescale(groups, reward, score_scales)
    threshold = max(THRESHOLDS, key=lambda each: _merit(_chosen(each, groups), reward, hint_price))
    return _at(threshold, groups)


def _chosen(threshold: float, groups: Sequence[Group]) -> list[Branch]:
    return [group.branches[group.speak_probability >= threshold] for group in groups]


def _merit(chosen: Sequence[Branch], reward: Reward, hint_price: float) -> tuple[float, ...]:
    """Success comes first, then the reward without its length term. Unless tokens have a price, they break ties."""
    cost = hint_price * fmean(branch.length_share for branch in chosen)
    return (
        fmean(branch.episode.success for branch in chosen) - cost,
        fmean(reward(branch.episode, 0.0) for branch in chosen),
        fmean(branch.reward for branch in chosen),
    )


def _at(threshold: float, groups: Sequence[Group]) -> Validation:
    chosen = _chosen(threshold, groups)
    return Validation(
        threshold=threshold,
        reward=fmean(branch.reward for branch in chosen),
        success=fmean(branch.episode.success for branch in chosen),
        speak_rate=fmean(branch.sample is not None for branch in chosen),
        success_abstain=fmean(group.branches[0].episode.success for group in groups),
        success_speak=fmean(group.branches[1].episode.success for group in groups),
        score=fmean(branch.episode.score for branch in chosen),
        length_share=fmean(branch.length_share for branch in chosen),
        episodes=2 * len(groups),
        agent_tokens=sum(branch.episode.tokens for group in groups for branch in group.branches),
        samples=[_sample(group, threshold) for group in sorted(groups, key=_arbitrary_order)[:FOLLOWED_TASKS]],
    )


def _arbitrary_order(group: Group) -> str:
    return digest(group.context.task.id)


def _sample(group: Group, threshold: float) -> dict[str, Any]:
    abstained, spoke = group.branches
    return {
        "task_id": group.context.task.id,
        "task": clipped(group.context.task.goal, MAX_TASK_CHARS),
        "hint": spoke.sample.text if spoke.sample else None,
        "reward": spoke.reward,
        "speak_probability": group.speak_probability,
        "speaks": group.speak_probability >= threshold,
        "success_speak": spoke.episode.success,
        "success_abstain": abstained.episode.success,
    }
