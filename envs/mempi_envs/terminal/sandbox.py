"""A fresh, closed-off shell for one episode. There is no fall-back to the host."""

import os
import secrets
import select
import shlex
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mempi.errors import MempiError, require

ENVIRONMENT = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/root",
    "USER": "root",
    "SHELL": "/bin/bash",
    "LANG": "C.UTF-8",
    "TERM": "dumb",
}
MAX_SCRIPT_BYTES = 100_000  # the kernel takes no argument much longer
GRACE_SECONDS = 15.0
UNPACK_SECONDS = 120.0


class SandboxError(Exception):
    """The sandbox died or stopped answering."""


@dataclass(frozen=True)
class Result:
    """What a command printed, and its exit status. `cut` says that the output went over the limit."""

    output: str
    status: int
    timed_out: bool = False
    cut: bool = False


@dataclass(frozen=True)
class Sandbox(ABC):
    """A kind of sandbox, and its limits."""

    command_seconds: float = 20.0
    memory_mib: int = 1024
    processes: int = 128
    disk_mib: int = 256
    output_chars: int = 4000

    def __post_init__(self) -> None:
        for name in ("command_seconds", "memory_mib", "processes", "disk_mib", "output_chars"):
            require(getattr(self, name) > 0, f"env.sandbox.{name} must be above 0")

    @abstractmethod
    def start(self) -> "Shell":
        """Starts a fresh sandbox, and returns its shell, which the caller must close."""

    def opened_to_programs(self) -> "Sandbox":
        """The same sandbox, for tasks that put programs in /usr/bin or ask apt-get for what is there already."""
        return self

    def shows(self, path: Path) -> bool:
        """Whether commands can read this path of the host."""
        return False

    def check(self) -> None:
        """Starts and closes one sandbox, to raise a MempiError before the run if that fails."""
        try:
            self.start().close()
        except SandboxError as error:
            raise MempiError(f"the sandbox does not start, and commands never run without one: {error}") from error


class Shell:
    """Talks to a bash inside the sandbox, which starts each command under `timeout`.

    Commands write to its standard error, and checks to its standard output, so a job that a command left in the
    background cannot add to what a check prints.
    """

    def __init__(self, process: "subprocess.Popen[bytes]", limits: Sandbox, setup: str = "") -> None:
        assert process.stdin and process.stdout and process.stderr
        self._process = process
        self._limits = limits
        self._input = process.stdin
        self._checks = process.stdout
        self._commands = process.stderr
        try:
            self._exchange(f"set -e\n{setup}\nset +e; exec 3>&1 4>&2 2>/dev/null", checking=False, seconds=60)
        except BaseException:
            self.close()
            raise

    def run(self, command: Sequence[str], *, checking: bool = False, seconds: float | None = None) -> Result:
        """Runs a program and its arguments for `seconds`, or a command's usual time. `checking` marks a grader's.

        A check's standard error is dropped; any other command's is part of its output.
        """
        seconds = seconds or self._limits.command_seconds
        words = shlex.join(word.replace("\0", "") for word in command)
        redirect = ">&3" if checking else ">&4 2>&4"
        line = f"/usr/bin/timeout -s KILL {seconds:g} {words} </dev/null {redirect} 3>&- 4>&-"
        started = time.monotonic()
        output, status = self._exchange(line, checking, seconds + GRACE_SECONDS)
        timed_out = status != 0 and time.monotonic() - started >= seconds
        if timed_out:  # what it wrote as it died must not pass for the next command's output
            self._exchange("/bin/sleep 0.2", checking, GRACE_SECONDS)
        limit = MAX_SCRIPT_BYTES // 4 if checking else self._limits.output_chars
        return Result(output[:limit], status, timed_out, len(output) > limit)

    def unpack(self, archive: bytes, folder: str) -> Result:
        """Unpacks a tar archive into `folder`, which is made if need be."""
        # The archive follows the line on the shell's input. All of it is read, or its rest would pass for commands.
        place = shlex.quote(folder)
        unpacking = f"mkdir -p {place} && tar -x --no-same-owner -C {place}; status=$?; cat >/dev/null; exit $status"
        line = f"head -c {len(archive)} | ({unpacking}) >&4 2>&4"
        return Result(*self._exchange(line, False, UNPACK_SECONDS, archive))

    def close(self) -> None:
        """Kills the sandbox's process and closes the pipes to it."""
        self._process.kill()
        self._process.wait()
        for pipe in (self._input, self._checks, self._commands):
            with suppress(OSError):
                pipe.close()

    def _exchange(self, line: str, checking: bool, seconds: float, data: bytes = b"") -> tuple[str, int]:
        marker = secrets.token_hex(12).encode()
        ending = f'\nprintf "%s%03d" {marker.decode()} $? >&{3 if checking else 4}\n'
        deadline = time.monotonic() + seconds
        self._send(f"{line}\n".encode(errors="replace") + data + ending.encode(), deadline)
        pipe = self._checks if checking else self._commands
        room = 4 * max(self._limits.output_chars + 1, MAX_SCRIPT_BYTES)
        received = bytearray()
        while (place := received.find(marker)) < 0 or len(received) < place + len(marker) + 3:
            del received[room + 64 : -64]  # a flood is read and dropped
            left = deadline - time.monotonic()
            if left <= 0 or not select.select([pipe], [], [], left)[0]:
                raise SandboxError("it stopped answering")
            if not (chunk := os.read(pipe.fileno(), 2**16)):
                raise SandboxError(received[-300:].decode(errors="replace").strip() or "it ended")
            received += chunk
        return received[:place].decode(errors="replace"), int(received[place + len(marker) :][:3])

    def _send(self, message: bytes, deadline: float) -> None:
        with suppress(BrokenPipeError):  # its death shows, with the cause, in the reading
            for start in range(0, len(message), select.PIPE_BUF):
                if not select.select([], [self._input], [], max(deadline - time.monotonic(), 0))[1]:
                    raise SandboxError("it stopped listening")
                os.write(self._input.fileno(), message[start : start + select.PIPE_BUF])
