"""The guides in a feedback store, and which of them is to be served."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from mempi.errors import require
from mempi.guide.storage import fingerprint
from mempi.utils.files import atomic, read_json, write_json

FORMAT = 1
LINEAGE = "versions.json"
NAME_LENGTH = 12


def version_of(guide: Path) -> str:
    """The name of the guide in a folder, from its weights and settings."""
    return fingerprint(guide)[:NAME_LENGTH]


class Versions:
    """A line of guides, each an update of the one before. The last is the one to serve."""

    def __init__(self, store: Path) -> None:
        self._store = store

    @property
    def lineage(self) -> list[str]:
        """Their names, oldest first."""
        path = self._store / LINEAGE
        names = read_json(path, FORMAT).get("lineage") if path.exists() else []
        is_sound = isinstance(names, list) and all(isinstance(name, str) and name.isalnum() for name in names)
        require(is_sound, f"{path} has no sound list of versions; delete it to start again from a checkpoint")
        return list(names or ())

    @property
    def current(self) -> str:
        """The version to serve."""
        require(lineage := self.lineage, f"{self._store} has no guide yet; mempi-serve puts one there")
        return lineage[-1]

    def folder(self, version: str) -> Path:
        """Where a version is kept."""
        return self._store / "guides" / version

    def start_from(self, guide: Path) -> None:
        """Begins a new line with this guide, unless the present one has it: a restart must not undo the updates."""
        version = version_of(guide)
        with self._changing() as lineage:
            if version not in lineage:
                self._keep(guide, version)
                lineage[:] = [version]

    def promote(self, guide: Path, parent: str) -> str:
        """Makes the guide the one to serve, and returns its version."""
        version = version_of(guide)
        with self._changing() as lineage:
            require(lineage[-1:] == [parent], "the guide was replaced during the update; run the update again")
            self._keep(guide, version)
            lineage.append(version)
        return version

    def roll_back(self) -> str:
        """Goes back one version, and returns it."""
        with self._changing() as lineage:
            require(len(lineage) > 1, "the guide has not been updated, so there is no version to go back to")
            lineage.pop()
            return lineage[-1]

    def _keep(self, guide: Path, version: str) -> None:
        if not self.folder(version).exists():
            with atomic(self.folder(version)) as draft:
                shutil.copytree(guide, draft, ignore=shutil.ignore_patterns("trainer.*"))

    @contextmanager
    def _changing(self) -> Iterator[list[str]]:
        with FileLock(self._store / ".versions.lock"):
            lineage = self.lineage
            yield lineage
            write_json(self._store / LINEAGE, {"format": FORMAT, "lineage": lineage})
