"""A user's own Gymnasium environment as a suite."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import gymnasium

from mempi.errors import MempiError, first_line, require
from mempi.rollout.gym.step_result import outline, read_reward
from mempi.utils.imports import locate
from mempi.utils.seeding import derive_seed
from mempi_envs import gem_games
from mempi_envs.base import SplitSuite, hash_splits, numbered_splits, require_steps

RESET_RESULTS = ("observation", "info")
STEP_RESULTS = ("observation", "reward", "terminated", "truncated", "info")


class GymSuite(SplitSuite):
    """Wraps the environment `id`, a registered name, an import path or `gem:` and a GEM id, made with `options`.

    It needs Gymnasium's `reset` and `step`, but not its base class. Its tasks are its `task_ids` if it has them, and
    otherwise the seeds from 0 up to `tasks`. Where its `info` does not state success, a total reward of at least
    `success_reward` is one.
    """

    def __init__(
        self,
        id: str,
        options: Mapping[str, Any] | None = None,
        tasks: int = 100,
        max_steps: int = 50,
        deterministic: bool = False,
        success_reward: float | None = None,
    ) -> None:
        require(4 <= tasks <= 1_000_000, f"env.tasks must be from 4 to 1,000,000, not {tasks}")
        require(math.isfinite(success_reward or 0), f"env.success_reward must be a finite number, not {success_reward}")
        require_steps(max_steps)
        self._max_steps = max_steps
        self._success_reward = success_reward
        self._id = id
        self._options = dict(options or {})
        self.deterministic = deterministic
        self.name = id.replace(":", ".").replace("/", ".").split(".")[-1]
        env = self._make()
        try:
            listed = getattr(getattr(env, "unwrapped", env), "task_ids", None)
            self._seeded = listed is None
            self._check_reset(env)
        finally:
            _close(env)
        super().__init__(numbered_splits([""], tasks) if listed is None else hash_splits(map(str, listed)))

    def make_env(self) -> gymnasium.Env[Any, Any]:
        adapter = _Adapter(self._make(), self._seeded, self._success_reward)
        return gymnasium.wrappers.TimeLimit(adapter, self._max_steps)

    def _make(self) -> Any:
        if self._id.startswith(gem_games.PREFIX):
            return gem_games.GemGame(self._id.removeprefix(gem_games.PREFIX), **self._options)
        module, _, name = self._id.rpartition(":")
        if module:
            locate("env.id", module)  # importing it may be what registers the name
        try:
            known = name in gymnasium.registry
            env = gymnasium.make(name, **self._options) if known else locate("env.id", self._id)(**self._options)
        except TypeError as error:
            raise MempiError(f"cannot make env.id={self._id} with env.options: {first_line(error)}") from error
        for method in ("reset", "step"):
            has_it = callable(getattr(env, method, None))
            require(has_it, f"env.id={self._id} is not a Gymnasium environment: it has no {method} method")
        return env

    def _check_reset(self, env: Any) -> None:
        keywords = ["seed"] if self._seeded else ["seed", "options"]
        try:
            inspect.signature(env.reset).bind(**dict.fromkeys(keywords))
        except TypeError as error:
            wanted = " and ".join(keywords)
            raise MempiError(f"the reset of env.id={self._id} must take {wanted}, to be told the task") from error


class _Adapter(gymnasium.Env[Any, Any]):
    """Chooses the task, and gives observations the form that the Gymnasium loop reads."""

    def __init__(self, env: Any, seeded: bool, success_reward: float | None) -> None:
        self._env = env
        self._seeded = seeded
        self._success_reward = success_reward
        self._goal = ""
        self._score = 0.0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        # A task is the same whatever the run's seed, or the splits would differ from run to run.
        task_id = (options or {})["task_id"]
        chosen = {"seed": int(task_id)} if self._seeded else {"seed": derive_seed(task_id), "options": options}
        seen, info = _checked("reset", self._env.reset(**chosen), RESET_RESULTS)
        shown = _shown(seen)
        self._goal = str(shown.get("goal") or info.get("goal") or shown["text"])
        self._score = 0.0
        return {**shown, "goal": self._goal}, dict(info)

    def step(self, action: str) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        seen, reward, terminated, truncated, info = _checked("step", self._env.step(action), STEP_RESULTS)
        reward = read_reward(reward)
        self._score += reward
        if self._success_reward is not None:
            # Ten rewards of 0.1 add up to a little under 1, and more so in float32.
            reached = self._score >= self._success_reward or math.isclose(
                self._score, self._success_reward, rel_tol=1e-6
            )
            info = {"success": reached, **info}
        return {**_shown(seen), "goal": self._goal}, reward, terminated, truncated, dict(info)

    def close(self) -> None:
        _close(self._env)


def _close(env: Any) -> None:
    if hasattr(env, "close"):
        env.close()


def _checked(method: str, returned: Any, names: tuple[str, ...]) -> Any:
    """What `reset` or `step` returned, if it has Gymnasium's form. The older Gym's has one result fewer."""
    if not (isinstance(returned, tuple | list) and len(returned) == len(names)):
        raise MempiError(f"the environment's {method} must return ({', '.join(names)}), not {outline(returned)}")
    if not isinstance(returned[-1], Mapping):
        raise MempiError(f"the info from the environment's {method} must be a dict, not {outline(returned[-1])}")
    return returned


def _shown(seen: object) -> Mapping[str, Any]:
    shown = {"text": seen} if isinstance(seen, str) else seen
    if not (isinstance(shown, Mapping) and "text" in shown):
        raise MempiError(f"an observation must be a string, or a dict with a 'text' string, not {outline(seen)}")
    if not isinstance(shown["text"], str):
        raise MempiError(f"an observation's 'text' must be a string, not {outline(shown['text'])}")
    return shown
