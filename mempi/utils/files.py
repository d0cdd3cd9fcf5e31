"""Atomic writes, and reading the files that mempi wrote."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mempi.errors import MempiError, first_line, require


class NewerFormatError(MempiError):
    """A file has a format that this mempi cannot read. It may be sound, and is left as it is."""


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a draft path, for a file or a folder, that takes the place of `path` once it is whole.

    Whatever was there is gone, so a path that the user chose goes through `OwnFiles` first.
    """
    with drafting(path) as draft:
        yield draft
        put_in_place(draft, path)


def put_in_place(draft: Path, path: Path) -> None:
    """Renames a file or a folder to `path`, and drops what was there."""
    old = path.with_name(f".{path.name}.{os.getpid()}.old")
    if path.is_dir() and draft.is_dir():
        path.rename(old)
    draft.replace(path)
    shutil.rmtree(old, ignore_errors=True)


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yields a hidden path beside `path`, and removes what is left there afterwards."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        yield draft
    except Exception as error:
        # safetensors and tokenizers report a full disk in errors of their own.
        if "os error" in str(error) and not isinstance(error, MempiError):
            raise MempiError(f"cannot write in {path.parent}: {first_line(error)}") from error
        raise
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)


def clear_drafts(folder: Path, name: str | None = None) -> None:
    """Tidies up after a process that was killed inside `atomic`. Nobody else may be writing there.

    Given a `name`, it clears that entry's drafts alone.
    """
    for path in list(folder.glob(".*")):
        found = re.fullmatch(r"\.(.+)\.\d+\.(draft|old)", path.name)
        if not found or name not in (None, found[1]):
            continue
        if found[2] == "old" and not (folder / found[1]).exists():  # killed between the two renames
            path.rename(folder / found[1])
        elif path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def write_text(path: Path, text: str) -> None:
    """Replaces the file atomically with UTF-8 text, flushed to the disk."""
    with atomic(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    """Replaces the file atomically with one indented JSON object."""
    write_text(path, json.dumps(record, indent=2) + "\n")


def write_jsonl(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    """Replaces the file atomically with a JSON line for each record."""
    write_text(path, "".join(json.dumps(record) + "\n" for record in records))


def write_tensors(path: Path, tensors: Mapping[str, Any]) -> None:
    """Replaces the file atomically with named tensors of any shape, in the safetensors format."""
    from safetensors.torch import save_file

    with atomic(path) as draft:
        draft.touch()
        usual_mode = draft.stat().st_mode
        save_file(dict(tensors), draft)
        draft.chmod(usual_mode)  # safetensors lets only the owner read


def checksum(path: Path, sync: bool = False) -> str:
    """The file's SHA-256, in hexadecimal. With `sync`, the file is also flushed to the disk."""
    with path.open("rb") as file:
        if sync:
            os.fsync(file.fileno())
        return hashlib.file_digest(file, "sha256").hexdigest()


def copy(source: Path, target: Path) -> None:
    """Copies a file or a folder, replacing `target` only once the copy is whole."""
    with atomic(target) as draft:
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, draft)


def read_json(path: Path, newest_format: int | None = None) -> dict[str, Any]:
    """The JSON object in a file, or a MempiError. Given `newest_format`, its `format` field is checked too."""
    try:
        record = json.loads(path.read_bytes())
    except OSError as error:
        raise MempiError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise MempiError(f"{path} is not valid JSON: {error}") from error
    require(isinstance(record, dict), f"{path} must hold a JSON object")
    if newest_format is not None:
        check_format(str(path), record.get("format"), newest_format)
    return dict(record)


def json_object(text: str | bytes) -> dict[str, Any] | None:
    """The JSON object that the text spells, or None if it spells anything else."""
    with suppress(RecursionError, ValueError):
        found = json.loads(text)
        return found if isinstance(found, dict) else None
    return None


def check_format(where: str, version: object, newest: int) -> None:
    """Raises NewerFormatError unless `version` is from 1 to `newest`. `where` names the file in the message."""
    if version not in range(1, newest + 1):
        raise NewerFormatError(
            f"{where} has format {version!r}, and this mempi reads formats up to {newest}; a newer mempi may read it"
        )
