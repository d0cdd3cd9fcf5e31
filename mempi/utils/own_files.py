"""Which files in a folder mempi wrote. It replaces or removes no others."""

import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from mempi.errors import require
from mempi.utils.files import checksum, drafting, put_in_place, read_json, write_json

FORMAT = 1
RECORD = ".mempi.json"
DOCUMENTS = (".md", ".html", ".csv", ".tex")  # people edit these, and an edited one is theirs


class OwnFiles:
    """mempi's files in a folder that may hold the user's too. The folder's `.mempi.json` lists them.

    Earlier releases kept no list. For a folder without one, `recognise(folder)` names what they would have written.
    """

    def __init__(self, folder: Path, recognise: Callable[[Path], Iterable[str]] = lambda folder: ()) -> None:
        self._folder = folder
        self._recognise = recognise

    def names(self) -> list[str]:
        """Those that are there, as paths within the folder."""
        return list(self._present())

    def others_among(self, names: Iterable[str]) -> list[str]:
        """The names that are taken by something that mempi did not write."""
        present = self._present()
        return [name for name in names if name not in present and os.path.lexists(self._folder / name)]

    def refuse_clashes(self, names: Iterable[str]) -> None:
        """Raises if writing under one of these names would replace something that mempi did not write."""
        clashes = self.others_among(names)
        require(
            not clashes,
            f"{self._folder} holds {', '.join(clashes)}, which mempi did not write, or which was edited since. "
            "mempi needs the same names there; choose another folder, or move what is yours",
        )

    @contextmanager
    def writing(self, names: Collection[str]) -> Iterator[None]:
        """Reserves the names for the block, and then lists those that it has written.

        If the process is killed they stay reserved, so that the next one can go on.
        """
        self.refuse_clashes(names)
        untouched = {name: digest for name, digest in self._present().items() if name not in names}
        _record(self._folder, untouched | dict.fromkeys(names))
        try:
            yield
        finally:
            with suppress(OSError):  # on a full disk, the block's own error says more
                _record(self._folder, untouched | _checksums(self._folder, names))

    @contextmanager
    def replacing(self, marker: str) -> Iterator[Path]:
        """Yields an empty draft folder, whose files then take the place of all mempi's files in the folder.

        `marker` is the file without which the folder cannot be loaded.
        """
        folder = self._folder.resolve()
        require(not folder.is_file(), f"{self._folder} is a file; give a folder")
        with drafting(folder) as draft:
            draft.mkdir()
            yield draft
            new_names = list(files_under(draft))
            old_names = self.names()
            if folder != Path.cwd() and set(files_under(folder)) <= set(old_names):
                _record(draft, _checksums(draft, new_names))
                put_in_place(draft, folder)
            else:
                self._move_in(draft, old_names, new_names, marker)

    def _move_in(self, draft: Path, old_names: list[str], new_names: list[str], marker: str) -> None:
        """Leaves the user's files in place. The marker goes first and comes last, so a mixture is never loaded."""
        folder = self._folder
        already_there = [name for name in self.others_among(new_names) if _are_equal(draft / name, folder / name)]
        moved_names = [name for name in new_names if name not in already_there]
        self.refuse_clashes(moved_names)
        _record(folder, dict.fromkeys([*old_names, *moved_names]))
        for name in sorted(old_names, key=lambda name: name != marker):
            _remove(folder, name)
        for name in sorted(moved_names, key=lambda name: name == marker):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(draft / name, folder / name)
        _record(folder, _checksums(folder, moved_names))

    def _present(self) -> dict[str, str | None]:
        listed = listed_in(self._folder)
        if listed is None:
            listed = dict.fromkeys(self._recognise(self._folder))
        return {name: digest for name, digest in listed.items() if self._is_as_written(name, digest)}

    def _is_as_written(self, name: str, digest: str | None) -> bool:
        path = self._folder / name
        is_inside = path.name != ".." and path.parent.resolve().is_relative_to(self._folder.resolve())
        if not (is_inside and os.path.lexists(path)):
            return False
        return digest is None or (path.is_file() and checksum(path) == digest)


def listed_in(folder: Path) -> dict[str, str | None] | None:
    """The names in the folder's list, with each document's checksum. None if it has no list."""
    path = folder / RECORD
    if not path.is_file():
        return None
    listed = read_json(path, FORMAT).get("files")
    require(isinstance(listed, dict), f"{path} has a missing or wrong field; delete it")
    return dict(listed or {})


def files_under(folder: Path, patterns: Iterable[str] = ("*",)) -> Iterator[str]:
    """The paths within the folder of the files, links and empty folders that match, or lie under a match."""
    for pattern in patterns:
        for path in sorted(folder.glob(pattern)):
            if path.is_dir() and not path.is_symlink() and any(path.iterdir()):
                yield from (f"{path.name}/{name}" for name in _all_under(path))
            elif path.name != RECORD:
                yield path.name


def _all_under(folder: Path) -> list[str]:
    nested_record = [RECORD] if (folder / RECORD).is_file() else []
    return [*nested_record, *files_under(folder)]


def _record(folder: Path, files: Mapping[str, str | None]) -> None:
    write_json(folder / RECORD, {"format": FORMAT, "files": dict(sorted(files.items()))})


def _checksums(folder: Path, names: Iterable[str]) -> dict[str, str | None]:
    """Of the names that exist: a document's checksum, and None for anything else."""
    paths = {name: folder / name for name in names if os.path.lexists(folder / name)}
    return {
        name: checksum(path) if path.suffix in DOCUMENTS and path.is_file() else None for name, path in paths.items()
    }


def _are_equal(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and checksum(first) == checksum(second)


def _remove(folder: Path, name: str) -> None:
    """Removes a file, and the folders within `folder` that this leaves empty."""
    if not (folder / name).is_dir():
        (folder / name).unlink(missing_ok=True)
    for emptied in (Path(name), *Path(name).parents[:-1]):
        with suppress(OSError):
            (folder / emptied).rmdir()
