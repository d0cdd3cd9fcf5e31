"""A worker process on a node of the cluster."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any
from uuid import uuid4

from mempi.errors import MempiError, NodeLostError
from mempi.rollout.gym import env_worker
from mempi.rollout.gym.remote_suite import CLOSE_SECONDS, OPEN_SECONDS, WorkerError
from mempi.rollout.ray.cluster import Cluster
from mempi.rollout.ray.node import Node

MAX_MOVES = 8
REPEATABLE = ("open", "ask", "reset")  # the calls that need nothing of an episode under way


class RayWorker:
    """Stands in for a `Worker`. It is placed at its first call, and moves if its node is lost between two episodes."""

    def __init__(self, cluster: Cluster, python: str | None = None) -> None:
        self._cluster = cluster
        self._python = python
        self._name = uuid4().hex
        self._node: Node | None = None
        self._opening: tuple[object, ...] = ()  # the `open` call, which a new process needs again
        self._stopped = Event()

    def call(self, timeout: float, *message: object) -> Any:
        """As `Worker.call`. If the node is lost, a `REPEATABLE` call is made again on another."""
        if message[0] not in REPEATABLE:
            return self._send(timeout, message)
        value = self._on_a_live_node(partial(self._send, timeout, message))
        if message[0] == "open":
            self._opening = message
        return value

    def wait_for_a_node(self) -> None:
        """Returns once the process runs on a live node. Call it before `call_once`."""
        self._on_a_live_node(lambda: None)

    def call_once(self, timeout: float, *message: object) -> Any:
        """For a call that plays a whole episode: losing the node during it raises NodeLostError."""
        return self._send(timeout, message)

    def stop(self) -> None:
        """As `Worker.stop`."""
        self._stopped.set()
        if node := self._node:
            with suppress(NodeLostError, WorkerError):
                node.ask(CLOSE_SECONDS, "stop", self._name)
            node.workers.discard(self._name)

    def _on_a_live_node(self, call: Callable[[], Any]) -> Any:
        for _ in range(MAX_MOVES):
            try:
                self._settle()
                return call()
            except NodeLostError as error:
                cause = error
        raise MempiError(f"no worker stays up on the Ray cluster ({cause}). Every node needs the same install of mempi")

    def _settle(self) -> None:
        """Starts the process, unless it is running on a live node."""
        if self._node and not self._node.is_gone:
            return
        self._node = self._cluster.place(self._name, self._stopped)
        self._node.ask(OPEN_SECONDS, "start", self._name, self._python, str(Path.cwd()), sys.path)
        if self._stopped.is_set():  # while it was starting
            self.stop()
        elif self._opening:
            self._send(OPEN_SECONDS, self._opening)

    def _send(self, timeout: float, message: tuple[object, ...]) -> Any:
        assert self._node
        return self._node.ask(timeout, "call", self._name, timeout, env_worker.encode(message))
