"""The table's files: append-only JSON Lines, with a pair of files for each process that writes.

No two processes write one file, so the table needs no lock, and is safe on a cluster's file system.
`<writer>.jsonl` has the rows. `<writer>.traces` has what is long: steps, messages, token ids and screenshots.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

from mempi.episodes.records import Record
from mempi.errors import MempiError
from mempi.utils.files import check_format, json_object

FORMAT = 1
ROWS = ".jsonl"
TRACES = ".traces"


class Place(NamedTuple):
    """Where a row begins."""

    writer: str
    offset: int


class RowFiles:
    """Appends this process's rows, and reads everyone's. Any thread may use it."""

    def __init__(self, folder: Path, rank: int = 0) -> None:
        self.folder = folder
        self.writer: str | None = None  # this process's name, once it has written
        self._rank = rank
        self._bytes_read: dict[str, int] = {}
        self._lock = Lock()

    def writers(self) -> list[str]:
        """All that have files, the earliest first."""
        return sorted(path.stem for path in self.folder.glob(f"[0-9]*{ROWS}"))

    def append(self, rows: Sequence[tuple[Record, Any]]) -> list[Place]:
        """Writes each row with its trace, which may be None. A trace goes first, so a kill leaves no row without."""
        with self._lock:
            writer = self._own_writer()
            traces = [trace for _, trace in rows if trace is not None]
            trace_offsets = iter(self._append_lines(writer + TRACES, traces))
            records = [
                {"format": FORMAT, **row, "trace": None if trace is None else next(trace_offsets)}
                for row, trace in rows
            ]
            return [Place(writer, offset) for offset in self._append_lines(writer + ROWS, records)]

    def new_rows(self, writers: Iterable[str]) -> Iterator[tuple[Place, Record]]:
        """What other writers have added since the last call."""
        for writer in writers:
            if writer == self.writer:
                continue
            for place, row, end in self._rows_from(writer, self._bytes_read.get(writer, 0)):
                self._bytes_read[writer] = end
                yield place, row

    def all_rows(self) -> Iterator[tuple[Place, Record]]:
        """Every row of every writer, one at a time."""
        for writer in self.writers():
            yield from ((place, row) for place, row, _ in self._rows_from(writer, 0))

    def row(self, place: Place) -> Record:
        """The row at that place."""
        return self._line(place.writer + ROWS, place.offset)

    def trace(self, place: Place, row: Record) -> Record:
        """The long part of the row at that place."""
        return self._line(place.writer + TRACES, row["trace"])

    def _own_writer(self) -> str:
        """A restart begins new files, and so never writes on after the half line that a kill may leave."""
        if self.writer is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            numbers = [int(writer.partition("-")[0]) for writer in self.writers()]
            self.writer = f"{max(numbers, default=0) + 1:05d}-rank{self._rank}"
            (self.folder / (self.writer + ROWS)).touch()
        return self.writer

    def _append_lines(self, name: str, records: Sequence[Any]) -> list[int]:
        """Returns the offset of each line. The file is closed each time, which shows it to other machines."""
        if not records:
            return []
        offsets = []
        with (self.folder / name).open("ab") as file:
            for record in records:
                offsets.append(file.tell())
                file.write(json.dumps(record).encode() + b"\n")
        return offsets

    def _rows_from(self, writer: str, offset: int) -> Iterator[tuple[Place, Record, int]]:
        """Each whole row, with the offset of the next."""
        path = self.folder / (writer + ROWS)
        with path.open("rb") as file:
            file.seek(offset)
            for line in file:
                if not line.endswith(b"\n"):  # it is being written, or a kill cut it short
                    return
                place = Place(writer, offset)
                offset += len(line)
                if row := json_object(line):
                    check_format(str(path), row.get("format"), FORMAT)
                    yield place, row, offset

    def _line(self, name: str, offset: int) -> Record:
        path = self.folder / name
        try:
            with path.open("rb") as file:
                file.seek(offset)
                record: Record = json.loads(file.readline())
        except (OSError, ValueError) as error:
            raise MempiError(
                f"{path} is missing or damaged at byte {offset}. Restore it, or start afresh with fresh=true"
            ) from error
        return record
