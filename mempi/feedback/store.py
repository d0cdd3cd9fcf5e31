"""The feedback store: a folder with the records in SQLite, which a server and an update can use at once."""

import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, fields
from pathlib import Path

from mempi.errors import MempiError, require
from mempi.feedback.records import FeedbackError, Record
from mempi.utils.files import check_format

FORMAT = 1
DATABASE = "feedback.db"
COLUMNS = ", ".join(each.name for each in fields(Record))
SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS records (number INTEGER PRIMARY KEY AUTOINCREMENT, {COLUMNS}, UNIQUE (id));
CREATE INDEX IF NOT EXISTS by_conversation ON records (conversation);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
DROPPED_AT_ONCE = 16


class FeedbackStore:
    """One thread at a time may use it. Past `max_bytes`, the oldest records are dropped."""

    def __init__(self, folder: Path, create: bool = False, max_bytes: float = float("inf")) -> None:
        self.folder = folder
        self._max_bytes = max_bytes
        path = folder / DATABASE
        require(create or path.is_file(), f"{folder} is not a feedback store; mempi-serve feedback.store=… makes one")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds what users wrote
        with self._reporting():
            self._db = sqlite3.connect(path, timeout=30, check_same_thread=False)
            if self._db.execute("SELECT 1 FROM sqlite_master").fetchone():
                check_format(str(path), self._pragma("user_version"), FORMAT)
            else:
                self._db.executescript(f"PRAGMA journal_mode = WAL; {SCHEMA}")
            self._db.execute("PRAGMA secure_delete = ON")

    def add(self, records: Sequence[Record]) -> None:
        """They outlast a killed process. The disk is not waited for, so a power cut may lose those with no score."""
        with self._writing("NORMAL"):
            marks = ", ".join("?" for _ in fields(Record))
            self._db.executemany(f"INSERT INTO records ({COLUMNS}) VALUES ({marks})", map(astuple, records))
            oldest = "DELETE FROM records WHERE number IN (SELECT number FROM records ORDER BY number LIMIT ?)"
            while self._used_bytes() > self._max_bytes and self._db.execute(oldest, (DROPPED_AT_ONCE,)).rowcount:
                pass

    def set_score(self, guidance_id: str, score: float, max_age: float) -> bool:
        """Returns once the score is on the disk: True, or False if it was already. Otherwise raises FeedbackError."""
        with self._writing("FULL"):
            found = self._db.execute("SELECT time, score FROM records WHERE id = ?", (guidance_id,)).fetchone()
            if not found:
                raise FeedbackError(404, "no guidance has this id; it may have been deleted, or dropped for room")
            given_at, earlier = found
            if earlier == score:
                return False
            if earlier is not None:
                raise FeedbackError(409, f"this guidance already has the score {earlier:g}, which stands")
            if time.time() - given_at > max_age:
                raise FeedbackError(410, f"feedback is taken for {max_age / 3600:g} hours (feedback.max_age_hours)")
            self._db.execute("UPDATE records SET score = ? WHERE id = ?", (score, guidance_id))
            return True

    def delete(self, guidance_id: str) -> None:
        """Removes a record and overwrites its text, or raises FeedbackError."""
        with self._writing("FULL"):
            if not self._db.execute("DELETE FROM records WHERE id = ?", (guidance_id,)).rowcount:
                raise FeedbackError(404, "no guidance has this id")
        with self._reporting():
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # the log still has the text

    def latest_of(self, conversation: str) -> Record | None:
        """The newest record of a conversation."""
        return next(iter(self._newest("conversation = ?", 1, conversation)), None)

    def scored(self, limit: int) -> list[Record]:
        """The newest records that have a score, oldest first."""
        return self._newest("score IS NOT NULL", limit)[::-1]

    def outcomes(self) -> list[tuple[str, float, str, float | None]]:
        """Every record's version, holdout, arm and score, oldest first."""
        with self._reporting():
            return self._db.execute("SELECT version, holdout, arm, score FROM records ORDER BY number").fetchall()

    def close(self) -> None:
        """Closes the database."""
        self._db.close()

    def _newest(self, condition: str, limit: int, *values: str) -> list[Record]:
        with self._reporting():
            query = f"SELECT {COLUMNS} FROM records WHERE {condition} ORDER BY number DESC LIMIT ?"
            return [Record(*row) for row in self._db.execute(query, (*values, limit))]

    def _pragma(self, name: str) -> int:
        return int(self._db.execute(f"PRAGMA {name}").fetchone()[0])

    def _used_bytes(self) -> int:
        return (self._pragma("page_count") - self._pragma("freelist_count")) * self._pragma("page_size")

    @contextmanager
    def _writing(self, synchronous: str) -> Iterator[None]:
        with self._reporting(), self._db:
            self._db.execute(f"PRAGMA synchronous = {synchronous}")
            self._db.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise MempiError(f"cannot use the feedback store {self.folder / DATABASE}: {error}") from error
