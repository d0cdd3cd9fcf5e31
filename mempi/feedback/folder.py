"""What a feedback store's folder holds, and how it is kept from the machine's other accounts."""

import stat
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from mempi.errors import MempiError

DATABASE = "feedback.db"
GUIDES = "guides"
LINEAGE = "versions.json"
# SQLite's side files hold the newest records, and an updated guide has learned from them.
PRIVATE = (f"{DATABASE}*", GUIDES)
STORE_ENTRIES = (*PRIVATE, LINEAGE, ".versions.*", ".serving-*", ".update-*")
OPEN_TO_OTHERS = stat.S_IRWXG | stat.S_IRWXO


def is_store_entry(name: str) -> bool:
    """Whether mempi writes a file or folder of this name in a store."""
    return any(fnmatch(name, pattern) for pattern in STORE_ENTRIES)


def create_private(folder: Path) -> None:
    """Makes the folder and an empty database, if they are missing. SQLite gives its side files the same mode."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (folder / DATABASE).touch(mode=0o600, exist_ok=False)
    except OSError as error:
        raise MempiError(f"cannot make a feedback store in {folder}: {error.strerror}") from error


def make_private(folder: Path) -> None:
    """Closes a store's files to other accounts, and its folder too unless that has another use."""
    for pattern in PRIVATE:
        for path in folder.glob(pattern):
            try:
                _close_to_others(path)
            except FileNotFoundError:  # SQLite removes its side files when the last connection ends
                continue
            except OSError as error:
                raise MempiError(
                    f"other accounts can read {path}, and its mode cannot be changed: {error.strerror}; "
                    "use the account that owns it, or another folder"
                ) from error
    # A mounted folder may belong to another account. The files in it are private by now.
    with suppress(OSError):
        if all(is_store_entry(path.name) for path in folder.iterdir()):
            _close_to_others(folder)


def _close_to_others(path: Path) -> None:
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & OPEN_TO_OTHERS:
        path.chmod(mode & ~OPEN_TO_OTHERS)
