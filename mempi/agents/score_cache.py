"""Caches a frozen model's scores and replies, so that a prompt met again costs nothing."""

import json
import sqlite3
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from threading import Lock
from typing import Any

from mempi.errors import MempiError
from mempi.llm.replies import reply_from
from mempi.types import Reply


class ScoreCache:
    """An SQLite cache for any thread: in a file that runs can share, or, without a path, in a temporary database."""

    def __init__(self, path: str | None) -> None:
        self._path = path
        self._lock = Lock()
        try:
            if path:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(path or "", timeout=60, check_same_thread=False)
        except (OSError, TypeError, sqlite3.Error) as error:
            raise MempiError(f"cannot use {path} as a score cache: {error}") from error
        self._run("CREATE TABLE IF NOT EXISTS scores_v1 (prompt TEXT PRIMARY KEY, scores TEXT)")
        self._run("CREATE TABLE IF NOT EXISTS replies_v1 (request TEXT PRIMARY KEY, reply TEXT)")

    def get(self, prompt: str) -> dict[str, float]:
        """The scores stored under a prompt's key, by reply; empty if there are none."""
        row = self._run("SELECT scores FROM scores_v1 WHERE prompt = ?", prompt)
        return json.loads(row[0]) if row else {}

    def put(self, prompt: str, scores: Mapping[str, float]) -> None:
        """Stores the scores under a prompt's key, in place of any earlier ones."""
        self._run("INSERT OR REPLACE INTO scores_v1 VALUES (?, ?)", prompt, json.dumps(scores))

    def get_reply(self, request: str) -> Reply | None:
        """The reply stored under a request's key, if any."""
        row = self._run("SELECT reply FROM replies_v1 WHERE request = ?", request)
        return reply_from(json.loads(row[0])) if row else None

    def put_reply(self, request: str, reply: Reply) -> None:
        """Stores the reply under a request's key."""
        self._run("INSERT OR REPLACE INTO replies_v1 VALUES (?, ?)", request, json.dumps(asdict(reply)))

    def _run(self, statement: str, *values: str) -> Any:
        try:
            with self._lock, self._db:
                return self._db.execute(statement, values).fetchone()
        except sqlite3.Error as error:
            raise MempiError(f"cannot use {self._path} as a score cache: {error}") from error
