"""From a group's episodes to its branches' rewards."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mempi.guide.guide import Guide
from mempi.guide.sampling import Sample
from mempi.models.tokens import encode_text
from mempi.objective.score_scale import ScoreScales
from mempi.types import Context, Episode, Reward
from mempi_train.rl.groups import Branch, Group


def rewarded_branch(guide: Guide, group: Group, sample: Sample | None, episode: Episode, reward: Reward) -> Branch:
    """The branch of that hint and its episode. Its reward is whatever `reward` gave, so check it with `is_finite`."""
    # A hint that comes later costs as much as one now, or waiting would always pay.
    tokens = count_tokens(guide, later_hints(episode, group.context)) + (sample.length if sample else 0)
    length_share = tokens / guide.prompt.max_hint_tokens
    earned = reward(episode, length_share)
    return Branch(sample, episode, float(earned) if is_finite(earned) else earned, length_share=length_share)


def is_finite(reward: Any) -> bool:
    """Whether what a reward function gave is a finite number."""
    try:
        return math.isfinite(reward)
    except TypeError:
        return False


def count_tokens(guide: Guide, hints: Sequence[str]) -> int:
    """Of all the hints together."""
    return sum(len(encode_text(guide.tokenizer, hint)) for hint in hints)


def rescale(groups: Sequence[Group], reward: Reward, score_scales: ScoreScales) -> None:
    """Shows the scales these episodes. If that widens one, the branches' rewards are worked out again."""
    branches = [branch for group in groups for branch in group.branches]
    if score_scales.observe([branch.episode for branch in branches]):
        for branch in branches:
            branch.reward = float(reward(branch.episode, branch.length_share))


def later_hints(episode: Episode, context: Context) -> list[str]:
    """Those that the agent was given after the decision at that point."""
    steps = episode.steps[len(context.history) :]
    if not steps:
        return []
    hints = replace(episode, steps=steps).hints
    return hints[1:] if steps[0].hint else hints
