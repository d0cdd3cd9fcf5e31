"""What the benchmarks share: a suite and an agent that cost nothing, and the commands' own configs."""

import resource
import sys
from collections.abc import Sequence
from typing import Any

from mempi.types import Turn
from mempi_configs.compose import load_config
from mempi_envs.base import Scene, SplitSuite, TextEnv, numbered_splits


def settings(*overrides: str) -> Any:
    return load_config("train", overrides)


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def numbered(count: int) -> "OneStep":
    return OneStep([f"errand {number}" for number in range(count)])


class OneStep(SplitSuite):
    """A task for each goal. Any action wins."""

    name = "one_step"

    def __init__(self, goals: Sequence[str]) -> None:
        self.goals = {str(number): goal for number, goal in enumerate(goals)}
        super().__init__(numbered_splits([""], len(goals)))

    def make_env(self) -> "_OneStepEnv":
        return _OneStepEnv(self)


class _OneStepEnv(TextEnv):
    def __init__(self, suite: OneStep) -> None:
        self._goals = suite.goals
        super().__init__(suite.task_ids("all"), max_steps=1)

    def begin(self, task_id: str) -> tuple[str, Scene]:
        return self._goals[task_id], Scene("")

    def perform(self, action: str) -> Scene:
        return Scene("", reward=1.0, won=True, understood=True)


class Echo:
    deterministic = True

    def act(self, turns: Sequence[Turn]) -> list[str]:
        return [turn.hint or "wait" for turn in turns]
