"""Caches a frozen model's scores and greedy replies, so that a prompt met again costs nothing."""

import json
import sqlite3
from collections.abc import Mapping
from pathlib import Path

from mempi.errors import MempiError


class ScoreCache:
    """An SQLite cache: in a file that runs can share, or, without a path, in a temporary database."""

    def __init__(self, path: str | None) -> None:
        try:
            if path:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(path or "", timeout=60)
            self._db.execute("CREATE TABLE IF NOT EXISTS scores_v1 (prompt TEXT PRIMARY KEY, scores TEXT)")
        except (OSError, sqlite3.Error) as error:
            raise MempiError(f"cannot use {path} as a score cache: {error}") from error

    def get(self, prompt: str) -> dict[str, float]:
        """The scores stored under a prompt's key, by reply; empty if there are none."""
        row = self._db.execute("SELECT scores FROM scores_v1 WHERE prompt = ?", (prompt,)).fetchone()
        return json.loads(row[0]) if row else {}

    def put(self, prompt: str, scores: Mapping[str, float]) -> None:
        """Stores the scores under a prompt's key, in place of any earlier ones."""
        with self._db:
            self._db.execute("INSERT OR REPLACE INTO scores_v1 VALUES (?, ?)", (prompt, json.dumps(scores)))
