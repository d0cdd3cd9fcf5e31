"""What a step's groups say about training."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from mempi_eval.results import mean
from mempi_train.rl.groups import Group

SAMPLE_HINTS = 3
MIN_PROMPTS = 3


def group_metrics(groups: Sequence[Group]) -> dict[str, Any]:
    """A step's rewards, successes and hints, for metrics.jsonl."""
    branches = [branch for group in groups for branch in group.branches]
    samples = [branch.sample for branch in branches if branch.sample]
    return {
        "reward": mean(branch.reward for branch in branches),
        "success_abstain": mean(branch.episode.success for branch in branches if not branch.sample),
        "success_speak": mean(branch.episode.success for branch in branches if branch.sample),
        "delta": mean(_deltas(groups)),
        "speaking_paid_share": mean(delta < 0 for delta in _deltas(groups)),
        "speak_probability": mean(group.speak_probability for group in groups),
        "speak_rate": mean(group.speak_probability >= 0.5 for group in groups),
        "hint_tokens": mean(sample.length for sample in samples),
        "cut_off_share": mean(sample.cut_off for sample in samples),
        "all_failed_share": mean(group.all_failed for group in groups),
        "equal_reward_share": mean(len(set(group.rewards)) == 1 for group in groups),
        "equal_score_share": _equal_score_share(groups),
        "same_hint_share": _same_hint_share(groups),
        "inadmissible_share": mean(not step.admissible for branch in branches for step in branch.episode.steps),
        "repeat_share": mean(branch.is_repeat for branch in branches),
        "samples": [
            {"task": group.context.task.goal, "hint": branch.episode.hint, "reward": branch.reward}
            for group in groups[:SAMPLE_HINTS]
            for branch in group.branches[-1:]
        ],
    }


def search_metrics(groups: Sequence[Group]) -> dict[str, int]:
    """What the proposers tried on these groups, and found."""
    episodes = [branch.episode for group in groups for branch in group.searched.values()]
    return {"search_episodes": len(episodes), "search_successes": sum(episode.success for episode in episodes)}


def _equal_score_share(groups: Sequence[Group]) -> float | None:
    """Of the groups, those whose episodes all scored the same. Where each has one episode, the step is the group."""
    scores = [[branch.episode.score for branch in group.branches] for group in groups]
    compared = [own for own in scores if len(own) > 1] or [list(chain(*scores))]
    return mean(len(set(own)) == 1 for own in compared if len(own) > 1)


def _same_hint_share(groups: Sequence[Group]) -> float | None:
    """The commonest hint's share of them all. None unless hints were written for several different prompts."""
    hinted = [(group, branch.sample.text) for group in groups for branch in group.branches if branch.sample]
    if len({group.context.shown for group, _ in hinted}) < MIN_PROMPTS:
        return None
    return max(Counter(text for _, text in hinted).values()) / len(hinted)


def _deltas(groups: Sequence[Group]) -> Iterable[float]:
    return (delta for group in groups if (delta := group.delta) is not None)
