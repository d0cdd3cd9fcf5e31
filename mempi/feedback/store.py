"""The feedback store: a folder with the records in SQLite, which a server and an update can use at once."""

import logging
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, fields
from pathlib import Path

from mempi.errors import MempiError, require
from mempi.feedback import ledger
from mempi.feedback.folder import DATABASE, create_private, make_private
from mempi.feedback.ledger import Conversation, Ledger
from mempi.feedback.records import FeedbackError, Record
from mempi.utils.files import check_format

log = logging.getLogger(__name__)

FORMAT = 2  # format 1 had no conversations; a server adds their table
COLUMNS = ", ".join(each.name for each in fields(Record))
SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS records (number INTEGER PRIMARY KEY AUTOINCREMENT, {COLUMNS}, UNIQUE (id));
CREATE INDEX IF NOT EXISTS by_conversation ON records (conversation);
{ledger.SCHEMA}
CREATE TRIGGER IF NOT EXISTS forget_conversation AFTER DELETE ON records
    BEGIN DELETE FROM conversations WHERE guidance_id = old.id; END;
CREATE TRIGGER IF NOT EXISTS score_conversation AFTER UPDATE OF score ON records
    BEGIN UPDATE conversations SET is_scored = 1 WHERE guidance_id = new.id; END;
PRAGMA user_version = {FORMAT};
COMMIT;
"""
DROPPED_AT_ONCE = 16
UNRECORDED_AND_OLDER = (
    "guidance_id IS NULL AND time <= ifnull((SELECT time FROM records ORDER BY number LIMIT 1), time)"
)


class FeedbackStore:
    """One thread at a time may use it. A server opens it with `create`, which also brings it to the newest format.

    Past `max_bytes`, or the size that it had when it was opened if that is more, the oldest records are dropped.
    """

    def __init__(self, folder: Path, create: bool = False, max_bytes: float = float("inf")) -> None:
        self.folder = folder
        path = folder / DATABASE
        require(create or path.is_file(), f"{folder} is not a feedback store; mempi-serve feedback.store=… makes one")
        if create:
            create_private(folder)
        try:
            make_private(folder)
        except MempiError as error:
            if create:
                raise
            log.warning("%s", error)  # reading it adds nothing that others could see
        with self._reporting():
            self._db = sqlite3.connect(path, timeout=30, check_same_thread=False)
            is_empty = not self._db.execute("SELECT 1 FROM sqlite_master").fetchone()
            if not is_empty:
                check_format(str(path), self._pragma("user_version"), FORMAT)
            if is_empty or (create and self._pragma("user_version") < FORMAT):
                self._db.executescript(f"PRAGMA journal_mode = WAL; {SCHEMA}")
            self._db.execute("PRAGMA secure_delete = ON")
            # One start without the usual feedback.max_mib must not cost most of a large store.
            self._max_bytes = max(max_bytes, self._used_bytes())
        self._ledger = Ledger(self._db)

    def add(self, records: Sequence[Record]) -> None:
        """They outlast a killed process. The disk is not waited for, so a power cut may lose those with no score."""
        with self._writing("NORMAL"):
            marks = ", ".join("?" for _ in fields(Record))
            self._db.executemany(f"INSERT INTO records ({COLUMNS}) VALUES ({marks})", map(astuple, records))
            self._make_room()

    def keep_conversation(self, conversation: Conversation) -> None:
        """Stores one of the proxy's conversations, unless its record is gone: a deleted hint must not come back."""
        with self._writing("NORMAL"):
            record = self._db.execute("SELECT 1 FROM records WHERE id = ?", (conversation.guidance_id,)).fetchone()
            if record or not conversation.guidance_id:
                self._ledger.keep(conversation)
                self._make_room()

    def conversations(self, **values: str | None) -> list[Conversation]:
        """The proxy's conversations, as `Ledger.matching` finds them."""
        with self._reporting():
            return self._ledger.matching(**values)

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
            is_deleted = self._db.execute("DELETE FROM records WHERE id = ?", (guidance_id,)).rowcount
        with self._reporting():
            is_blocked, *_ = self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()  # the log has the text
        if is_blocked:
            raise FeedbackError(503, "another program is reading the store, so the text is still there; delete again")
        if not is_deleted:
            raise FeedbackError(404, "no guidance has this id")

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

    def _make_room(self) -> None:
        """Drops the oldest records, whose conversations go with them, and older conversations that have no record."""
        while self._used_bytes() > self._max_bytes:
            dropped = 0
            for table, condition in (("records", "1"), ("conversations", UNRECORDED_AND_OLDER)):
                oldest = f"SELECT number FROM {table} WHERE {condition} ORDER BY number LIMIT {DROPPED_AT_ONCE}"
                dropped += self._db.execute(f"DELETE FROM {table} WHERE number IN ({oldest})").rowcount
            if not dropped:
                return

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
