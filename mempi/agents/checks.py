"""Two agents for checking an environment: one should solve every task, the other none."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from mempi.errors import require
from mempi.types import Turn
from mempi.utils.hooks import provides

IDLE_ACTION = "wait"
REPORT_RESULT = "answer: {result}"  # in a solution, answers with what the step before it showed


class IdleAgent:
    """Repeats one action whatever it sees, and so should solve no task."""

    deterministic = True

    def __init__(self, action: str = IDLE_ACTION) -> None:
        self._action = action

    def act(self, turns: Sequence[Turn]) -> list[str]:
        return [self._action for _ in turns]


class ReferenceAgent:
    """Plays the task's own solution."""

    deterministic = True

    def __init__(self, suite: Any) -> None:
        require(provides(suite, "solution"), f"{suite.name} has no reference solutions")
        self._solution = cache(suite.solution)

    def act(self, turns: Sequence[Turn]) -> list[str]:
        return [self._next(turn) for turn in turns]

    def _next(self, turn: Turn) -> str:
        action = next(iter(self._solution(turn.task.id)[len(turn.history) :]), IDLE_ACTION)
        return f"answer: {turn.observation.text}" if action == REPORT_RESULT else action
