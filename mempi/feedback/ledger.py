"""The table of the proxy's conversations. A server has one in memory, and a feedback store has one on the disk."""

import sqlite3
from dataclasses import astuple, dataclass, fields

REMEMBERED = 100_000
PRUNE_EVERY = 1000  # writes
CANDIDATES_PER_MARK = 32


@dataclass(frozen=True)
class Conversation:
    """What a conversation's requests get, and the digests (marks) by which its later turns are recognised."""

    key: str  # a digest of its name; random if it has none
    verdict: str  # as in the header x-mempi-hint
    guidance_id: str | None = None
    hint: str | None = None
    template: str | None = None  # with which the hint was first written
    time: float = 0.0  # of the last change, in seconds since 1970
    is_scored: bool = False
    opening: str | None = None  # the task, the observation, and the end user that the request named
    screenshot: str | None = None  # apart from the opening, since many agents drop it from later turns
    client: str | None = None  # the opening, and the API key that it came with
    reply: str | None = None  # the opening, and the upstream's first reply
    signature: str | None = None  # of that reply's thinking
    history: str | None = None  # all the messages of its latest request


MARKS = ("client", "reply", "signature", "history")
COLUMNS = [column.name for column in fields(Conversation)]
INDEXES = "".join(
    f"CREATE INDEX IF NOT EXISTS conversations_by_{column} ON conversations ({column});"
    for column in (*MARKS, "guidance_id")
)
SCHEMA = f"""
CREATE TABLE IF NOT EXISTS conversations (number INTEGER PRIMARY KEY AUTOINCREMENT, {", ".join(COLUMNS)}, UNIQUE (key));
{INDEXES}
"""


class Ledger:
    """The `REMEMBERED` conversations that were active last, in a database that has `SCHEMA`."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database

    @classmethod
    def in_memory(cls) -> "Ledger":
        """An empty ledger that lasts as long as the process."""
        database = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        database.executescript(SCHEMA)
        return cls(database)

    def keep(self, conversation: Conversation) -> None:
        """Adds a conversation, or replaces the one with its key."""
        placeholders = ", ".join("?" for _ in COLUMNS)
        insert = f"INSERT OR REPLACE INTO conversations ({', '.join(COLUMNS)}) VALUES ({placeholders})"
        number = self._db.execute(insert, astuple(conversation)).lastrowid or 0
        if number % PRUNE_EVERY == 0:
            newest_forgotten = "SELECT number FROM conversations ORDER BY number DESC LIMIT 1 OFFSET ?"
            self._db.execute(f"DELETE FROM conversations WHERE number <= ({newest_forgotten})", (REMEMBERED,))

    def matching(self, **values: str | None) -> list[Conversation]:
        """For each column named, the latest conversations that have that value in it."""
        conversations = []
        for column, value in values.items():
            query = f"SELECT {', '.join(COLUMNS)} FROM conversations WHERE {column} = ? ORDER BY number DESC LIMIT ?"
            conversations += [Conversation(*row) for row in self._db.execute(query, (value, CANDIDATES_PER_MARK))]
        return conversations

    def mark_scored(self, guidance_id: str) -> None:
        """Notes that a guidance has had its feedback."""
        self._db.execute("UPDATE conversations SET is_scored = 1 WHERE guidance_id = ?", (guidance_id,))
