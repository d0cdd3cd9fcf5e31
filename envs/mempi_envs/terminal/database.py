"""One episode's database: a table, and an account that can reach nothing else."""

import hashlib
import heapq
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from mempi.errors import BrokenTaskError
from mempi_envs.terminal.mariadb import Server

MAX_ROWS = 1000
MAX_OUTPUT_CHARS = 8000
GRANTS = "SELECT, INSERT, UPDATE, DELETE, CREATE, DROP, ALTER, INDEX, CREATE VIEW, CREATE TEMPORARY TABLES"
CONNECTION_LOST = (2006, 2013)
# Both benchmarks took their hashes with GROUP_CONCAT, which MySQL cuts at this many bytes.
HASHED_BYTES = 1024


@dataclass(frozen=True)
class Table:
    """The table that a database task starts with."""

    name: str
    columns: Sequence[tuple[str, str]]  # name and type
    rows: Sequence[Sequence[Any]]


class Database:
    """A new database that holds `table`. The agent's statements are stopped after `seconds` without an answer."""

    def __init__(self, server: Server, table: Table, seconds: float) -> None:
        self._server = server
        self._table = table
        self._seconds = seconds
        self._name = f"mempi{secrets.token_hex(8)}"
        self._password = secrets.token_hex(16)
        self._admin = server.connect()
        self._agent: Any = None
        try:
            self._administer(f"CREATE DATABASE {self._name} CHARACTER SET utf8mb4")
            for account in self._accounts:
                self._administer(f"CREATE USER {account} IDENTIFIED BY '{self._password}'")
                self._administer(f"GRANT {GRANTS} ON {self._name}.* TO {account}")
            self._agent = self._log_in()
            self._fill()
        except BaseException:
            self.close()
            raise

    @property
    def is_mariadb(self) -> bool:
        """Whether the server is MariaDB, and not MySQL."""
        return "MariaDB" in self._admin.get_server_info()

    def execute(self, statement: str) -> tuple[str, bool]:
        """What the statement returned, and whether it failed. A server that is gone raises instead."""
        import pymysql

        session = self._agent.thread_id()
        try:
            cursor = self._agent.cursor(pymysql.cursors.SSCursor)
            changed = cursor.execute(statement.encode(errors="replace"))
            if cursor.description is None:
                return f"OK, rows changed: {changed}", False
            rows = list[tuple[Any, ...]]()
            size = 0
            while len(rows) < MAX_ROWS and size < MAX_OUTPUT_CHARS and (row := cursor.fetchone()) is not None:
                rows.append(tuple(map(_plain, row)))
                size += len(repr(rows[-1]))
            if cursor.fetchone() is None and size < MAX_OUTPUT_CHARS:
                return repr(rows), False
            self._administer(f"KILL QUERY {session}")
            with suppress(pymysql.OperationalError):
                cursor.close()  # reads what was already sent, up to the interruption
            shown = f"{repr(rows)[:MAX_OUTPUT_CHARS]}\n[the rest of the output is cut]", False
        except pymysql.Error as error:
            self._administer("SELECT 1")
            if self._agent.open and error.args[0] not in CONNECTION_LOST:
                return f"Error: {error.args[-1]}".replace(self._name, "db"), True
            shown = "[stopped: out of time]", True
        self._end(session)
        self._agent = self._log_in()
        return shown

    def table_hash(self) -> str | None:
        """The benchmarks' fingerprint of the committed table; None if it or one of its columns is gone."""
        import pymysql

        self._end(self._agent.thread_id())  # it may hold locks
        self._agent = self._log_in()
        columns = ", ".join(_quote(name) for name, _ in self._table.columns)
        source = f"{self._name}.{_quote(self._table.name)}"
        try:
            with self._admin.cursor(pymysql.cursors.SSCursor) as cursor:
                # MySQL has no MD5() from 9.6 on.
                cursor.execute(f"SELECT CAST(CONCAT_WS(',', {columns}) AS BINARY) FROM {source}")
                first = heapq.nsmallest(HASHED_BYTES, (_md5(row or b"")[:5] for (row,) in cursor))
        except (pymysql.ProgrammingError, pymysql.OperationalError):
            self._administer("SELECT 1")
            return None
        return _md5(",".join(first)[:HASHED_BYTES].encode())

    def close(self) -> None:
        """Drops the database and its account, ignoring the server's errors."""
        import pymysql

        with suppress(pymysql.Error):
            if self._agent:
                self._end(self._agent.thread_id())
            self._administer(f"DROP DATABASE IF EXISTS {self._name}")
            self._administer(f"DROP USER IF EXISTS {', '.join(self._accounts)}")
        with suppress(pymysql.Error):
            self._admin.close()

    @property
    def _accounts(self) -> list[str]:
        # Many servers have an anonymous account at localhost, which would win over one at any host.
        return [f"'{self._name}'@'{host}'" for host in ("%", "localhost")]

    def _log_in(self) -> Any:
        account = {"user": self._name, "password": self._password, "database": self._name}
        return self._server.connect(**account, read_timeout=self._seconds)

    def _end(self, session: int) -> None:
        import pymysql

        with suppress(pymysql.OperationalError):  # it has ended already
            self._administer(f"KILL {session}")
        with suppress(pymysql.Error):
            self._agent.close()

    def _fill(self) -> None:
        import pymysql

        table = self._table
        cursor = self._agent.cursor()
        columns = ", ".join(f"{_quote(name)} {kind}" for name, kind in table.columns)
        values = ", ".join(f"({', '.join(map(self._agent.escape, row))})" for row in table.rows)
        try:
            cursor.execute(f"CREATE TABLE {_quote(table.name)} ({columns})")
            if values:
                cursor.execute(f"INSERT INTO {_quote(table.name)} VALUES {values}")
        except pymysql.Error as error:
            self._administer("SELECT 1")
            raise BrokenTaskError(f"its table cannot be made: {error.args[-1]}") from error

    def _administer(self, statement: str) -> Any:
        with self._admin.cursor() as cursor:
            cursor.execute(statement)
            return cursor.fetchall()


def _md5(data: bytes) -> str:
    return hashlib.md5(data, usedforsecurity=False).hexdigest()


def _quote(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def _plain(value: Any) -> Any:
    if isinstance(value, Decimal):
        return float(value)
    return value if value is None or isinstance(value, int | float | str) else str(value)
