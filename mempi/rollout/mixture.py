"""Several suites as one. A task's id is `<part>:<its id there>`."""

from collections.abc import Mapping
from typing import Any

from mempi.errors import require
from mempi.rollout.suite import BaseSuite
from mempi.utils.hooks import provides


class Mixture(BaseSuite):
    """A suite with the tasks of all its `parts`. `weights` are the parts' shares of Stage 2's tasks."""

    def __init__(self, parts: Mapping[str, Any], weights: Mapping[str, float]) -> None:
        self.parts = parts
        self.weights = weights
        self.name = "+".join(parts)
        self.deterministic = all(part.deterministic for part in parts.values())

    def task_ids(self, split: str) -> list[str]:
        return [f"{name}:{task_id}" for name, part in self.parts.items() for task_id in part.task_ids(split)]

    def make_env(self) -> Any:
        """Always raises: use `route` to find the part that makes a task's environment."""
        raise TypeError("each part of a mixture makes its own environments")

    def kind(self, task_id: str) -> str:
        """The name of the task's part."""
        return task_id.split(":", 1)[0]

    def solution(self, task_id: str) -> list[str]:
        part, inner_id = route(self, task_id)
        require(provides(part, "solution"), f"{part.name} has no reference solutions")
        return list(part.solution(inner_id))


def route(suite: Any, task_id: str) -> tuple[Any, str]:
    """The suite that holds a task, and the task's id there."""
    if not isinstance(suite, Mixture):
        return suite, task_id
    name, inner_id = task_id.split(":", 1)
    return suite.parts[name], inner_id


def part_name(suite: Any, task_id: str) -> str:
    """The name of the mixture's part that holds a task; empty for any other suite."""
    return suite.kind(task_id) if isinstance(suite, Mixture) else ""


def training_shares(suite: Any) -> list[tuple[float, list[str]]]:
    """Each part's weight, with its training tasks."""
    tasks = suite.task_ids("train")
    if not isinstance(suite, Mixture):
        return [(1.0, tasks)]
    return [(weight, [each for each in tasks if suite.kind(each) == name]) for name, weight in suite.weights.items()]
