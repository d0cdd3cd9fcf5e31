"""Two agents for checking an environment: one should solve every task, the other none."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from mempi.errors import require
from mempi.types import Turn

IDLE_ACTION = "wait"


class IdleAgent:
    deterministic = True

    def act(self, turns: Sequence[Turn]) -> list[str]:
        return [IDLE_ACTION for _ in turns]


class ReferenceAgent:
    """Plays the task's own solution."""

    deterministic = True

    def __init__(self, suite: Any) -> None:
        require(hasattr(suite, "solution"), f"{suite.name} has no reference solutions")
        self._solution = cache(suite.solution)

    def act(self, turns: Sequence[Turn]) -> list[str]:
        return [next(iter(self._solution(turn.task.id)[len(turn.history) :]), IDLE_ACTION) for turn in turns]
