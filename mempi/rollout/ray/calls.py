"""Whole episodes on the cluster: each call of a user's function or command gets a reused worker to itself."""

import pickle
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import Any

from mempi.rollout.gym.remote_suite import EPISODES_PER_WORKER, OPEN_SECONDS
from mempi.rollout.ray.call_host import CallHost
from mempi.rollout.ray.cluster import Cluster
from mempi.rollout.ray.pickling import pickled
from mempi.rollout.ray.worker import RayWorker
from mempi.rollout.timed_call import Raised, queued
from mempi.types import FaultKind
from mempi.utils.background import DaemonThreads


@dataclass(frozen=True, eq=False)
class _Turn:
    """One use of a worker."""

    worker: RayWorker
    played: int = 0  # before this one


class RayCalls:
    """Calls `function`, which may be given by name, on the cluster. Its workers end when the cluster is closed."""

    def __init__(self, cluster: Cluster, option: str, function: Callable[..., Any] | str, timeout: float) -> None:
        advice = "create clients and locks inside your function, or define it in a module"
        sent = pickled(function, option, advice)
        self._spec = {"_target_": f"{CallHost.__module__}.{CallHost.__name__}", "function": sent, "option": option}
        self._cluster = cluster
        self._timeout = timeout
        self._threads = DaemonThreads()
        self._idle: list[_Turn] = []
        self._busy: set[_Turn] = set()
        self._lock = Lock()

    def submit(self, *arguments: Any, **keywords: Any) -> "Future[Any]":
        """The future gives what was returned, or `Raised`. Cancelling it kills the worker and all that it started."""
        request = pickled((arguments, keywords), "a task's data", "keep only plain values in it")
        with self._lock:
            turn = self._idle.pop() if self._idle else _Turn(RayWorker(self._cluster))
            self._busy.add(turn)
            future = self._threads.submit(partial(self._run, turn, request, queued(has_a_limit=True)))
        future.add_done_callback(lambda _: self._give_back(turn, reusable=False))
        return future

    def close(self) -> None:
        """Each thread ends once its call has."""
        self._threads.close()

    def _run(self, turn: _Turn, request: bytes, begin: Callable[[], None]) -> Any:
        try:
            if not turn.played:
                turn.worker.call(OPEN_SECONDS, "open", self._spec)
            turn.worker.wait_for_a_node()
            begin()
            reply = turn.worker.call_once(self._timeout, "ask", "play", request)
            # Before the future is done, so that the next episode finds this worker idle.
            self._give_back(turn, reusable=turn.played + 1 < EPISODES_PER_WORKER)
            if "returned" in reply:
                return pickle.loads(reply["returned"])
            return Raised(_error_like(reply["raised"], reply["fault_kind"]))
        except Exception as error:
            return Raised(error)

    def _give_back(self, turn: _Turn, reusable: bool) -> None:
        """Only the first call for a turn counts."""
        with self._lock:
            if turn not in self._busy:
                return
            self._busy.remove(turn)
            if reusable:
                self._idle.append(_Turn(turn.worker, turn.played + 1))
            else:
                self._threads.submit(turn.worker.stop)


def _error_like(description: str, fault_kind: FaultKind) -> Exception:
    """An error that `describe` puts as it put the original, whose class and frames stay on the node."""
    name, _, message = description.partition(": ")
    return type(name, (Exception,), {"fault_kind": fault_kind})(message)
