"""The ranks of a run, and the messages between them.

Messages are JSON in a key-value store, and a wait for one has no time limit, so a slow episode cannot trip a
collective's time-out. Heartbeats tell a slow rank from a dead one.
"""

import json
import logging
import os
import sys
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from subprocess import Popen
from threading import Event, Thread
from typing import Any, TypeVar

from mempi.errors import MempiError
from mempi.utils.spending import Meter
from mempi.utils.timing import timed

log = logging.getLogger(__name__)

T = TypeVar("T")

BEAT_SECONDS = 0.5
GRACE_SECONDS = 15.0
PIECE_BYTES = 4 * 2**20  # the store takes no more than 8 MiB at once


class Team:
    """Without a store, one process on its own. Only the first `players` ranks play episodes."""

    def __init__(self, store: Any = None, rank: int = 0, size: int = 1, local_rank: int = 0, players: int = 0) -> None:
        self.store = store
        self.rank = rank
        self.size = size
        self.local_rank = local_rank
        self.players = min(players or size, size)
        self.failure: str | None = None
        self.meetings = 0  # calls of `gather`, which all ranks count alike
        self.meter: Meter | None = None
        self.on_beat: Callable[[Any], None] = lambda store: None
        self._counts = Counter[str]()
        self._leaving = Event()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[T]) -> list[T]:
        return list(items[self.rank :: self.players]) if self.rank < self.players else []

    def send(self, rank: int, message: object) -> None:
        packed = zlib.compress(json.dumps(message).encode(), 1)
        key = self._key(self.rank, rank)
        pieces = [packed[start : start + PIECE_BYTES] for start in range(0, len(packed), PIECE_BYTES)]
        for number, piece in enumerate(pieces):
            self.store.set(f"{key}/{number}", piece)
        self.store.set(key, str(len(pieces)))
        self._counts[f"{self.rank}>{rank}"] += 1

    def has_mail(self, rank: int) -> bool:
        return bool(self.store.check([self._key(rank, self.rank)]))

    def receive(self, rank: int) -> Any:
        self.wait_until(lambda: self.has_mail(rank))
        key = self._key(rank, self.rank)
        names = [f"{key}/{number}" for number in range(int(self.store.get(key)))]
        packed = b"".join(map(self.store.get, names))
        for name in (key, *names):
            self.store.delete_key(name)
        self._counts[f"{rank}>{self.rank}"] += 1
        return json.loads(zlib.decompress(packed))

    def wait_until(self, ready: Callable[[], object]) -> None:
        pause = 0.001
        with timed("waiting for other ranks"):
            while not ready():
                if self.failure:
                    raise MempiError(self.failure)
                time.sleep(pause := min(pause * 1.5, 0.05))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        self.meetings += 1
        if not self.leads:
            self.sync_spending()
            self.send(0, value)
            return list(self.receive(0))
        values = [value, *map(self.receive, range(1, self.size))]
        self.sync_spending()
        for rank in range(1, self.size):
            self.send(rank, values)
        return values

    def order(self, job: str, **arguments: object) -> None:
        for rank in range(1, self.size):
            self.send(rank, [job, arguments])

    def orders(self) -> Iterator[tuple[str, dict[str, Any]]]:
        while (order := self.receive(0))[0] != "leave":
            yield order[0], order[1]

    def sync_spending(self, store: Any = None) -> None:
        if self.meter and (store := store or self.store):
            store.set(f"spent/{self.rank}", json.dumps(self.meter.own))
            keys = [f"spent/{rank}" for rank in range(self.size) if rank != self.rank]
            self.meter.hear([json.loads(each) for each in store.multi_get(keys)] if store.check(keys) else [])

    def watch(self, children: dict[int, "Popen[bytes]"], timeout: float) -> None:
        Thread(target=self._watch, args=(self.store.clone(), children, timeout), daemon=True).start()

    def fail(self, cause: str) -> None:
        """The first cause that any rank gives is the one that all report."""
        with suppress(RuntimeError):
            cause = self.store.compare_set("failure", "", cause).decode()
        self.failure = self.failure or cause

    def leave(self) -> None:
        self._leaving.set()

    def _key(self, sender: int, receiver: int) -> str:
        return f"mail/{sender}>{receiver}/{self._counts[f'{sender}>{receiver}']}"

    def _watch(self, store: Any, children: dict[int, "Popen[bytes]"], timeout: float) -> None:
        heard = {rank: (0, time.monotonic()) for rank in (range(1, self.size) if self.leads else [0])}
        while not self.failure and not self._leaving.wait(BEAT_SECONDS):
            try:
                store.add(f"beat/{self.rank}", 1)
                self.sync_spending(store)
                self.on_beat(store)
                if store.check(["failure"]):
                    self.failure = store.get("failure").decode()
                for rank, child in children.items():
                    if child.poll():
                        self.fail(f"rank {rank} died, with exit status {child.returncode}")
                for rank, (count, since) in heard.items():
                    if (now := store.add(f"beat/{rank}", 0)) != count:
                        heard[rank] = now, time.monotonic()
                    elif time.monotonic() - since > timeout:
                        self.fail(f"rank {rank} has not been heard from for {timeout:g} s (distributed.timeout)")
            except OSError as error:
                self.fail(f"rank {self.rank}: {error}")
            except RuntimeError:
                self.failure = self.failure or "rank 0 is gone"
        # The main thread may be inside a collective that will never end.
        if not self._leaving.wait(GRACE_SECONDS):
            print(f"error: {self.failure}", file=sys.stderr, flush=True)
            os._exit(1)
