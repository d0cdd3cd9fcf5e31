"""The default sandbox: new namespaces, a root in memory, and the system's programs read-only."""

import os
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mempi.errors import MempiError, require
from mempi_envs.terminal.furnishing import FURNISH
from mempi_envs.terminal.sandbox import ENVIRONMENT, Sandbox, Shell

NOBODY = 65534

# All that is seen of the host. /usr/local, and the rest of /etc, are left out: people keep their own things there.
PROGRAM_FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64")
SYSTEM_PATHS = (
    *(f"usr/{name}" for name in (*PROGRAM_FOLDERS, "libexec", "share", "include")),
    *PROGRAM_FOLDERS,
    *("etc/alternatives", "etc/ld.so.cache"),
)
# Where programs may be added, these hold links to the system's. Those lie at the same depth, so relative paths hold.
LINKED = {"usr/bin": "usr/.bin", "usr/sbin": "usr/.sbin"}
PACKAGE_LIST = "var/lib/dpkg/status"
PARENTS = ("/usr", "/etc", "/var", "/var/lib", "/var/lib/dpkg")


@dataclass(frozen=True)
class Bubblewrap(Sandbox):
    """A sandbox made by `bwrap`, with no network. It needs Linux, but no daemon and no privileges."""

    system: str = "/"  # the folder whose programs the sandbox uses, such as an unpacked image
    open_to_programs: bool = False  # /usr/bin and /usr/sbin take new files, and apt-get knows what is installed

    def opened_to_programs(self) -> "Bubblewrap":
        return replace(self, open_to_programs=True)

    def shows(self, path: Path) -> bool:
        return any(path.resolve().is_relative_to(Path(self.system, name).resolve()) for name in SYSTEM_PATHS)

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
            *(word for folder in PARENTS for word in ("--perms", "0755", "--dir", folder)),
        ]
        linking = []
        for name in (*SYSTEM_PATHS, PACKAGE_LIST) if self.open_to_programs else SYSTEM_PATHS:
            path = Path(self.system, name).absolute()
            if path.is_symlink():
                arguments += ["--symlink", str(path.readlink()), f"/{name}"]
            elif path.exists() and self.open_to_programs and name in LINKED:
                arguments += ["--ro-bind", str(path), f"/{LINKED[name]}", "--perms", "0755", "--dir", f"/{name}"]
                linking.append(f"ln -s /{LINKED[name]}/* /{name}")
            elif path.exists():
                arguments += ["--ro-bind", str(path), f"/{name}"]
        # There is one real user inside; fakeroot lets chown and useradd pretend to more.
        for name, value in {**ENVIRONMENT, "FAKEROOTDONTTRYCHOWN": "1"}.items():
            arguments += ["--setenv", name, value]
        pretending = ["/usr/bin/fakeroot-sysv"] if Path(self.system, "usr/bin/fakeroot-sysv").exists() else []
        if linking:
            script = "; ".join([*linking, f'PATH={ENVIRONMENT["PATH"]} exec "$@"'])
            arguments += ["/usr/.bin/env", "PATH=/usr/.bin:/bin", "bash", "-ec", script, "bash"]
        return [*arguments, *pretending, "/bin/bash", "--norc"]
