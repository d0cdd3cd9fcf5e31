"""The order in which a memory meets its tasks, and how much of the earlier ones it forgets."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any

from mempi.errors import require
from mempi.rollout.attempts import Budget, play_trials
from mempi.rollout.scheduler import Scheduler
from mempi.types import Context, Memory
from mempi.utils.hooks import provides
from mempi.utils.seeding import digest

Block = tuple[str, list[Context]]


def blocks_of(suite: Any, starts: Sequence[Context], order: str, seed: int) -> list[Block]:
    """The tasks in playing order, as (kind, tasks) blocks.

    `blocks` gives a shuffled block for each kind. `given` keeps the order, and any other `order` interleaves the kinds;
    both give one unnamed block.
    """
    if order == "given":
        return [("", list(starts))]
    require(
        order != "blocks" or provides(suite, "kind"), f"compare.order=blocks needs kinds, and {suite.name} has none"
    )
    kinds: dict[str, list[Context]] = defaultdict(list)
    for start in sorted(starts, key=lambda start: digest(seed, start.task.id)):
        kinds[suite.kind(start.task.id)].append(start)
    blocks = sorted(kinds.items())
    if order == "blocks":
        return blocks
    return [("", [start for turn in zip_longest(*(block for _, block in blocks)) for start in turn if start])]


class Probes:
    """After each block, validation tasks of the kinds met so far are played, and nothing is learned from them."""

    def __init__(self, scheduler: Scheduler, count: int, budget: Budget) -> None:
        self._scheduler = scheduler
        self._count = count
        self._budget = budget
        self.scores: dict[str, list[float]] = {}

    def after(self, kind: str, memory: Memory, name: str) -> None:
        """Plays up to `count` tasks of each kind so far, and adds to `scores`. `name` labels the progress lines."""
        if not self._count:
            return
        suite: Any = self._scheduler.suite
        self.scores[kind] = []
        for met, scores in self.scores.items():
            ids = [each for each in suite.task_ids("validation") if suite.kind(each) == met][: self._count]
            trials = play_trials(self._scheduler, memory, self._scheduler.contexts(ids), self._budget, f"{name}, probe")
            if outcomes := [trial.episode.success for trial in trials if not trial.episode.fault]:
                scores.append(fmean(outcomes))


def forgetting(probes: Mapping[str, Sequence[float]]) -> dict[str, Any]:
    """How far a kind's last score lies below its best earlier one, as a mean over the kinds."""
    drops = [max(scores[:-1]) - scores[-1] for scores in probes.values() if len(scores) > 1]
    return {"probes": probes, "forgetting": fmean(drops)} if drops else {}
