"""Finds and reads a benchmark's task files: JSON or JSON Lines, gzipped or not, or Parquet."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from mempi.errors import MempiError, first_line, require, require_extra
from mempi.formats.tables.tables import MAX_BYTES, keyed, read_records, suffix_of
from mempi.utils.seeding import digest
from mempi_envs.terminal.answers import literal

log = logging.getLogger(__name__)

SUFFIXES = (".json", ".jsonl", ".parquet")

T = TypeVar("T")
Record = Mapping[str, Any]


def load_tasks(
    data_dir: str,
    field: str,
    what: str,
    convert: Callable[[Record, Path], T],
    limit: int = MAX_BYTES,
    skip: Callable[[Path], bool] | None = None,
) -> dict[str, T]:
    """Every task, by `<file>/<number>`, of every file whose records have one of the names in `field`.

    `convert` makes a task from a record and its file. `what` names the tasks in errors. `limit` is a file's most bytes.
    `skip` picks the folders under `data_dir` that hold no tasks.
    """
    root = Path(data_dir).expanduser()
    require(root.exists(), f"env.data_dir={data_dir} does not exist")
    tasks = {}
    for path in files_in(root, SUFFIXES):
        if skip and any(skip(root / folder) for folder in path.relative_to(root).parents[:-1]):
            continue
        stem = path.stem if root.is_file() else path.relative_to(root).with_suffix("").as_posix()
        records = list(_records(path, limit))
        if not any(name in record for _, record in records for name in field.split()):
            continue
        for number, (place, record) in enumerate(records):
            require(f"{stem}/{number}" not in tasks, f"{path} repeats a file of the same name; keep one of them")
            try:
                tasks[f"{stem}/{number}"] = convert(record, path)
            except KeyError as error:
                raise MempiError(f"{path}, {place}: the field {error} is missing") from error
            except (AttributeError, IndexError, OSError, OverflowError, RecursionError, TypeError, ValueError) as error:
                raise MempiError(f"{path}, {place}: not one of {what} ({first_line(error)})") from error
    names = " or ".join(map(repr, field.split()))
    require(tasks, f"env.data_dir={data_dir} holds none of {what}: no JSON or Parquet record has {names}")
    return tasks


def distinct(tasks: Mapping[str, T], content: Callable[[T], object], whole_files: bool = False) -> dict[str, T]:
    """The tasks of `load_tasks`, less those that repeat an earlier one's `content` and could land in another split.

    With `whole_files`, a repeat is left out only if its file holds nothing new.
    """
    first: dict[str, str] = {}
    original = {task_id: first.setdefault(digest(content(task)), task_id) for task_id, task in tasks.items()}
    kept = set(first.values())
    if whole_files:
        files = {task_id.rpartition("/")[0] for task_id in kept}
        kept = {task_id for task_id in tasks if task_id.rpartition("/")[0] in files}
    if repeats := [task_id for task_id in tasks if task_id not in kept]:
        example = f"{repeats[0]} is {original[repeats[0]]}"
        log.warning("tasks that env.data_dir holds twice count once (%d repeats; %s)", len(repeats), example)
    return {task_id: task for task_id, task in tasks.items() if task_id in kept}


def nested(value: Any) -> Any:
    """A nested field's value, whether a converter wrote it as an object, as JSON text or as a Python literal."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    return literal(value)


def text(value: Any) -> str:
    """The stripped string, or a ValueError if the value is blank or not a string."""
    if not (isinstance(value, str) and value.strip()):
        raise ValueError(f"expected text, not {value!r:.40}")
    return value.strip()


def files_in(root: Path, suffixes: Sequence[str]) -> list[Path]:
    """The files under `root` with those suffixes, sorted, or `root` itself if it is a file.

    Hidden folders are left out, since editors keep stale copies there.
    """
    if root.is_file():
        return [root]
    found = (path for path in root.rglob("*") if suffix_of(path) in suffixes and path.is_file())
    return sorted(path for path in found if not any(part.startswith(".") for part in path.relative_to(root).parts))


def _records(path: Path, limit: int) -> Iterator[tuple[str, Record]]:
    if path.suffix.lower() == ".parquet":
        yield from parquet_records(path, limit)
        return
    for place, record in read_records(path, None, limit):
        if record and all(
            key.isdecimal() and len(key) < 100 and isinstance(value, dict) for key, value in record.items()
        ):
            yield from ((f"entry {key}", keyed(record[key])) for key in sorted(record, key=int))
        else:
            yield place, record


def parquet_records(path: Path, limit: int = MAX_BYTES) -> list[tuple[str, Record]]:
    """Each row of a Parquet file, after its place (`row 1`) for error messages. `limit` is the most unpacked bytes."""
    require_extra("terminal", "pyarrow")
    import pyarrow
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(path)
        size = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
        require(size <= limit, f"{path} unpacks to more than the limit of {limit // 2**20} MiB")
        return [(f"row {number}", keyed(row)) for number, row in enumerate(file.read().to_pylist(), 1)]
    except (pyarrow.ArrowException, OSError) as error:
        raise MempiError(f"{path} is not a Parquet file: {first_line(error)}") from error
