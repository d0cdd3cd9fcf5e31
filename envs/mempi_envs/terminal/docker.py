"""A container for each episode."""

import os
import secrets
import select
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from threading import Event, Thread
from typing import Any

from mempi.errors import require
from mempi_envs.terminal.sandbox import ENVIRONMENT, Sandbox, Shell

# Enough to own, share and signal things as other users inside the container.
CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID")
# Unless they are set, the client fills these from the user's own config, passwords included.
PROXIES = [case(f"{kind}_proxy") for kind in ("http", "https", "ftp", "all", "no") for case in (str.lower, str.upper)]


@dataclass(frozen=True)
class Docker(Sandbox):
    """A sandbox that is a container of `image`, with no network. The image must have been pulled already."""

    image: str = "ubuntu:24.04"
    disk_quota: bool = False  # limit the whole disk and not only each file; few storage drivers can

    def start(self) -> Shell:
        require(shutil.which("docker"), "the docker command is not installed, and commands never run without a sandbox")
        require(not self.image.startswith("-"), f"env.sandbox.image={self.image} is not an image")
        name = f"mempi-{secrets.token_hex(6)}"
        options = [
            *("--rm", "--interactive", "--init", "--pull=never", f"--name={name}", "--log-driver=none"),
            *("--hostname=sandbox", "--user=0"),
            *("--security-opt=no-new-privileges", "--cap-drop=ALL", *(f"--cap-add={each}" for each in CAPABILITIES)),
            *(f"--memory={self.memory_mib}m", f"--memory-swap={self.memory_mib}m", f"--pids-limit={self.processes}"),
            f"--ulimit=fsize={self.disk_mib * 2**20}",
            *([f"--storage-opt=size={self.disk_mib}m"] if self.disk_quota else []),
            *(f"--env={key}=" for key in PROXIES),
        ]
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return _Container(name, subprocess.Popen(["docker", "run", *options, *self._launch()], **pipes), self)

    def _launch(self) -> list[str]:
        """The last options of `docker run`, then the image, and the arguments that start a bash in it."""
        variables = [f"--env={key}={value}" for key, value in ENVIRONMENT.items()]
        return ["--network=none", "--workdir=/", "--entrypoint=/bin/bash", *variables, self.image, "--norc"]


class _Container(Shell):
    def __init__(self, name: str, process: "subprocess.Popen[bytes]", limits: Sandbox) -> None:
        self._name = name
        super().__init__(process, limits)

    def close(self) -> None:
        super().close()  # the end of its input ends the container too, but only after the running command
        with suppress(subprocess.TimeoutExpired):
            remove = ["docker", "rm", "--force", "--volumes", self._name]
            subprocess.run(remove, capture_output=True, check=False, timeout=60)

    def _exchange(self, line: str, checking: bool, seconds: float, data: bytes = b"") -> tuple[str, int]:
        if not checking:
            return super()._exchange(line, checking, seconds, data)
        # The client copies both outputs from one stream, so a background job's unread output would hold up a check's.
        done = Event()
        drain = Thread(target=self._drop_output, args=(done,), daemon=True)
        drain.start()
        try:
            return super()._exchange(line, checking, seconds, data)
        finally:
            done.set()
            drain.join()

    def _drop_output(self, done: Event) -> None:
        while not done.is_set():
            if select.select([self._commands], [], [], 0.02)[0] and not os.read(self._commands.fileno(), 2**16):
                return
