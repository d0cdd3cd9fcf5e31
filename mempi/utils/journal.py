"""Paid work, written down as it arrives, so that an interruption loses none of it."""

import json
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Lock
from typing import Any


class Journal:
    """Episodes and endpoints' replies, by a key of what was asked. Outside `kept_in` it holds and writes nothing.

    Only what an earlier process left is given back, and each record once, so that a request that is made twice in one
    run still gets two independent answers.
    """

    def __init__(self) -> None:
        self._path: Path | None = None
        self._earlier: dict[str, deque[Any]] = {}
        self._lock = Lock()

    @contextmanager
    def kept_in(self, path: Path) -> Iterator[None]:
        """Uses that file for a piece of work. It is removed once the block has finished, and stays if it fails."""
        outer = self._path, self._earlier
        with self._lock:
            self._path = path
            self._earlier = _read(path)
        try:
            yield
        finally:
            with self._lock:
                self._path, self._earlier = outer
        path.unlink(missing_ok=True)

    def take(self, key: str) -> Any:
        """A record that an earlier process added under this key, or None."""
        with self._lock:
            waiting = self._earlier.get(key)
            return waiting.popleft() if waiting else None

    def add(self, key: str, record: Any) -> None:
        """The record is anything that JSON can hold. Any thread may call this."""
        with self._lock:
            if self._path:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with self._path.open("a", encoding="utf-8") as file:
                    file.write("\n" + json.dumps([key, record]))


def _read(path: Path) -> dict[str, deque[Any]]:
    records: dict[str, deque[Any]] = {}
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(TypeError, ValueError):  # the half line of a run that was killed
            key, record = json.loads(line)
            records.setdefault(key, deque()).append(record)
    return records
