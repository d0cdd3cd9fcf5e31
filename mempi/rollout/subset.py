"""The part of a suite that a run plays."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from mempi.rollout.mixture import Mixture
from mempi.rollout.suite import BaseSuite
from mempi.utils.hooks import with_defaults
from mempi.utils.seeding import digest


class Subset:
    """A suite cut down to a fixed sample of each split, without the tasks that screening found `unfit`."""

    def __init__(
        self,
        whole: Any,
        limits: Mapping[str, int | None],
        collect_source: str = "explore",
        remember_steps: bool = False,
    ) -> None:
        self.whole = with_defaults(whole, BaseSuite)
        self.collect_source = collect_source
        self.remember_steps = remember_steps
        self.unfit: dict[str, str] = {}
        self._limits = limits
        self._digest = cache(digest)

    def task_ids(self, split: str) -> list[str]:
        """The sample of that split."""
        if split == "all" and any(self._limits.values()):
            return [task_id for part in self._limits for task_id in self.task_ids(part)]
        ids = [each for each in self.whole.task_ids(split) if each not in self.unfit]
        limit = self._limits.get(split)
        sample = sorted(ids, key=self._digest)[:limit] if limit else ids
        return sorted(sample, key=ids.index) if self.whole.is_stream else sample

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)


def left_out(suite: Any, split: str) -> dict[str, str]:
    """The split's unfit tasks, each with the reason."""
    if isinstance(suite, Mixture):
        return {f"{name}:{i}": why for name, part in suite.parts.items() for i, why in left_out(part, split).items()}
    unfit = getattr(suite, "unfit", {})
    return {task_id: unfit[task_id] for task_id in every_task(suite, split) if task_id in unfit}


def every_task(suite: Any, split: str) -> list[str]:
    """The split before any sampling or screening."""
    if isinstance(suite, Mixture):
        return [f"{name}:{task_id}" for name, part in suite.parts.items() for task_id in every_task(part, split)]
    return list(getattr(suite, "whole", suite).task_ids(split))
