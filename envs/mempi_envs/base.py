"""What all of mempi's environments share: text in and out, tasks chosen by id, and a step limit."""

import string
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium
from gymnasium import spaces

from mempi.errors import require
from mempi.rollout.suite import SplitSuite, hash_splits
from mempi.types import SPLITS

__all__ = ["Scene", "SplitSuite", "TextEnv", "hash_splits", "numbered_splits"]  # what a new environment starts from


class AnyText(spaces.Text):
    """The space of all strings. Gymnasium's Text holds a fixed alphabet; models and games write anything."""

    def __init__(self) -> None:
        super().__init__(max_length=64, min_length=0, charset=string.ascii_letters + " ")

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)


class Png(AnyText):
    """A PNG file's bytes; empty where no screenshot is taken."""

    def contains(self, x: Any) -> bool:
        return isinstance(x, bytes)

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        return b""


def split_of_number(number: int) -> str:
    """The split of a generated task, by its number.

    Of every twenty generated tasks five are for test and three for validation, and the first four cover all.
    """
    return "test" if number % 4 == 3 else "validation" if number % 20 in (2, 9, 16) else "train"


def require_steps(max_steps: int) -> None:
    """Refuses a step limit below 1."""
    require(max_steps > 0, f"env.max_steps must be above 0, not {max_steps}")


def require_count(option: str, count: int) -> None:
    """Refuses a number of generated tasks that is huge, or so small that a split would be empty."""
    require(4 <= count <= 100_000, f"env.{option} must be from 4 to 100,000, not {count}")


def numbered_splits(prefixes: Iterable[str], count: int) -> dict[str, list[str]]:
    """The ids `<prefix><number>` by split, with `count` of them for each prefix."""
    numbered = [(f"{prefix}{number}", split_of_number(number)) for prefix in prefixes for number in range(count)]
    return {split: [task_id for task_id, its in numbered if its == split] for split in SPLITS[:3]}


@dataclass(frozen=True)
class Scene:
    """What a `TextEnv` shows after a reset or an action. `won` or `lost` ends the episode."""

    text: str
    actions: Sequence[str] = ()
    reward: float = 0.0
    won: bool = False
    lost: bool = False
    understood: bool | None = None  # None: exactly the listed actions are
    error: bool = False
    feedback: str | None = None
    screenshot: bytes = b""
    looks_solved: bool | None = None  # where a check that the agent may see differs from the one that counts
    answer: str | None = None


class TextEnv(gymnasium.Env[dict[str, Any], str]):
    """The base of mempi's environments: write `begin` and `perform`, and it does Gymnasium's `reset` and `step`."""

    family = "text"
    shows_outcome = False  # the agent sees whether it has won

    def __init__(self, task_ids: Sequence[str], max_steps: int) -> None:
        self.action_space = AnyText()
        self.observation_space = spaces.Dict(
            goal=AnyText(), text=AnyText(), actions=spaces.Sequence(AnyText()), screenshot=Png()
        )
        self._task_ids = task_ids
        self._known = set(task_ids)
        self._max_steps = max_steps
        self._goal = ""
        self._steps_left = 0

    @abstractmethod
    def begin(self, task_id: str) -> tuple[str, Scene]:
        """Sets the task up, and returns its goal and the first scene."""

    @abstractmethod
    def perform(self, action: str) -> Scene:
        """Carries out one action, which may be any text, and returns the scene after it."""

    def time_up(self, last: Scene) -> Scene:
        """The last scene of an episode that ran out of steps."""
        return last

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Starts the task `options["task_id"]`, or a random one if none is given."""
        super().reset(seed=seed)
        task_id = (options or {}).get("task_id") or self._task_ids[int(self.np_random.integers(len(self._task_ids)))]
        require(task_id in self._known, f"there is no task {task_id!r}")
        self._goal, scene = self.begin(task_id)
        self._steps_left = self._max_steps
        return self._observe(scene), {"task_id": task_id, "family": self.family}

    def step(self, action: str) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        if not self._steps_left:
            raise gymnasium.error.ResetNeeded("the episode is over; call reset")
        scene = self.perform(action)
        if self._steps_left == 1 and not (scene.won or scene.lost):
            scene = self.time_up(scene)
        ended = scene.won or scene.lost
        self._steps_left = 0 if ended else self._steps_left - 1
        told = {"success": scene.won, "understood": scene.understood, "error": scene.error, "feedback": scene.feedback}
        told |= {"looks_solved": scene.won if ended and self.shows_outcome else scene.looks_solved}
        told |= {"answer": scene.answer}
        info = {name: value for name, value in told.items() if value is not None}
        return self._observe(scene), scene.reward, ended, not ended and not self._steps_left, info

    def _observe(self, scene: Scene) -> dict[str, Any]:
        return {"goal": self._goal, "text": scene.text, "actions": tuple(scene.actions), "screenshot": scene.screenshot}
