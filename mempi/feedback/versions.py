"""The guides in a feedback store, and which of them are to be served."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from mempi.errors import MempiError, require
from mempi.feedback.folder import DATABASE, GUIDES, LINEAGE, is_store_entry
from mempi.guide.storage import fingerprint
from mempi.utils.files import atomic, read_json, write_json

FORMAT = 2  # format 1 had one line, and no `other_lines`
NAME_LENGTH = 12

Line = list[str]  # versions, each an update of the one before


def version_of(guide: Path) -> str:
    """The name of the guide in a folder, from its weights and settings."""
    return fingerprint(guide)[:NAME_LENGTH]


class Versions:
    """One line of guides in a store, whose last is the one to serve. Each guide that is served there has a line.

    `origin` is the line's first version. Without it, the line is the one that is being served, or else was last.
    """

    def __init__(self, store: Path, origin: str | None = None) -> None:
        self._store = store
        self._origin = origin

    @property
    def lineage(self) -> Line:
        """The line's versions, oldest first."""
        return self._chosen(self._read())

    @property
    def current(self) -> str:
        """The version to serve."""
        return self.lineage[-1]

    @property
    def latest_versions(self) -> list[str]:
        """The last version of every line in the store."""
        return [line[-1] for line in self._read()]

    def folder(self, version: str) -> Path:
        """Where a version is kept."""
        return self._store / GUIDES / version

    def line_of(self, guide: Path) -> "Versions":
        """The line that has this guide."""
        line = _line_with(version_of(guide), self._read())
        if not line:
            raise MempiError(
                f"{guide} has not been served with {self._store}; give the checkpoint that mempi-serve had"
            )
        return Versions(self._store, line[0])

    def start_from(self, guide: Path) -> "Versions":
        """The line that has this guide, since a restart must not undo its updates; or else a new line."""
        version = version_of(guide)
        with self._changing() as lines:
            line = _line_with(version, lines)
            if line:
                lines.remove(line)
            else:
                self._keep(guide, version)
                line = [version]
            lines.append(line)
        return Versions(self._store, line[0])

    @contextmanager
    def being_served(self) -> Iterator[None]:
        """Tells other processes that a server follows this line. The lock ends with the process, however that ends."""
        with self._serving_lock(self.lineage).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            yield

    def promote(self, guide: Path, parent: str) -> str:
        """Makes the guide the one to serve, and returns its version."""
        version = version_of(guide)
        with self._changing() as lines:
            line = self._chosen(lines)
            require(line[-1] == parent, "the guide was replaced during the update; run the update again")
            self._keep(guide, version)
            line.append(version)
        return version

    def roll_back(self) -> str:
        """Goes back one version, and returns it."""
        with self._changing() as lines:
            line = self._chosen(lines)
            require(len(line) > 1, "the guide has not been updated, so there is no version to go back to")
            line.pop()
        return line[-1]

    def pinned(self) -> "Versions":
        """The line that is meant now, whichever servers start or stop later."""
        return Versions(self._store, self.lineage[0])

    def _chosen(self, lines: list[Line]) -> Line:
        if self._origin:
            lines = [line for line in lines if line[0] == self._origin]
        require(lines, f"{self._store} has no guide yet; mempi-serve puts one there")
        if len(lines) == 1:
            return lines[0]
        served = [line for line in lines if self._is_served(line)]
        require(
            len(served) <= 1,
            f"{len(served)} guides are being served with {self._store}; name one with checkpoint=<as for mempi-serve>",
        )
        return served[0] if served else lines[-1]

    def _is_served(self, line: Line) -> bool:
        with self._serving_lock(line).open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def _serving_lock(self, line: Line) -> Path:
        return self._store / f".serving-{line[0]}.lock"

    def _keep(self, guide: Path, version: str) -> None:
        if not self.folder(version).exists():
            (self._store / GUIDES).mkdir(mode=0o700, exist_ok=True)
            with atomic(self.folder(version)) as draft:
                shutil.copytree(guide, draft, ignore=_not_of_the_guide)

    def _read(self) -> list[Line]:
        """Every line. The one whose server was started last comes last."""
        path = self._store / LINEAGE
        if not path.exists():
            return []
        stored = read_json(path, FORMAT)
        others = stored.get("other_lines", [])
        is_sound = isinstance(others, list) and all(map(_is_line, [*others, stored.get("lineage")]))
        require(is_sound, f"{path} has no sound list of versions; delete it to start again from a checkpoint")
        return [*others, stored["lineage"]]

    @contextmanager
    def _changing(self) -> Iterator[list[Line]]:
        with FileLock(self._store / ".versions.lock"):
            lines = self._read()
            yield lines
            write_json(self._store / LINEAGE, {"format": FORMAT, "lineage": lines[-1], "other_lines": lines[:-1]})


def _is_line(names: Any) -> bool:
    return bool(names) and isinstance(names, list) and all(isinstance(name, str) and name.isalnum() for name in names)


def _line_with(version: str, lines: list[Line]) -> Line | None:
    """The line that begins with a version, or else one that came to it by an update."""
    with_version = [line for line in lines if version in line]
    return min(with_version, key=lambda line: line.index(version), default=None)


def _not_of_the_guide(folder: str, names: list[str]) -> list[str]:
    """The trainer's state, and any feedback store in the guide's folder: a copy would outlast a record's deletion."""
    return [
        name
        for name in names
        if name.startswith("trainer.")
        or (DATABASE in names and is_store_entry(name))
        or Path(folder, name, DATABASE).exists()
    ]
