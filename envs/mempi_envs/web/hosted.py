"""What suites on hosted sites share: finding out whether a site is up, and resetting it."""

import shlex
import shutil
import subprocess
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.request import urlopen

from mempi.errors import MempiError, first_line, require
from mempi.rollout.faults import FaultError

PROBE_SECONDS = 30


def outage(url: str) -> str | None:
    """Why the site cannot be used, or None."""
    if not url.startswith(("http://", "https://")):
        return "not an http(s) address"
    try:
        with urlopen(url, timeout=PROBE_SECONDS):
            return None
    except HTTPError as error:
        return f"HTTP {error.code}" if error.code >= 500 else None
    except (HTTPException, OSError, ValueError) as error:
        return first_line(error)


def reset_words(command: str | None) -> list[str]:
    """The program and arguments in `env.reset_command`; none if it is not given."""
    try:
        words = shlex.split(command or "")
    except ValueError as error:
        raise MempiError(f"env.reset_command: {error}") from error
    require(not words or shutil.which(words[0]), f"env.reset_command: no program in {command!r}")
    return words


def last_words(output: bytes) -> str:
    """The end of what a command wrote, on one line."""
    return " ".join(output.decode(errors="replace").split())[-200:]


class ResetHook:
    """A command of the user's that returns once the sites are as they were. It runs without a shell."""

    def __init__(self, command: str | None) -> None:
        self._words = reset_words(command)

    def __bool__(self) -> bool:
        return bool(self._words)

    def run(self) -> None:
        """Runs the command, if there is one, and raises if it fails."""
        if not self._words:
            return
        done = subprocess.run(self._words, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if done.returncode:
            cause = f"env.reset_command exited with status {done.returncode}: {last_words(done.stderr)}"
            raise FaultError(cause, "outage")
