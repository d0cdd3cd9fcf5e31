"""Places workers on the nodes of a Ray cluster."""

import logging
import time
from contextlib import ExitStack
from threading import Event, Lock

from mempi.errors import require, require_extra
from mempi.rollout.gym.remote_suite import WorkerError
from mempi.rollout.ray.connection import connected, is_connected
from mempi.rollout.ray.node import Node

log = logging.getLogger(__name__)

WAIT_SECONDS = 300.0  # for a node with CPUs to join
POLL_SECONDS = 0.5
# Ray lists a dead node as alive until it has missed several health checks.
SHUN_SECONDS = 120.0


class Cluster:
    """The cluster at `address`, or the one that the caller has connected to, or else a Ray on this machine.

    The last is started for the first worker, so a rank that plays no episodes starts none.
    """

    def __init__(self, address: str | None = None) -> None:
        require_extra("ray", "ray")
        self.is_local = not address and not is_connected()
        self._nodes: dict[str, Node] = {}
        self._lock = Lock()
        self._stack = ExitStack()
        self._closed = False
        self._connected = not self.is_local
        self._said_waiting = False
        if self._connected:
            self._stack.enter_context(connected(address))

    def place(self, name: str, stopped: Event) -> Node:
        """Books a worker on the node with the fewest for each CPU. If there is none, it waits until `stopped`."""
        deadline = time.monotonic() + WAIT_SECONDS
        while True:
            with self._lock:
                if self._closed or stopped.is_set():
                    raise WorkerError("the worker was stopped")
                if node := self._least_busy():
                    node.workers.add(name)
                    self._said_waiting = False
                    return node
                if not self._said_waiting:
                    log.warning("the Ray cluster has no node with CPUs; waiting %g s for one", WAIT_SECONDS)
                    self._said_waiting = True
            require(
                time.monotonic() < deadline,
                "the Ray cluster has no node with CPUs. Add one with `ray start --address=…`, and the same command "
                "goes on from what is saved",
            )
            stopped.wait(POLL_SECONDS)

    def close(self) -> None:
        """Ends every worker, and disconnects. A Ray that was started here is stopped."""
        with self._lock, self._stack:
            self._closed = True
            for node in self._nodes.values():
                node.close()

    def _least_busy(self) -> Node | None:
        import ray

        if not self._connected:
            self._stack.enter_context(connected(None))
            self._connected = True
        listed = {each["NodeID"]: each for each in ray.nodes() if each["Alive"] and each["Resources"].get("CPU")}
        if not listed:
            return None
        chosen = min(listed, key=lambda node_id: self._load(node_id, listed[node_id]["Resources"]["CPU"]))
        if chosen not in self._nodes or self._nodes[chosen].is_gone:  # only its actor may have died
            self._nodes[chosen] = Node(chosen, listed[chosen]["NodeManagerAddress"])
        return self._nodes[chosen]

    def _load(self, node_id: str, cpus: float) -> tuple[float, float]:
        """For how much longer the node is shunned, and its workers for each CPU if it gets one more."""
        node = self._nodes.get(node_id)
        shunned = max(node.lost_at + SHUN_SECONDS - time.monotonic(), 0) if node else 0
        workers = len(node.workers) if node and not node.is_gone else 0
        return shunned, (workers + 1) / cpus
