"""Work that runs can share: a stage's folder is named by a hash of everything that shapes it."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

import mempi
from mempi.utils.files import atomic, clear_drafts
from mempi.utils.seeding import digest

log = logging.getLogger(__name__)


def stage_folder(root: str, name: str, inputs: object) -> Path:
    """Where that stage is, or will be."""
    return Path(root) / f"{name}-{digest(mempi.__version__, inputs)[:12]}"


def stages_in(root: Path) -> list[Path]:
    """The stages in a folder, with their locks and journals. Anything else there is the user's."""
    return [path for path in sorted(root.glob("*")) if re.search(r"-[0-9a-f]{12}\b", path.name)]


def shared_stage(root: str, name: str, inputs: object, make: Callable[[Path], None]) -> Path:
    """The stage's folder, which `make` fills unless a run has done so."""
    folder = stage_folder(root, name, inputs)
    if not make_once(folder, make):
        log.info("%s: reusing %s, which an earlier run made; fresh=true would make it again", name, folder)
    return folder


def make_once(folder: Path, make: Callable[[Path], None]) -> bool:
    """Has `make` fill the folder, unless it is there, and says whether it did. Of two at once, the second waits."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with taking_turns(folder.with_name(f".{folder.name}.lock"), f"making {folder}"):
        clear_drafts(folder.parent, folder.name)
        if folder.exists():
            return False
        with atomic(folder) as draft:
            draft.mkdir(exist_ok=True)
            make(draft)
    return True


@contextmanager
def taking_turns(lock: Path, work: str) -> Iterator[None]:
    """Holds the lock. The wait for another run can last hours, so it is announced."""
    try:
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        log.info("waiting for another process, which is %s", work)
        held = FileLock(lock).acquire()
    with held:
        yield
