"""Reads a table that is text: cells between commas, semicolons, tabs or bars, or a Markdown table."""

import csv
import io
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path

from mempi.errors import MempiError, require
from mempi.formats.tables.rows import (
    HEADER_SEARCH_LINES,
    NoHeaderError,
    Records,
    Required,
    column_key,
    is_header,
    records_of,
)
from mempi.utils.libraries import require_library

log = logging.getLogger(__name__)

SEPARATORS = ",;\t|"
MAX_HEADER_CHARS = 10_000
QUOTING = 'To start a cell with a quote mark, write it as """Go"" is last". A workbook or JSON needs no such care'
_MARKDOWN_RULE = re.compile(r"(?=.*\|)(?=.*-)[\s|:+-]+")

Rows = Iterator[tuple[str, list[str]]]


def separated_records(path: Path, text: str, required: Required) -> Records:
    """Each row under the header as a record, after the line on which it starts. `path` names the file in errors."""
    lines = io.StringIO(text).readlines()
    for number, line in enumerate(lines[:HEADER_SEARCH_LINES], 1):
        separator = _separator(path, line[:MAX_HEADER_CHARS], required)
        header = next(csv.reader([line[:MAX_HEADER_CHARS]], delimiter=separator), [])
        if not is_header(header, required):
            continue
        below = lines[number:]
        if separator == "|" and below and _MARKDOWN_RULE.fullmatch(below[0]):
            header = _markdown_cells(line)
            return records_of(str(path), header, _markdown_rows(path, below, number + 1, header))
        return records_of(str(path), header, _rows(path, below, number + 1, separator, len(header)))
    raise NoHeaderError(str(path), required)


def _separator(path: Path, line: str, required: Required) -> str:
    """The separator of a line that may be the header, or a comma if it has one column.

    The rows have no say, since their prose is full of commas. Nor has the comma in a name such as "Cost, EUR".
    """
    require_library("clevercsv", f"reading the table {path}")
    from clevercsv import Detector

    names = set(chain(*required))
    pieces = re.split(f"([{SEPARATORS}])", line)
    beside_names = {piece for pair in pairwise(pieces) if names & set(map(column_key, pair)) for piece in pair}
    offered = [each for each in SEPARATORS if each in beside_names] or [","]
    dialect = Detector().detect(line, delimiters=offered)
    return (dialect and dialect.delimiter) or offered[0]  # there is no dialect if two ways of quoting tie


def _rows(path: Path, lines: Sequence[str], first: int, separator: str, width: int) -> Rows:
    """The rows of `lines`, which start at line `first` of the file, with quotes as spreadsheets write them."""
    warned = False
    for start, end, row in _parsed(path, lines, first, separator):
        place = f"line {first + start}"
        is_one_typed_line = width == 1 and end - start == 1 and not lines[start].lstrip().startswith('"')
        if is_one_typed_line:  # a list under a heading, whose commas are prose
            yield place, [lines[start].strip()]
            continue
        require(
            not "".join(row[width:]).strip(),
            f"{path}, {place}: more cells than columns; put quotes around text that holds {separator!r}",
        )
        if not warned and _swallows_rows(row, lines[start:end], separator, width):
            joined = f"{path}, {place}: a quote mark joins the lines up to {first + end - 1}, which look like rows"
            # Text that spans lines often holds a comma or a semicolon, and hardly ever a tab or a bar.
            require(separator in ",;", f"{joined}. {QUOTING}")
            log.warning("%s. They are read as one. %s", joined, QUOTING)
            warned = True
        yield place, row


def _parsed(path: Path, lines: Sequence[str], first: int, separator: str) -> list[tuple[int, int, list[str]]]:
    """Each row, after the start and the end of its slice of `lines`."""
    # With skipinitialspace, a quoted cell is still recognised after ", ".
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    rows = []
    start = 0
    # The csv module's bound on a cell is one for the whole process, and is below some of mempi's own limits.
    bound = csv.field_size_limit(2**31 - 1)
    try:
        for row in reader:
            rows.append((start, reader.line_num, row))
            start = reader.line_num
    except csv.Error as error:
        cause = f"a cell starts with a quote mark and does not end with one ({error})".replace("\t", "\\t")
        raise MempiError(f"{path}, line {first + start}: {cause}. {QUOTING}") from error
    finally:
        csv.field_size_limit(bound)
    return rows


def _swallows_rows(row: Sequence[str], lines: Sequence[str], separator: str, width: int) -> bool:
    """Whether a quoted cell runs over several lines, each of which would pass for a row."""
    if not any("\n" in cell and separator in cell for cell in row):
        return False
    is_indented = not lines[0].startswith(separator) and any(line.startswith(separator) for line in lines)
    return not is_indented and all(0 < line.strip().count(separator) < width for line in lines if line.strip())


def _markdown_rows(path: Path, lines: Sequence[str], first: int, header: Sequence[str]) -> Rows:
    """The rows of every table in `lines`, which start with the rule under the header. Other text is skipped."""
    keys = list(map(column_key, header))
    above = ""
    for number, (line, below) in enumerate(pairwise([*lines, ""]), first):
        in_table = "|" in above
        above = line
        is_text = "|" not in line and (not in_table or line.startswith(("#", "```")))
        if is_text or not line.strip() or _MARKDOWN_RULE.fullmatch(line):
            continue
        row = _markdown_cells(line)
        starts_table = not in_table and _MARKDOWN_RULE.fullmatch(below)
        require(
            not starts_table or list(map(column_key, row)) == keys,
            f"{path}, line {number}: a second table has other columns; keep it in a file of its own",
        )
        require(
            not "".join(row[len(header) :]),
            f"{path}, line {number}: more cells than columns; write a bar within a cell as \\|",
        )
        yield f"line {number}", row


def _markdown_cells(line: str) -> list[str]:
    """In Markdown a quote mark is plain text, and a backslash keeps a bar within its cell."""
    cells = re.split(r"(?<!\\)\|", line.strip().removeprefix("|"))
    return [cell.strip().replace("\\|", "|") for cell in (cells if cells[-1] else cells[:-1])]
