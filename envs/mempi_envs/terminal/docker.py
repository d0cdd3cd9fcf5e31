"""A container for each episode."""

import secrets
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mempi.errors import require
from mempi_envs.terminal.sandbox import ENVIRONMENT, Sandbox, Shell

# Enough to own, share and signal things as other users inside the container.
CAPABILITIES = ("CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID")


@dataclass(frozen=True)
class Docker(Sandbox):
    image: str = "ubuntu:24.04"
    disk_quota: bool = False  # limit the whole disk and not only each file; few storage drivers can

    def start(self) -> Shell:
        require(shutil.which("docker"), "the docker command is not installed, and commands never run without a sandbox")
        require(not self.image.startswith("-"), f"env.sandbox.image={self.image} is not an image")
        name = f"mempi-{secrets.token_hex(6)}"
        options = [
            *("--rm", "--interactive", "--init", "--pull=never", f"--name={name}", "--log-driver=none"),
            *("--network=none", "--hostname=sandbox", "--user=0", "--workdir=/", "--entrypoint=/bin/bash"),
            *("--security-opt=no-new-privileges", "--cap-drop=ALL", *(f"--cap-add={each}" for each in CAPABILITIES)),
            *(f"--memory={self.memory_mib}m", f"--memory-swap={self.memory_mib}m", f"--pids-limit={self.processes}"),
            f"--ulimit=fsize={self.disk_mib * 2**20}",
            *([f"--storage-opt=size={self.disk_mib}m"] if self.disk_quota else []),
            *(f"--env={key}={value}" for key, value in ENVIRONMENT.items()),
        ]
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return _Container(name, subprocess.Popen(["docker", "run", *options, self.image, "--norc"], **pipes), self)


class _Container(Shell):
    def __init__(self, name: str, process: "subprocess.Popen[bytes]", limits: Sandbox) -> None:
        self._name = name
        super().__init__(process, limits)

    def close(self) -> None:
        super().close()  # the end of its input ends the container too, but only after the running command
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(["docker", "rm", "--force", self._name], capture_output=True, check=False, timeout=60)
