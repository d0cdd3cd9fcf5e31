"""A task's solution as an action. The solution's files never enter a sandbox in any other way."""

import base64
import gzip
import re
from pathlib import Path

from mempi.errors import BrokenTaskError
from mempi_envs.terminal.harbor.archives import contents, pack
from mempi_envs.terminal.harbor.recipe import exporting
from mempi_envs.terminal.harbor.task import HarborTask
from mempi_envs.terminal.sandbox import MAX_SCRIPT_BYTES

_BASH = re.compile(r"#!\s*\S*(/|env )(ba)?sh\s*\n")
_LEADING_COMMENTS = re.compile(r"\A(?:[ \t]*(?:#.*)?\n)+")
_KNOWS_ITS_PLACE = re.compile(r"/solution|BASH_SOURCE|\$\{?0")


def solving_command(task: HarborTask) -> str:
    """One bash command that does what solution/solve.sh does, or a BrokenTaskError."""
    files = contents(task.folder / "solution", task.folder)
    if "solve.sh" not in files:
        raise BrokenTaskError("it has no solution/solve.sh")
    command = exporting(task.solution_variables) + (_as_typed(files) or _unpacking(files))
    if len(command.encode()) > MAX_SCRIPT_BYTES:
        raise BrokenTaskError(f"its solution does not fit a command of {MAX_SCRIPT_BYTES:,} bytes")
    return command


def _as_typed(files: dict[str, Path]) -> str | None:
    """A shell script that stands alone is typed as it is, which gives a hinter something to read."""
    script = files["solve.sh"].read_bytes().decode(errors="replace")
    is_shell = _BASH.match(script) or not script.startswith("#!")
    if len(files) > 1 or not is_shell or _KNOWS_ITS_PLACE.search(script) or "\ufffd" in script:
        return None
    return _LEADING_COMMENTS.sub("", script).strip()


def _unpacking(files: dict[str, Path]) -> str:
    encoded = base64.b64encode(gzip.compress(pack(files), mtime=0)).decode()
    unpacking = f"mkdir -p /solution && echo {encoded} | base64 -d | tar -xz --no-same-owner -C /solution"
    return f"{unpacking} && chmod +x /solution/solve.sh && /solution/solve.sh"
