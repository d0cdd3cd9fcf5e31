"""Reads a file of records the way people save one: JSON, JSON Lines, a table in text, or a workbook."""

import gzip
import io
import json
import logging
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mempi.errors import MempiError, require
from mempi.formats.tables import workbooks
from mempi.formats.tables.rows import NoHeaderError, Records, Required, column_key
from mempi.formats.tables.separated import separated_records
from mempi.utils.text import decoded

log = logging.getLogger(__name__)

MAX_BYTES = 256 * 2**20
MAX_DEPTH = 100
# A bracket alone proves nothing, since a table's title may be "[Draft] Hints".
_JSON_START = re.compile(r"""\s*(\{\s*["'}]|\[\s*[\[\]{"])""")
_LIST_OF_MANY_LINES = re.compile(r"\[[ \t]*\n")
_VALUE_ON_A_NEW_LINE = re.compile(r"\n[\[{]")


def read_records(path: Path, required: Required | None, limit: int = 0) -> Records:
    """Each record with its place in the file. Keys come in lower case, with `_` for spaces and hyphens.

    A header must have a name from each entry of `required`. With None, the file must be JSON.
    """
    raw = _read_bytes(path, limit or MAX_BYTES)
    if required is not None and workbooks.is_workbook(raw):
        return workbooks.workbook_records(path, raw, required, limit or MAX_BYTES)
    return parse_records(path, _text_of(path, raw), required)


def read_records_in_folder(path: Path, required: Required) -> Records:
    """As `read_records`, for a file that the user did not name.

    A workbook gives none if it is on another subject, or if it lies beside its own export.
    """
    if suffix_of(path) not in workbooks.SUFFIXES:
        return read_records(path, required)
    if path.name.startswith("~$"):  # Excel's lock on a workbook that is open
        return iter(())
    if path.with_suffix(".csv").is_file():
        log.warning("%s is left out, since a CSV file of the same name is read", path)
        return iter(())
    try:
        return read_records(path, required)
    except NoHeaderError as error:
        log.warning("%s, so it is left out", error)
        return iter(())


def parse_records(path: Path, text: str, required: Required | None) -> Records:
    """As `read_records`, for text that has been read already from `path`."""
    if not text.strip():
        return iter(())
    if required is None or _JSON_START.match(text):
        return _json_records(path, text)
    try:
        return separated_records(path, text, required)
    except NoHeaderError:
        if suffix_of(path) in (".json", ".jsonl"):
            return _json_records(path, text)  # which says where it is not JSON
        raise


def keyed(record: Mapping[str, Any]) -> dict[str, Any]:
    """The record with its keys in lower case, and `_` for their spaces and hyphens."""
    return {column_key(name): field for name, field in record.items()}


def suffix_of(path: Path) -> str:
    """The file's suffix in lower case, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text(path: Path, limit: int = 0) -> str:
    """The text of a user's file, which may be gzipped. `limit` is in bytes, and 0 means `MAX_BYTES`."""
    return _text_of(path, _read_bytes(path, limit or MAX_BYTES))


def _read_bytes(path: Path, limit: int) -> bytes:
    require(path.is_file(), f"there is no file {path}")
    require(path.stat().st_size <= limit, f"{path} is over the limit of {limit // 2**20} MiB")
    raw = path.read_bytes()
    if raw.startswith(b"\x1f\x8b"):
        try:
            raw = gzip.GzipFile(fileobj=io.BytesIO(raw)).read(limit + 1)
        except (EOFError, OSError, zlib.error) as error:
            raise MempiError(f"{path} is a damaged gzip file: {error}") from error
        require(len(raw) <= limit, f"{path} unpacks to more than the limit of {limit // 2**20} MiB")
    return raw


def _text_of(path: Path, raw: bytes) -> str:
    return decoded(raw, str(path)).replace("\r\n", "\n").replace("\r", "\n")


def json_values(path: Path | str, text: str, on_bad: Callable[[str], None] | None = None) -> Iterator[tuple[int, Any]]:
    """Each JSON value in the text, after the line on which it starts.

    A broken value raises. With `on_bad`, that is told the cause, and reading goes on at the next value.
    """
    decoder = json.JSONDecoder()
    blank = re.compile(r"[\s\ufeff]*")
    line = 1
    start = 0
    end = 0
    has_surrogates = re.search(r"\\u[dD][89a-fA-F]", text)
    while (gap := blank.match(text, end)) and gap.end() < len(text):
        line = line + text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
            value = _encodable(value) if has_surrogates else value
        except (RecursionError, ValueError) as error:
            cause = f"{path}, line {line}: nested too deeply, or holds too long a number"
            if isinstance(error, json.JSONDecodeError):
                cause = f"{path}, line {error.lineno}: not valid JSON ({error.msg})"
            if on_bad is None or _LIST_OF_MANY_LINES.match(text, start):
                raise MempiError(cause) from error
            on_bad(cause)
            following = _VALUE_ON_A_NEW_LINE.search(text, start)
            end = following.start() if following else len(text)
            continue
        yield line, value


def json_objects(path: Path, line: int, value: Any) -> Records:
    """A JSON value that is an object, or the objects in one that is a list, with their keys as they are."""
    for number, record in enumerate(value if isinstance(value, list) else [value], 1):
        place = f"item {number}" if isinstance(value, list) else f"line {line}"
        require(isinstance(record, dict), f"{path}, {place}: expected a JSON object")
        require(is_shallow(record), f"{path}, {place}: nested too deeply; the limit is {MAX_DEPTH} levels")
        yield place, record


def _json_records(path: Path, text: str) -> Records:
    for line, value in json_values(path, text):
        yield from ((place, keyed(record)) for place, record in json_objects(path, line, value))


def is_shallow(record: dict[str, Any]) -> bool:
    """Whether the record has at most `MAX_DEPTH` levels."""
    level: list[Any] = [record]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [value for values in inner for value in values if isinstance(value, (dict, list))]):
            return True
    return False


def _encodable(value: Any) -> Any:
    """Text that was cut in the middle of an emoji holds half of it, which no tokenizer takes."""
    return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
