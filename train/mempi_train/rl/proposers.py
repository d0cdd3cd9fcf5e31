"""Proposers add hints to a group after it has been played, beside those that the guide sampled.

The default learner weighs their episodes like any others. An on-policy algorithm finds them in its history.
"""

from collections.abc import Sequence
from typing import Protocol

from mempi.guide.guide import Guide
from mempi_train.rl.groups import Group


class Proposer(Protocol):
    """Suggests what else to try on a step's tasks. Each new hint costs an episode."""

    def propose(self, guide: Guide, groups: Sequence[Group]) -> Sequence[Sequence[str]]:
        """For each played group, any number of hints. Each rank is given its own share of the groups."""
