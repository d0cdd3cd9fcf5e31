"""Paid work, written down as it arrives, so that an interruption loses none of it."""

import glob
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
        self.replays = True  # False while faults are retried, as a kept reply may have been their cause
        self.taken = 0  # records given back so far

    @property
    def path(self) -> Path | None:
        """The file in use."""
        return self._path

    @contextmanager
    def kept_in(self, path: Path, keep: bool = False) -> Iterator[None]:
        """Uses that file for a piece of work. Unless told to `keep` it, it removes it once the block has finished.

        Other ranks' files, `<path>.<rank>`, are removed with it.
        """
        outer = self._path, self._earlier
        with self._lock:
            self._path = path
            self._earlier = _read(path)
        try:
            yield
        finally:
            with self._lock:
                self._path, self._earlier = outer
        for each in () if keep else [path, *path.parent.glob(f"{glob.escape(path.name)}.*")]:
            each.unlink(missing_ok=True)

    def follow(self, path: Path | None, replays: bool) -> None:
        """For another rank, which uses the file that rank 0 names until it names another."""
        with self._lock:
            self.replays = replays
            if path != self._path:
                self._path = path
                self._earlier = _read(path) if path else {}

    def take(self, key: str) -> Any:
        """A record that an earlier process added under this key, or None."""
        with self._lock:
            waiting = self._earlier.get(key) if self.replays else None
            self.taken += bool(waiting)
            return waiting.popleft() if waiting else None

    def add(self, key: str, record: Any) -> None:
        """The record is anything that JSON can hold. Any thread may call this."""
        with self._lock:
            if self._path:
                append_record(self._path, key, record)


def append_record(path: Path, key: Any, record: Any) -> None:
    """Starts a new line, since a run that was killed may have left half of one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write("\n" + json.dumps([key, record]))


def read_records(path: Path) -> Iterator[tuple[Any, Any]]:
    """What `append_record` wrote whole."""
    if path.exists():
        with path.open("rb") as lines:
            for line in lines:
                with suppress(TypeError, ValueError):
                    key, record = json.loads(line)
                    yield key, record


def _read(path: Path) -> dict[str, deque[Any]]:
    records: dict[str, deque[Any]] = {}
    for key, record in read_records(path):
        records.setdefault(key, deque()).append(record)
    return records
