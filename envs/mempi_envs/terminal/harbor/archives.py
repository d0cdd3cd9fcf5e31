"""Packs a task's files, to be unpacked in a sandbox."""

import io
import tarfile
from pathlib import Path

from mempi.errors import BrokenTaskError

MAX_ARCHIVE_BYTES = 256 * 2**20


def contents(folder: Path, within: Path) -> dict[str, Path]:
    """All that is under `folder`, by relative name. A link stands for its file, which must lie `within`."""
    found = {}
    for path in sorted(folder.rglob("*")):
        if not path.exists() or not path.resolve().is_relative_to(within) or (path.is_symlink() and path.is_dir()):
            raise BrokenTaskError(f"{path.relative_to(within)} is a link to something other than a file of the task")
        found[path.relative_to(folder).as_posix()] = path.resolve()
    return found


def pack(files: dict[str, Path]) -> bytes:
    """A tar archive of those files, folders and links, under those names."""
    if sum(path.lstat().st_size for path in files.values()) > MAX_ARCHIVE_BYTES:
        raise BrokenTaskError(f"it copies more than {MAX_ARCHIVE_BYTES // 2**20} MiB into the sandbox at once")
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, path in files.items():
            archive.add(path, name, recursive=False, filter=_writable)
    return buffer.getvalue()


def _writable(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """A container's root may write whatever the mode says, and bubblewrap's may not."""
    member.mode |= 0o200
    return member
