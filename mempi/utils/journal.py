"""Endpoints' replies, written down as they arrive, so that an interrupted piece of work loses none of them."""

import glob
import json
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock
from typing import Any


@dataclass
class Book:
    """One piece of work's file, and what an earlier process left in it."""

    path: Path | None = None
    earlier: dict[str, deque[Any]] = field(default_factory=dict)
    taken: int = 0  # records given back so far


_OWN_BOOK: ContextVar[Book | None] = ContextVar("book", default=None)
# False within a retry, as a kept reply may have been the cause of the fault.
REPLAYS: ContextVar[bool] = ContextVar("replays", default=True)


class Journal:
    """Endpoints' replies, by a key of what was asked. Outside `kept_in` it holds and writes nothing.

    Only what an earlier process left is given back, and each record once, so that a request that is made twice in one
    run still gets two independent answers.
    """

    def __init__(self) -> None:
        self._book = Book()
        self._lock = Lock()

    @property
    def book(self) -> Book:
        """The one in use."""
        return _OWN_BOOK.get() or self._book

    @contextmanager
    def kept_in(self, path: Path, keep: bool = False) -> Iterator[None]:
        """Uses that file for a piece of work. Unless told to `keep` it, it removes it once the block has finished.

        Other ranks' files, `<path>.<rank>`, are removed with it.
        """
        outer = self._book
        self._book = Book(path, _read(path))
        try:
            yield
        finally:
            with self._lock:
                self._book = outer
        for each in () if keep else [path, *path.parent.glob(f"{glob.escape(path.name)}.*")]:
            each.unlink(missing_ok=True)

    @contextmanager
    def kept_in_this_context(self, path: Path) -> Iterator[None]:
        """`kept_in`, for one of several pieces of work at once. It serves this `contextvars` context and its copies."""
        book = Book(path, _read(path))
        _OWN_BOOK.set(book)
        yield
        with self._lock:
            book.path = None
        path.unlink(missing_ok=True)

    def follow(self, path: Path | None) -> None:
        """For another rank, which uses the file that rank 0 names until it names another."""
        if path != self._book.path:
            self._book = Book(path, _read(path) if path else {})

    def take(self, key: str) -> Any:
        """A record that an earlier process added under this key, or None."""
        with self._lock:
            book = self.book
            waiting = book.earlier.get(key) if REPLAYS.get() else None
            book.taken += bool(waiting)
            return waiting.popleft() if waiting else None

    def add(self, key: str, record: Any) -> None:
        """The record is anything that JSON can hold. Any thread may call this."""
        with self._lock:
            if path := self.book.path:
                append_record(path, key, record)


def context_with_replays(replays: bool) -> Context:
    """A copy of this `contextvars` context, in which journals do or do not give back what they have kept."""
    variables = copy_context()
    variables.run(REPLAYS.set, replays)
    return variables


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
