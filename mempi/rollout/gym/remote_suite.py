"""A suite whose environments live in worker processes, under this interpreter or another."""

import json
import logging
import os
import selectors
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec
from threading import Lock
from typing import Any, Protocol

from mempi.errors import MempiError, require
from mempi.rollout.faults import FaultError
from mempi.rollout.gym import env_worker
from mempi.rollout.suite import BaseSuite
from mempi.utils.supervisor import SupervisedProcess

log = logging.getLogger(__name__)

# Browsers and planners leak, so a worker is replaced after this many episodes.
EPISODES_PER_WORKER = 200
OPEN_SECONDS = 600.0
CLOSE_SECONDS = 10.0


class WorkerError(FaultError):
    """A worker raised, died or hung."""


def value_of_reply(status: Any, value: Any) -> Any:
    """What a worker answered, or its error raised. `status` is "value", "refusal" or a kind of fault."""
    if status == "value":
        return value
    raise MempiError(value) if status == "refusal" else WorkerError(value, status)


class AnyWorker(Protocol):
    """A `Worker`, on this machine or another."""

    def call(self, timeout: float, *message: object) -> Any: ...

    def stop(self) -> None: ...


class Worker:
    """A process that runs `env_worker`, under the interpreter `python`, or this one if that is None."""

    def __init__(self, python: str | None) -> None:
        specs = [find_spec(name) for name in ("mempi", "mempi_envs")]
        setup = json.dumps([{spec.name: spec.origin for spec in specs if spec}, [] if python else sys.path])
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._busy = Lock()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        stderr = None if os.environ.get("HYDRA_FULL_ERROR") else self._log
        self._supervisor = SupervisedProcess(
            [python or sys.executable, env_worker.__file__, setup], stderr=stderr, **pipes
        )

    def call(self, timeout: float, *message: object) -> Any:
        """Calls a method of the worker's `Host`: `message` is its name, then its arguments.

        A worker that does not answer in `timeout` seconds is stopped.
        """
        process = self._supervisor.process
        assert process.stdin
        with self._busy:
            with suppress(BrokenPipeError):  # its death shows, with the cause, in the reading
                process.stdin.write(env_worker.encode(message))
                process.stdin.flush()
            return value_of_reply(*env_worker.decode(self._read_line(timeout)))

    def stop(self) -> None:
        """Ends the process, letting an idle one tidy up first. Stopping a busy one ends the call that waits on it."""
        if not self._busy.locked():
            with suppress(Exception):
                self.call(CLOSE_SECONDS, "close")
        self._supervisor.stop()
        with self._busy:
            for file in (self._supervisor.process.stdin, self._supervisor.process.stdout, self._log):
                with suppress(OSError):
                    file and file.close()

    def _read_line(self, timeout: float) -> bytes:
        output = self._supervisor.process.stdout
        line = bytearray()
        deadline = time.monotonic() + timeout
        assert output
        with selectors.DefaultSelector() as selector:
            selector.register(output, selectors.EVENT_READ)
            while not line.endswith(b"\n"):
                if not selector.select(max(deadline - time.monotonic(), 0)):
                    self._supervisor.stop()
                    raise WorkerError(f"no answer in {timeout:g} s (env.timeout)", "timeout")
                if not (chunk := os.read(output.fileno(), 2**20)):
                    raise WorkerError(f"the worker died{self._last_words()}")
                line += chunk
        return bytes(line)

    def _last_words(self) -> str:
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 500, 0))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return f"; it last said: {lines[-1]}" if lines else ""


class RemoteSuite(BaseSuite):
    """A proxy for a suite whose environments each run in a process, up to `workers` at once.

    `spec` is the suite's `_target_` and options. `timeout` bounds each reset and each step.
    """

    def __init__(self, spec: Mapping[str, Any], workers: int, python: str | None = None, timeout: float = 120) -> None:
        self.spec = spec
        self.workers = workers
        self.timeout = timeout
        self.python = shutil.which(os.path.expanduser(python)) if python else None  # noqa: PTH111
        require(self.python or not python, f"env.python={python} is not a program")
        self._task_worker: AnyWorker | None = None  # answers questions about the tasks, and plays none
        try:
            found = self._open()
        except WorkerError as error:
            raise MempiError(f"cannot open {spec['_target_']} under {python or sys.executable}: {error}") from error
        for warning in found["warnings"]:
            log.warning("%s", warning)
        vars(self).update(found["flags"])
        for method in found["methods"]:
            ask = partial(self._ask, method)
            setattr(self, method, ask if method == "measure" else cache(ask))
        self._task_ids = cache(partial(self._ask, "task_ids"))

    def task_ids(self, split: str) -> list[str]:
        return list(self._task_ids(split))

    def make_env(self) -> Any:
        return RemoteEnv(self)

    def start_worker(self, plays: bool = True) -> AnyWorker:
        """A new worker: one that `plays` episodes, or the one that answers questions about the tasks."""
        return Worker(self.python)

    def close(self) -> None:
        """Stops the worker that answers questions about the tasks. A later question starts another."""
        if self._task_worker:
            self._task_worker.stop()
            self._task_worker = None

    def _open(self) -> Any:
        self._task_worker = self.start_worker(plays=False)
        try:
            return self._task_worker.call(OPEN_SECONDS, "open", self.spec)
        except BaseException:
            self.close()
            raise

    def _ask(self, method: str, *arguments: Any) -> Any:
        for _ in range(2):
            try:
                if not self._task_worker:
                    self._open()
                assert self._task_worker
                return self._task_worker.call(OPEN_SECONDS, "ask", method, *arguments)
            except WorkerError as error:
                self.close()
                cause = error
        raise MempiError(f"{self.name}: {method}({', '.join(map(str, arguments))}) failed: {cause}")


class RemoteEnv:
    """A proxy for one environment in a worker process of its own."""

    def __init__(self, suite: RemoteSuite) -> None:
        self._suite = suite
        self._worker = suite.start_worker()
        self._episodes = 0
        self._closed = False
        self._swapping = Lock()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Starts an episode, in a fresh worker if this one has played `EPISODES_PER_WORKER`."""
        with self._swapping:
            if self._episodes == EPISODES_PER_WORKER and not self._closed:
                self._worker.stop()
                self._worker = self._suite.start_worker()
                self._episodes = 0
        if not self._episodes:
            self._worker.call(OPEN_SECONDS, "open", self._suite.spec)
        self._episodes += 1
        return self._worker.call(self._suite.timeout, "reset", seed, options)

    def step(self, action: str) -> Any:
        """Gymnasium's five results, or a WorkerError if the worker crashes or runs past the suite's timeout."""
        return self._worker.call(self._suite.timeout, "step", action)

    def leave(self) -> Any:
        """Ends the episode of an environment on a replica, and returns the sites that it may have changed."""
        return self._worker.call(self._suite.timeout, "leave")

    def close(self) -> None:
        """Stops the worker. Another thread may call it to interrupt a step."""
        with self._swapping:
            self._closed = True
            self._worker.stop()
