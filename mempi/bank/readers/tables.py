"""Reads a table of records the way people save one: JSON, JSON Lines, or text with separators."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mempi.errors import MempiError, require

MAX_BYTES = 256 * 2**20
MAX_DEPTH = 100
SEPARATORS = ",;\t|"
HEADER_SEARCH_LINES = 20

Records = Iterator[tuple[str, dict[str, Any]]]


def read_records(path: Path, required: Sequence[Sequence[str]] | None, limit: int = 0) -> Records:
    """Each record with its place in the file. Keys come in lower case, with `_` for spaces and hyphens.

    A header must have a name from each entry of `required`. With None, the file must be JSON.
    """
    return parse_records(path, read_text(path, limit), required)


def parse_records(path: Path, text: str, required: Sequence[Sequence[str]] | None) -> Records:
    """As `read_records`, for text that has been read already. `path` only names it in errors."""
    if not text.strip():
        return iter(())
    if required is None or re.match(r"\s*[\[{]", text):
        return _json_records(path, text)
    return _separated_records(path, text, required)


def keyed(record: Mapping[str, Any]) -> dict[str, Any]:
    """The record with its keys in lower case, and `_` for their spaces and hyphens."""
    return {_key(name): field for name, field in record.items()}


def suffix_of(path: Path) -> str:
    """The file's suffix in lower case, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text(path: Path, limit: int = 0) -> str:
    """The text of a UTF-8 or UTF-16 file, which may be gzipped. `limit` is in bytes, and 0 means `MAX_BYTES`."""
    limit = limit or MAX_BYTES
    require(path.is_file(), f"there is no file {path}")
    require(path.stat().st_size <= limit, f"{path} is over the limit of {limit // 2**20} MiB")
    raw = path.read_bytes()
    if raw.startswith(b"\x1f\x8b"):
        try:
            raw = gzip.GzipFile(fileobj=io.BytesIO(raw)).read(limit + 1)
        except (EOFError, OSError, zlib.error) as error:
            raise MempiError(f"{path} is a damaged gzip file: {error}") from error
        require(len(raw) <= limit, f"{path} unpacks to more than the limit of {limit // 2**20} MiB")
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if not wide and b"\0" in raw:
        line = raw.count(b"\n", 0, raw.index(b"\0")) + 1
        raise MempiError(f"{path} is not a text file (line {line} has a NUL); save it as CSV or JSON Lines, in UTF-8")
    try:
        return re.sub(r"\r\n?", "\n", raw.decode("utf-16" if wide else "utf-8-sig"))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise MempiError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from error


def _json_records(path: Path, text: str) -> Records:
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
        except json.JSONDecodeError as error:
            raise MempiError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from error
        except (RecursionError, ValueError) as error:
            raise MempiError(f"{path}, line {line}: nested too deeply, or holds too long a number") from error
        for number, record in enumerate(value if isinstance(value, list) else [value], 1):
            place = f"item {number}" if isinstance(value, list) else f"line {line}"
            require(isinstance(record, dict), f"{path}, {place}: expected a JSON object")
            require(_is_shallow(record), f"{path}, {place}: nested too deeply; the limit is {MAX_DEPTH} levels")
            yield place, keyed(_encodable(record) if has_surrogates else record)


def _is_shallow(record: dict[str, Any]) -> bool:
    level: list[Any] = [record]
    for _ in range(MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [value for values in inner for value in values if isinstance(value, (dict, list))]):
            return True
    return False


def _encodable(record: dict[str, Any]) -> dict[str, Any]:
    """Text that was cut in the middle of an emoji holds half of it, which no tokenizer takes."""
    return dict(json.loads(json.dumps(record, ensure_ascii=False).encode(errors="replace")))


def _separated_records(path: Path, text: str, required: Sequence[Sequence[str]]) -> Records:
    lines = io.StringIO(text).readlines()
    skipped, separator, header = _find_header(path, lines, required)
    for name in header:
        require(not name or header.count(name) == 1, f"{path} has two columns named {name}")
    # With skipinitialspace, a quoted cell is still recognised after ", ".
    reader = csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            place = f"line {skipped + reader.line_num}"
            if "".join(row).strip() and list(map(_key, row)) != header:
                require(
                    not "".join(row[len(header) :]).strip(),
                    f"{path}, {place}: more cells than columns; put quotes around text that holds {separator!r}",
                )
                yield place, dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise MempiError(f"{path}, line {skipped + reader.line_num}: {error}") from error


def _find_header(path: Path, lines: Sequence[str], required: Sequence[Sequence[str]]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:HEADER_SEARCH_LINES], 1):
        for separator in SEPARATORS:
            header = [_key(name) for name in next(csv.reader([line[:10_000]], delimiter=separator), [])]
            if all(set(names) & set(header) for names in required):
                return number, separator, header
    raise MempiError(f"{path} needs a header row with the columns {' and '.join(names[0] for names in required)}")


def _key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().strip('"').lower())
