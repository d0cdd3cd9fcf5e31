"""A user's own Gymnasium environment as a suite."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

import gymnasium

from mempi.errors import MempiError, first_line, require
from mempi.utils.imports import locate
from mempi.utils.seeding import derive_seed
from mempi_envs.base import SplitSuite, hash_splits, numbered_splits, require_steps


class GymSuite(SplitSuite):
    """Wraps the environment `id`, a registered name or an import path, made with the keywords in `options`.

    Its tasks are the environment's `task_ids` if it has them, and otherwise the seeds from 0 up to `tasks`.
    """

    def __init__(
        self,
        id: str,
        options: Mapping[str, Any] | None = None,
        tasks: int = 100,
        max_steps: int = 50,
        deterministic: bool = False,
    ) -> None:
        require(4 <= tasks <= 1_000_000, f"env.tasks must be from 4 to 1,000,000, not {tasks}")
        require_steps(max_steps)
        self._max_steps = max_steps
        self._id = id
        self._options = dict(options or {})
        self.deterministic = deterministic
        self.name = id.replace(":", ".").replace("/", ".").split(".")[-1]
        with closing(self._make()) as env:
            listed = getattr(env.unwrapped, "task_ids", None)
        self._seeded = listed is None
        super().__init__(numbered_splits([""], tasks) if listed is None else hash_splits(map(str, listed)))

    def make_env(self) -> gymnasium.Env[Any, Any]:
        return _Adapter(gymnasium.wrappers.TimeLimit(self._make(), self._max_steps), self._seeded)

    def _make(self) -> gymnasium.Env[Any, Any]:
        module, _, name = self._id.rpartition(":")
        if module:
            locate("env.id", module)  # importing it may be what registers the name
        try:
            known = name in gymnasium.registry
            env = gymnasium.make(name, **self._options) if known else locate("env.id", self._id)(**self._options)
        except TypeError as error:
            raise MempiError(f"cannot make env.id={self._id} with env.options: {first_line(error)}") from error
        require(isinstance(env, gymnasium.Env), f"env.id={self._id} is not a gymnasium.Env")
        return env


class _Adapter(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any], seeded: bool) -> None:
        super().__init__(env)
        self._seeded = seeded
        self._goal = ""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        # A task is the same whatever the run's seed, or the splits would differ from run to run.
        task_id = (options or {})["task_id"]
        if self._seeded:
            seen, info = self.env.reset(seed=int(task_id))
        else:
            seen, info = self.env.reset(seed=derive_seed(task_id), options=options)
        shown = _shown(seen)
        self._goal = str(shown.get("goal") or info.get("goal") or shown["text"])
        return {**shown, "goal": self._goal}, info

    def step(self, action: str) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        seen, reward, terminated, truncated, info = self.env.step(action)
        return {**_shown(seen), "goal": self._goal}, reward, terminated, truncated, info


def _shown(seen: object) -> Mapping[str, Any]:
    shown = {"text": seen} if isinstance(seen, str) else seen
    if not (isinstance(shown, Mapping) and isinstance(shown.get("text"), str)):
        raise MempiError(f"an observation must be a string, or a dict with a 'text' string, not {seen!r:.80}")
    return shown
