"""One node of the cluster, as the run sees it."""

import logging
import math
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from threading import Lock
from typing import Any

from mempi.errors import NodeLostError
from mempi.rollout.gym.remote_suite import CLOSE_SECONDS, value_of_reply
from mempi.rollout.ray.node_host import NodeHost

log = logging.getLogger(__name__)

# A node that is this much later than its worker's own time-out counts as lost.
GRACE_SECONDS = 60.0
MAX_CALLS_AT_ONCE = 10_000
# When its driver dies, Ray would kill the actor's children. They are the supervisors, which have yet to tidy up.
ACTOR_VARIABLES = {"RAY_kill_child_processes_on_worker_exit": "0"}


class Node:
    """A handle on the node's `NodeHost`. Once it is lost or closed, it never calls Ray again."""

    def __init__(self, node_id: str, address: str) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self.workers: set[str] = set()
        self.lost_at = -math.inf
        self._address = address
        self._gone: Future[str] = Future()  # the cause
        self._lock = Lock()
        self._actor = (
            ray.remote(NodeHost)
            .options(
                num_cpus=0,
                max_concurrency=MAX_CALLS_AT_ONCE,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
                runtime_env={"env_vars": ACTOR_VARIABLES},
            )
            .remote()
        )

    @property
    def is_gone(self) -> bool:
        """Whether it has been lost or closed."""
        return self._gone.done()

    def ask(self, seconds: float, method: str, *arguments: object) -> Any:
        """Calls a method of the `NodeHost` that takes at most `seconds`. Raises as a worker does, or NodeLostError."""
        with self._lock:
            if self.is_gone:
                raise NodeLostError(self._gone.result())
            answer = getattr(self._actor, method).remote(*arguments).future()
        # Not `ray.get`, in which a thread could still be waiting when Ray is shut down.
        wait([answer, self._gone], seconds + GRACE_SECONDS, FIRST_COMPLETED)
        if not answer.done():
            self._lose(f"no answer in {seconds + GRACE_SECONDS:g} s")
        elif error := answer.exception():
            self._lose(str(error).strip().rpartition("\n")[2][:200])
        if self.is_gone:
            raise NodeLostError(self._gone.result())
        return value_of_reply(*answer.result())

    def close(self) -> None:
        """Ends the node's workers, and then its actor."""
        with suppress(NodeLostError):
            self.ask(CLOSE_SECONDS, "close")
        self._end("the run has ended")

    def _lose(self, cause: str) -> None:
        if self._end(f"Ray node {self._address}: {cause}"):
            self.lost_at = time.monotonic()
            log.warning("lost the Ray node %s, with %d workers: %s", self._address, len(self.workers), cause)

    def _end(self, cause: str) -> bool:
        """False if it had ended before."""
        import ray

        with self._lock:
            if self.is_gone:
                return False
            self._gone.set_result(cause)
            ray.kill(self._actor)  # a node that was only cut off must not go on playing
            return True
