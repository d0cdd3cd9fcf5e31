"""`env=function`: a Python function plays each episode."""

import inspect
import logging
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from mempi.errors import MempiError, require
from mempi.rollout.own_loop.base import OwnLoopRollout
from mempi.rollout.ray.calls import RayCalls
from mempi.rollout.ray.cluster import Cluster
from mempi.rollout.timed_call import start_call
from mempi.types import RolloutFunction, Task
from mempi.utils.background import DaemonThreads
from mempi.utils.imports import locate

log = logging.getLogger(__name__)


class FunctionRollout(OwnLoopRollout):
    """`run` is a `RolloutFunction`, or its name as `module:function`. Other options are `OwnLoopRollout`'s.

    An async function runs on an event loop of mempi's own, so the caller may have one too. A plain one runs in
    threads, or with `concurrency=0` in the caller's thread. With a `cluster`, either runs in worker processes there.
    """

    forwards_to = OwnLoopRollout
    option = "env.run"

    def __init__(self, run: RolloutFunction | str, cluster: Cluster | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._run: Callable[..., Any] = locate("env.run", run) if isinstance(run, str) else run
        require(callable(self._run), f"env.run must be a function, not {self._run!r:.60}")
        signature = inspect.signature(self._run)
        self._declared = {"seed", "temperature"} & set(signature.parameters)
        try:
            signature.bind("task", "hint", **dict.fromkeys(self._declared))
        except TypeError as error:
            raise MempiError(f"env.run must take (task, hint), and may take seed and temperature: {error}") from error
        self._threads = DaemonThreads()
        self._on_ray = RayCalls(cluster, self.option, run, self._timeout) if cluster else None
        self._threaded = not cluster and self.concurrency > 0 and not inspect.iscoroutinefunction(self._run)
        if self._threaded and self.concurrency > 1:
            log.info(
                "your function is called from up to %d threads; if it is not thread-safe, give env.concurrency=0",
                self.concurrency,
            )

    def call(self, task: Task, hint: str | None, seed: int, temperature: float) -> "Future[Any]":
        offered = {"seed": seed, "temperature": temperature}
        declared = {name: offered[name] for name in self._declared}
        if self._on_ray:
            return self._on_ray.submit(task, hint, **declared)
        return start_call(partial(self._run, task, hint, **declared), self._threads if self._threaded else None)

    def close(self) -> None:
        self._threads.close()
        if self._on_ray:
            self._on_ray.close()
