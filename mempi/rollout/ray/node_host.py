"""The actor on each node. It runs the same supervised workers as a local run does."""

import asyncio
import os
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from mempi.errors import MempiError, describe
from mempi.rollout.faults import fault_kind_of
from mempi.rollout.gym import env_worker
from mempi.rollout.gym.remote_suite import Worker, WorkerError
from mempi.utils.background import DaemonThreads

Reply = tuple[str, Any]  # as a worker's: "value", "refusal" or a kind of fault, and then the value or the cause


class NodeHost:
    """Holds one run's workers on one node, by name. Errors are returned, since Ray would wrap them in its own."""

    def __init__(self) -> None:
        self._workers: dict[str, Worker] = {}
        self._threads = DaemonThreads()

    async def start(self, name: str, python: str | None, folder: str, path: list[str]) -> Reply:
        """Starts a worker in the run's working `folder`, with the run's import `path`."""
        try:
            os.chdir(folder)
        except OSError as error:
            cause = f"the Ray node {socket.gethostname()} cannot enter {folder} ({error.strerror})"
            return "refusal", f"{cause}; the nodes must share the working folder"
        sys.path[:] = dict.fromkeys([*path, *sys.path])
        return _reply(lambda: self._workers.update({name: Worker(python)}))

    async def call(self, name: str, timeout: float, message: bytes) -> Reply:
        """`Worker.call`, with the message as `env_worker` encodes it."""
        if name not in self._workers:
            return "crash", "the worker was stopped"
        call = partial(self._workers[name].call, timeout, *env_worker.decode(message))
        return await self._threads.run(partial(_reply, call))

    async def stop(self, name: str) -> Reply:
        """Ends a worker and all that it started."""
        worker = self._workers.pop(name, None)
        return await self._threads.run(partial(_reply, worker.stop)) if worker else ("value", None)

    async def close(self) -> Reply:
        """Ends every worker."""
        await asyncio.gather(*map(self.stop, list(self._workers)))
        return "value", None


def _reply(call: Callable[[], Any]) -> Reply:
    try:
        return "value", call()
    except MempiError as error:
        return "refusal", str(error)
    except WorkerError as error:
        return error.fault_kind, str(error)
    except Exception as error:
        return fault_kind_of(error), describe(error)
