"""Proposers add hints to a group after it has been played, beside those that the guide sampled.

Their hints are not the policy's samples, so they get no advantage. One that wins is imitated (see `Discoveries`), and
all are in the training history.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from mempi.guide.guide import Guide
from mempi_train.rl.groups import Group
from mempi_train.rl.sampling import prompt_batches

MAX_WIDTH = 24  # of a beam, which widens to get past the hints that a task has already had


class Proposer(Protocol):
    """Suggests what else to try on a step's tasks. Each new hint costs an episode."""

    def propose(self, guide: Guide, groups: Sequence[Group]) -> Sequence[Sequence[str]]:
        """For each played group, any number of hints. Each rank is given its own share of the groups."""


class BeamSearch:
    """`algo.search`: where a group's hints all failed, the episodes that its repeats saved go to other hints.

    A guide that has imitated a bank is sure of itself, and of its mistakes too, so it samples the same failing hint
    again and again. `failed_hints` has each task's searched hints that failed at earlier steps.
    """

    def __init__(self, failed_hints: Mapping[str, Collection[str]]) -> None:
        self._failed_hints = failed_hints

    def propose(self, guide: Guide, groups: Sequence[Group]) -> list[list[str]]:
        """The likeliest hints that each stuck group's task has not had."""
        proposed: list[list[str]] = [[] for _ in groups]
        stuck = [(place, list(group.prompt)) for place, group in enumerate(groups) if _is_stuck(group)]
        for batch in prompt_batches(guide, stuck, MAX_WIDTH):
            tried = {place: self._tried_hints(groups[place]) for place, _ in batch}
            widths = [min(len(tried[place]) + _repeats(groups[place]), MAX_WIDTH) for place, _ in batch]
            likeliest = guide.likeliest(guide.prefill([prompt for _, prompt in batch]), widths)
            for (place, _), hints in zip(batch, likeliest, strict=True):
                untried = [hint for hint in hints if hint and hint not in tried[place]]
                proposed[place] = untried[: _repeats(groups[place])]
        return proposed

    def _tried_hints(self, group: Group) -> set[str]:
        sampled = [branch.sample.text for branch in group.branches if branch.sample]
        return {*sampled, *self._failed_hints.get(group.context.task.id, ())}


def _is_stuck(group: Group) -> bool:
    return group.all_failed and _repeats(group) > 0


def _repeats(group: Group) -> int:
    return sum(branch.is_repeat for branch in group.branches if branch.sample)
