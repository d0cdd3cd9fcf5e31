"""Runs a command so that nothing it starts outlives it, or outlives the process that asked for it.

Run as a program, this file is the supervisor: a small process between the two. It adopts the command's orphans, and
waits for the command to end or for a pipe from its owner to close, which even SIGKILL brings about. Then it kills all
its descendants, removes their temporary folder, and exits with the command's status.
"""

import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import psutil

PR_SET_CHILD_SUBREAPER = 36
POLL_SECONDS = 0.2


class SupervisedProcess:
    """Starts a command under a supervisor, with a temporary folder of its own as TMPDIR. `options` go to Popen."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self.folder = tempfile.mkdtemp(prefix="mempi-")
        watched, lifeline = os.pipe()
        self._lifeline = os.fdopen(lifeline, "wb")
        try:
            # In a session of its own, so that Ctrl-C reaches the owner alone.
            supervisor = [sys.executable, "-P", __file__, str(watched), self.folder, *command]
            self.process = subprocess.Popen(supervisor, pass_fds=[watched], start_new_session=True, **options)
        finally:
            os.close(watched)

    def stop(self) -> None:
        """Kills the command and all that it started, and removes its temporary folder. It may be called twice."""
        if self._lifeline.closed:
            return
        self._lifeline.close()
        if self.process.wait() < 0:  # the supervisor itself was killed
            with suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)
            shutil.rmtree(self.folder, ignore_errors=True)


def _supervise(lifeline: int, folder: str, command: Sequence[str]) -> int:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        child = subprocess.Popen(command, env={**os.environ, "TMPDIR": folder})
        while not select.select([lifeline], [], [], POLL_SECONDS)[0]:
            if (status := _reap().get(child.pid)) is not None:
                return status if status >= 0 else 128 - status  # as a shell reports a signal
        return 0
    finally:
        while descendants := psutil.Process().children(recursive=True):
            for process in descendants:
                with suppress(psutil.Error):
                    process.kill()
            _reap()
        shutil.rmtree(folder, ignore_errors=True)


def _reap() -> dict[int, int]:
    """The exit status of each child that has ended."""
    ended = {}
    with suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = os.waitstatus_to_exitcode(found[1])
    return ended


if __name__ == "__main__":
    sys.exit(_supervise(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
