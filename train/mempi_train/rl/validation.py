"""What a guide's validation episodes come to, and the speak threshold that serves them best."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from mempi.errors import require
from mempi.guide.guide import Guide
from mempi.objective.score_scale import ScoreScales
from mempi.rollout.suite import BaseSuite
from mempi.types import Episode, Reward
from mempi.utils.seeding import digest
from mempi.utils.text import clipped
from mempi_train.rl.groups import Group
from mempi_train.rl.rewarding import count_tokens, rescale
from mempi_train.rl.threshold import Trial, best_threshold, chosen_branches

FOLLOWED_TASKS = 5
MAX_TASK_CHARS = 600


@dataclass(frozen=True)
class Validation:
    """Means over the validation tasks."""

    threshold: float
    reward: float
    success: float
    speak_rate: float
    success_abstain: float  # with no hint on any task
    success_speak: float  # with one on every task
    score: float = 0.0
    length_share: float = 0.0  # of the hints that were given, over the most that each task's may have
    samples: list[dict[str, Any]] = field(default_factory=list)  # the hints for a few tasks, the same at every step
    played: dict[str, tuple[str, float]] = field(default_factory=dict)  # by task: the episode's key, and length_share


def validation_tasks(suite: BaseSuite, limit: int | None) -> list[str]:
    """The validation split, or a fixed sample of it where the budget allows no more."""
    task_ids = suite.task_ids("validation")
    return task_ids if limit is None else sorted(task_ids, key=digest)[:limit]


def with_later_hints(at_start: Validation, played: Sequence[Episode], guide: Guide, reward: Reward) -> Validation:
    """For a guide that is asked during episodes: the figures of whole episodes at the chosen threshold."""
    episodes = [episode for episode in played if not episode.fault]
    require(episodes, "every validation task ended in a fault; dry_run=true checks the agent and the environment")
    length_shares = [count_tokens(guide, episode.hints) / guide.prompt.max_hint_tokens for episode in episodes]
    return replace(
        at_start,
        score=fmean(episode.score for episode in episodes),
        length_share=fmean(length_shares),
        reward=fmean(map(reward, episodes, length_shares)),
        success=fmean(episode.success for episode in episodes),
        speak_rate=fmean(bool(episode.hints) for episode in episodes),
        played={episode.task.id: (episode.key, share) for episode, share in zip(episodes, length_shares, strict=True)},
    )


def at_best_threshold(
    played: Sequence[Group],
    reward: Reward,
    score_scales: ScoreScales | None,
    hint_price: float,
    training: Sequence[Trial] = (),
) -> Validation:
    """What groups of an abstaining and a speaking branch give at the threshold that serves them best.

    `training` has what the training episodes show of silence.
    """
    groups = [group for group in played if len(group.branches) == 2]
    require(groups, "every validation task ended in a fault, or is over guide.prompt.max_prompt_tokens")
    if score_scales:
        rescale(groups, reward, score_scales)
    return _at(best_threshold(groups, training, reward, hint_price), groups)


def _at(threshold: float, groups: Sequence[Group]) -> Validation:
    chosen = chosen_branches(threshold, groups)
    return Validation(
        threshold=threshold,
        reward=fmean(branch.reward for branch in chosen),
        success=fmean(branch.episode.success for branch in chosen),
        speak_rate=fmean(branch.sample is not None for branch in chosen),
        success_abstain=fmean(group.branches[0].episode.success for group in groups),
        success_speak=fmean(group.branches[1].episode.success for group in groups),
        score=fmean(branch.episode.score for branch in chosen),
        length_share=fmean(branch.length_share for branch in chosen),
        samples=[_sample(group, threshold) for group in sorted(groups, key=_arbitrary_order)[:FOLLOWED_TASKS]],
        played={branch.episode.task.id: (branch.episode.key, branch.length_share) for branch in chosen},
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
