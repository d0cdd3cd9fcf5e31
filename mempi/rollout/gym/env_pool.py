"""Lends environments to episodes, and reuses them."""

import math
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from mempi.rollout.gym.step_cache import StepCache, StepCachingEnv
from mempi.rollout.mixture import route
from mempi.types import Suite

T = TypeVar("T")


class EnvPool:
    """The environments of a suite, or of each part of a mixture, made as they are needed.

    A suite with `workers` has that many environments, each called from a thread. Others are called in place.
    """

    def __init__(self, suite: Suite, threads: int) -> None:
        self._suite = suite
        self._threads = ThreadPoolExecutor(threads, "mempi-env")
        self._idle: dict[Any, list[Any]] = defaultdict(list)
        self._lent: dict[Any, list[Any]] = defaultdict(list)
        self._steps: dict[Any, StepCache] = defaultdict(StepCache)

    def has_room(self, task_id: str) -> bool:
        """Whether the task's suite can lend another environment without going over its `workers`."""
        part, _ = route(self._suite, task_id)
        return len(self._lent[part]) < getattr(part, "workers", math.inf)

    def lend(self, task_id: str) -> Any:
        """An idle or new environment for the task, not yet reset. Ask `has_room` first."""
        part, _ = route(self._suite, task_id)
        self._lent[part].append(self._idle[part].pop() if self._idle[part] else self._make(part))
        return self._lent[part][-1]

    def take_back(self, task_id: str, env: Any, *, broken: bool = False) -> None:
        """Keeps a lent environment for reuse, or closes it if it is `broken`."""
        part, _ = route(self._suite, task_id)
        self._lent[part].remove(env)
        if broken:
            _close(env)
            return
        if hasattr(env, "end_lease"):  # it holds a replica, whose reset need not wait for the next episode
            env.end_lease()
        self._idle[part].append(env)

    def submit(self, task_id: str, call: Callable[[], T]) -> "Future[T]":
        """Runs a call to the task's environment: in a thread if its suite has `workers`, and otherwise at once."""
        if hasattr(route(self._suite, task_id)[0], "workers"):
            return self._threads.submit(call)
        future: Future[T] = Future()
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)
        return future

    def recall(self) -> None:
        """Closes what is lent out, which also frees the threads that wait on it."""
        for envs in self._lent.values():
            while envs:
                _close(envs.pop())

    def close(self) -> None:
        """Closes every environment, lent or idle, and stops the threads."""
        self.recall()
        for envs in self._idle.values():
            while envs:
                _close(envs.pop())
        self._threads.shutdown(cancel_futures=True)

    def _make(self, part: Any) -> Any:
        caches_steps = part.deterministic and getattr(part, "remember_steps", False)
        return StepCachingEnv(part.make_env(), self._steps[part]) if caches_steps else part.make_env()


def _close(env: Any) -> None:
    with suppress(Exception):
        env.close()
