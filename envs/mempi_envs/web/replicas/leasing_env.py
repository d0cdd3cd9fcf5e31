"""The environment that the driver sees: each of its episodes is played on whichever replica is clean first."""

from concurrent.futures import Future
from threading import Lock
from typing import Any

from mempi.rollout.gym.remote_suite import WorkerError
from mempi_envs.web.replicas.pool import ReplicaPool
from mempi_envs.web.replicas.replica import Replica


class LeasingEnv:
    """Holds a replica from `reset` until `end_lease`, the next `reset`, or `close`."""

    def __init__(self, pool: ReplicaPool) -> None:
        self._pool = pool
        self._lease: Future[Replica] | None = None
        self._env: Any = None
        self._closed = False
        self._lock = Lock()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Waits for a clean replica, and starts the episode in its worker."""
        self.end_lease()
        with self._lock:
            self._require_open()
            lease = self._lease = self._pool.request()
        replica = lease.result()
        with self._lock:
            self._require_open()  # or the replica may be another episode's by now
            self._env = replica.env()
        others = [each.deployment for each in self._pool.replicas if each is not replica]
        place = {
            "name": replica.deployment.name,
            "addresses": replica.deployment.addresses,
            "others": {each.name: each.own for each in others},
        }
        return self._env.reset(seed=seed, options={**(options or {}), "replica": place})

    def step(self, action: str) -> Any:
        """Gymnasium's five results."""
        with self._lock:
            if self._lease is None:
                raise WorkerError("the episode is over; call reset")
        return self._env.step(action)

    def end_lease(self) -> None:
        """The episode is over: its replica is restored in the background."""
        with self._lock:
            if replica := self._let_go():
                self._pool.give_back(replica)

    def close(self) -> None:
        """Abandons the episode, if there is one. Another thread may call it to interrupt a wait or a step."""
        with self._lock:
            self._closed = True
            if replica := self._let_go():
                try:
                    replica.stop_worker()  # first, so that its browser cannot act after the reset
                finally:
                    self._pool.give_back(replica, interrupted=True)

    def _let_go(self) -> Replica | None:
        lease = self._lease
        self._lease = None
        if lease is None or lease.cancel() or lease.exception():
            return None
        return lease.result()

    def _require_open(self) -> None:
        if self._closed:
            raise WorkerError("the environment was closed")
