"""Self-imitation: a hint that solved a task on which the guide mostly fails is replayed at later steps.

The policy gradient uses such a hint once, and a run of a few dozen steps may never sample it again.
"""

from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from mempi.types import Entry
from mempi_train.rl.groups import Branch, Group


class Discoveries:
    """Each task's latest such hint, and the searched hints that failed on it. All ranks hold the same."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self.failed: dict[str, list[str]] = {}
        self._replays: dict[str, int] = {}

    def observe(self, groups: Sequence[Group]) -> None:
        """Takes in a step's groups."""
        for group in groups:
            task_id = group.context.task.id
            if failed := [hint for hint, branch in group.searched.items() if not _wins(branch, group)]:
                self.failed.setdefault(task_id, []).extend(failed)
            if hint := _discovery(group):
                task, observation, screenshot = group.context.shown
                self.entries[task_id] = Entry(task, observation, hint, task_id, screenshot=screenshot)
                self._replays[task_id] = 0

    def draw(self, count: int) -> list[Entry]:
        """Those that have been replayed least."""
        drawn = sorted(self._replays, key=lambda task_id: (self._replays[task_id], task_id))[:count]
        for task_id in drawn:
            self._replays[task_id] += 1
        return [self.entries[task_id] for task_id in drawn]

    def state(self) -> dict[str, Any]:
        """As JSON."""
        entries = {
            task_id: [entry.task, entry.observation, entry.hint, b64encode(entry.screenshot or b"").decode()]
            for task_id, entry in self.entries.items()
        }
        return {"entries": entries, "failed": self.failed, "replays": self._replays}

    def load(self, state: Mapping[str, Any]) -> None:
        """Takes back what `state` gave."""
        self.entries = {
            task_id: Entry(task, observation, hint, task_id, screenshot=b64decode(screenshot) or None)
            for task_id, (task, observation, hint, screenshot) in state["entries"].items()
        }
        self.failed.update(state["failed"])  # in place, as the search reads it
        self._replays = dict(state["replays"])


def _discovery(group: Group) -> str | None:
    """The likeliest hint that won, if the agent failed alone and most of the sampled hints failed too."""
    if any(branch.episode.success for branch in group.branches if not branch.sample):
        return None
    hinted = [branch for branch in group.branches if branch.sample]
    if 2 * sum(branch.episode.success for branch in hinted) >= len(hinted):
        return None
    winners = [branch.sample for branch in hinted if branch.sample and _wins(branch, group)]
    ranked = [each.text for each in sorted(winners, key=lambda each: -sum(each.log_probs)) if not each.cut_off]
    found = [hint for hint, branch in group.searched.items() if _wins(branch, group)]
    return next(iter(ranked + found), None)


def _wins(branch: Branch, group: Group) -> bool:
    """A user's reward may frown on a hint that succeeds, and then it must not be imitated."""
    return branch.episode.success and branch.reward > fmean(group.rewards)
