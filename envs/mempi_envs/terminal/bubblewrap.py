"""The default sandbox: new namespaces, a root in memory, and the system's programs read-only."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mempi.errors import MempiError, require
from mempi_envs.terminal.sandbox import ENVIRONMENT, Sandbox, Shell

NOBODY = 65534

# All that is seen of the host. /usr/local, and the rest of /etc, are left out: people keep their own things there.
PROGRAM_FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64")
SYSTEM_PATHS = (
    *(f"usr/{name}" for name in (*PROGRAM_FOLDERS, "libexec", "share", "include")),
    *PROGRAM_FOLDERS,
    *("etc/alternatives", "etc/ld.so.cache"),
)

FURNISH = r"""
mkdir -p /etc/skel /home /mnt /opt /root /run /srv /tmp /usr/local/{bin,lib,sbin} /var/{lib,log,mail,tmp}
chmod 1777 /tmp /var/tmp
printf '%s\n' root:x:0:0:root:/root:/bin/bash nobody:x:65534:65534:nobody:/:/usr/sbin/nologin >/etc/passwd
printf '%s\n' root:x:0: adm:x:4: mail:x:8: sudo:x:27: staff:x:50: users:x:100: nogroup:x:65534: >/etc/group
printf '%s\n' 'root:*:19000::::::' 'nobody:*:19000::::::' >/etc/shadow
printf '%s\n' 'USERGROUPS_ENAB yes' 'UID_MIN 1000' 'GID_MIN 1000' >/etc/login.defs
printf '%s\n' '127.0.0.1 localhost sandbox' >/etc/hosts
printf '%s\n' '#!/bin/sh' 'exec env "$@"' >/usr/local/bin/sudo
chmod +x /usr/local/bin/sudo
: >/root/.bashrc
"""


@dataclass(frozen=True)
class Bubblewrap(Sandbox):
    """A sandbox made by `bwrap`, with no network. It needs Linux, but no daemon and no privileges."""

    system: str = "/"  # the folder whose programs the sandbox uses, such as an unpacked image

    def start(self) -> Shell:
        program = shutil.which("bwrap")
        if not program:
            raise MempiError("terminal tasks need a sandbox: install bubblewrap, or use sandbox@env.sandbox=docker")
        require(
            Path(self.system, "usr/bin/timeout").exists(), f"{self.system} holds no system: it has no usr/bin/timeout"
        )
        # The kernel does not hold root to the process limit, and root owns too much of /proc.
        account: dict[str, Any] = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen([program, *self._arguments()], env={}, cwd="/", **pipes, **account)
        limits = f"ulimit -c 0 -u {self.processes} -v {self.memory_mib * 1024}"
        return Shell(process, self, f"umask 022; {limits}\n{FURNISH}")

    def _arguments(self) -> list[str]:
        arguments = [
            *("--unshare-all", "--unshare-user", "--disable-userns", "--uid", "0", "--gid", "0", "--cap-drop", "ALL"),
            *("--die-with-parent", "--new-session", "--hostname", "sandbox"),
            *("--size", str(self.disk_mib * 2**20), "--tmpfs", "/", "--proc", "/proc", "--dev", "/dev"),
            *("--size", str(8 * 2**20), "--tmpfs", "/dev/shm", "--remount-ro", "/dev", "--chdir", "/"),
            *("--perms", "0755", "--dir", "/usr", "--perms", "0755", "--dir", "/etc"),
        ]
        for name in SYSTEM_PATHS:
            path = Path(self.system, name).absolute()
            if path.is_symlink():
                arguments += ["--symlink", str(path.readlink()), f"/{name}"]
            elif path.exists():
                arguments += ["--ro-bind", str(path), f"/{name}"]
        # There is one real user inside; fakeroot lets chown and useradd pretend to more.
        for name, value in {**ENVIRONMENT, "FAKEROOTDONTTRYCHOWN": "1"}.items():
            arguments += ["--setenv", name, value]
        pretending = ["/usr/bin/fakeroot-sysv"] if Path(self.system, "usr/bin/fakeroot-sysv").exists() else []
        return [*arguments, *pretending, "/bin/bash", "--norc"]
