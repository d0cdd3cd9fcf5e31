"""Reads the tables in a workbook from Excel or LibreOffice."""

import io
import json
import logging
import subprocess
import sys
import zipfile
from pathlib import Path

from mempi.errors import MempiError, first_line, require
from mempi.formats.tables.rows import HEADER_SEARCH_LINES, NoHeaderError, Records, Required, is_header, records_of
from mempi.utils.libraries import require_library

log = logging.getLogger(__name__)

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MAX_MEMORY_BYTES = 2 * 2**30
MAX_SECONDS = 120
_ZIP = b"PK\x03\x04"
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"
_PROGRAM = Path(__file__).with_name("workbook_process.py")


def is_workbook(raw: bytes) -> bool:
    """Whether the bytes start as a workbook's do."""
    return raw.startswith((_ZIP, _OLD_EXCEL))


def workbook_records(path: Path, raw: bytes, required: Required, limit: int) -> Records:
    """The records of every visible sheet that has the required columns. `limit` is the most unpacked bytes."""
    tables = []
    others = []
    for sheet, rows in _sheets(path, raw, limit).items():
        placed = [(f"sheet {sheet!r}, row {number}", cells) for number, cells in rows]
        top = [is_header(cells, required) for _, cells in rows[:HEADER_SEARCH_LINES]]
        if any(top):
            (_, header), *below = placed[top.index(True) :]
            tables.append(records_of(f"{path}, sheet {sheet!r}", header, below))
        elif rows:
            others.append(sheet)
    if not tables:
        raise NoHeaderError(str(path), required)
    for sheet in others:
        log.warning("%s, so it is left out", NoHeaderError(f"{path}, sheet {sheet!r}", required))
    return (record for table in tables for record in table)


def _sheets(path: Path, raw: bytes, limit: int) -> dict[str, list[tuple[int, list[str]]]]:
    """Each visible sheet's rows that are not blank, after their numbers."""
    require_library("python-calamine", f"reading the workbook {path}")
    if raw.startswith(_ZIP):
        try:
            size = sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(raw)).infolist())
        except (NotImplementedError, ValueError, zipfile.BadZipFile) as error:
            raise _unreadable(path, first_line(error)) from error
        require(size <= limit, f"{path} unpacks to more than the limit of {limit // 2**20} MiB")
    command = [sys.executable, "-P", str(_PROGRAM), str(MAX_MEMORY_BYTES), str(limit)]
    try:
        done = subprocess.run(command, input=raw, capture_output=True, timeout=MAX_SECONDS)
    except subprocess.TimeoutExpired as error:
        raise MempiError(f"{path} takes over {MAX_SECONDS} seconds to read; save it as CSV") from error
    require(
        done.returncode >= 0 and b"MemoryError" not in done.stderr,  # in the library, a failed allocation aborts
        f"{path} needs more than the limit of {MAX_MEMORY_BYTES // 2**20} MiB of memory; "
        "delete any stray cells far from the table, or save it as CSV",
    )
    if done.returncode:
        raise _unreadable(path, done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:200])
    return dict(json.loads(done.stdout))


def _unreadable(path: Path, cause: str) -> MempiError:
    return MempiError(f"{path} cannot be read as a workbook ({cause}); save it again as .xlsx or CSV")
