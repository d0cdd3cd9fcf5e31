"""The base class of a suite, and the splitting of its tasks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mempi.errors import require
from mempi.types import SPLITS
from mempi.utils.hooks import HasHooks, optional_hook
from mempi.utils.seeding import derive_seed

TEST_PERCENT = 25
VALIDATION_PERCENT = 15

Figures = Mapping[str, Mapping[str, float]]  # by memory, then by name


class BaseSuite(HasHooks):
    """A `Suite` with its optional hooks."""

    name: str = "suite"
    deterministic: bool = False  # the same actions always have the same results
    needs_screening: bool = False  # play each task's solution first, and leave out those that cannot be graded
    is_stream: bool = False  # the order of the tasks matters, so a sample of them keeps it
    note: str | None = None  # shown under the table of results

    def task_ids(self, split: str) -> list[str]:
        """The tasks of `train`, `validation`, `test` or `all`."""
        raise NotImplementedError

    def make_env(self) -> Any:
        """A new Gymnasium environment. Its `reset` is given `options={"task_id": …}`."""
        raise NotImplementedError

    @optional_hook
    def solution(self, task_id: str) -> list[str]:
        """Actions that solve the task, for `agent=reference` and `collect.source=reference`."""
        raise NotImplementedError

    @optional_hook
    def kind(self, task_id: str) -> str:
        """The task's category, by which results are broken down."""
        return ""

    def check(self) -> None:
        """Called before a run, to raise a MempiError for whatever is missing."""

    def fingerprint(self) -> str | None:
        """Changes when the tasks do, which has them screened again."""
        return None

    @optional_hook
    def task_fingerprint(self, task_id: str) -> str:
        """Changes when that task does. With it, an agent's own loop can be given more tasks in the same run."""
        return ""

    def measure(self, success_by_kind: Figures) -> Figures:
        """The suite's own figures for each memory. One named `<figure>_bound` is drawn as that figure's bound."""
        return {}


class SplitSuite(BaseSuite):
    """A suite whose task ids are known up front."""

    deterministic = True

    def __init__(self, splits: Mapping[str, Sequence[str]]) -> None:
        self._splits = {**splits, "all": [task_id for ids in splits.values() for task_id in ids]}

    def task_ids(self, split: str) -> list[str]:
        require(split in SPLITS, f"unknown split {split!r}; use one of {', '.join(SPLITS)}")
        return list(self._splits[split])


def hash_splits(task_ids: Iterable[str]) -> dict[str, list[str]]:
    """A task's split follows from its id alone, so adding tasks moves none."""
    splits: dict[str, list[str]] = {"train": [], "validation": [], "test": []}
    for task_id in task_ids:
        place = derive_seed(task_id) % 100
        held_out = "test" if place < TEST_PERCENT else "validation"
        splits[held_out if place < TEST_PERCENT + VALIDATION_PERCENT else "train"].append(task_id)
    return splits
