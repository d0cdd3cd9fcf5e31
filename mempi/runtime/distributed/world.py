"""The ranks of a run, and the messages between them.

Messages are JSON in the queues of `torch.distributed`'s store. A wait for one has no time limit, so a slow episode
cannot trip a collective's time-out, and unlike a wait in gloo it lets signals in. Heartbeats tell a slow rank from a
frozen one.
"""

import json
import logging
import os
import signal
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from subprocess import Popen
from threading import Event, Thread, Timer, main_thread
from typing import Any, TypeVar

from mempi.errors import MempiError
from mempi.utils.spending import SpendingMeter
from mempi.utils.timing import timed

log = logging.getLogger(__name__)

T = TypeVar("T")

BEAT_SECONDS = 0.5
GRACE_SECONDS = 15.0
HALT_SIGNAL = signal.SIGURG  # ignored unless a handler is set
PIECE_BYTES = 4 * 2**20  # the store takes no more than 8 MiB at once


class World:
    """All the ranks, as one of them sees them. Without a store it is one process on its own.

    Only the first `rollout_ranks` play episodes; 0 means all.
    """

    def __init__(
        self, store: Any = None, rank: int = 0, size: int = 1, local_rank: int = 0, rollout_ranks: int = 0
    ) -> None:
        self.store = store
        self.rank = rank
        self.size = size
        self.local_rank = local_rank
        self.rollout_ranks = min(rollout_ranks or size, size)
        self.failure: str | None = None
        self.meter: SpendingMeter | None = None
        self.interruptible = False  # while it is set, another rank's `request_halt` sends this one HALT_SIGNAL
        self._gathers = 0  # all ranks count these alike, so the count names the work between two of them
        self._halted_at = -1
        self._leaving = Event()

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    @property
    def halt_requested(self) -> bool:
        """Whether another rank has given up the work that comes before the next `all_gather`."""
        return self._halted_at == self._gathers

    def shard(self, items: Sequence[T]) -> list[T]:
        """This rank's part of a list of tasks or requests."""
        return list(items[self.rank :: self.rollout_ranks]) if self.rank < self.rollout_ranks else []

    def request_halt(self) -> None:
        """Asks the other ranks to drop what they are doing and come to the next `all_gather`."""
        if self.store:
            self.store.set(f"halt/{self._gathers}", "1")

    def send(self, rank: int, message: object) -> None:
        """Leaves a JSON message for a rank, without waiting."""
        packed = zlib.compress(json.dumps(message).encode(), 1)
        for start in range(0, len(packed), PIECE_BYTES):
            self.store.queue_push(f"{self.rank}>{rank}", packed[start : start + PIECE_BYTES])

    def has_message(self, rank: int) -> bool:
        """Whether a message from that rank is waiting."""
        return bool(self.store.check([f"{rank}>{self.rank}"]))  # queue_len would hold the GIL while it waits

    def receive(self, rank: int) -> Any:
        """Waits for the next message from that rank."""
        unpacker = zlib.decompressobj()
        text = bytearray()
        while not unpacker.eof:
            self.wait_until(lambda: self.has_message(rank))
            text += unpacker.decompress(self.store.queue_pop(f"{rank}>{self.rank}", block=False))
        return json.loads(text)

    def wait_until(self, ready: Callable[[], object]) -> None:
        """Polls, and raises if any rank fails meanwhile."""
        pause = 0.001
        with timed("waiting for other ranks"):
            while not ready():
                if self.failure:
                    raise MempiError(self.failure)
                time.sleep(pause := min(pause * 1.5, 0.05))

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        self._gathers += 1
        if not self.is_main:
            self.sync_spending()
            self.send(0, value)
            return list(self.receive(0))
        values = [value, *map(self.receive, range(1, self.size))]
        self.sync_spending()
        for rank in range(1, self.size):
            self.send(rank, values)
        return values

    def barrier(self) -> None:
        """Waits for every rank, however long that takes."""
        self.all_gather(None)

    def dispatch(self, job: str, **arguments: object) -> None:
        """Rank 0 names the next job to every other rank."""
        for rank in range(1, self.size):
            self.send(rank, [job, arguments])

    def jobs(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """What rank 0 dispatches to this rank, until the run ends."""
        while (job := self.receive(0))[0] != "leave":
            yield job[0], job[1]

    def sync_spending(self, store: Any = None) -> None:
        """Shares what each rank has spent, so that the cap holds for the whole run."""
        if self.meter and (store := store or self.store):
            store.set(f"spent/{self.rank}", json.dumps(self.meter.own))
            keys = [f"spent/{rank}" for rank in range(self.size) if rank != self.rank]
            self.meter.hear([json.loads(each) for each in store.multi_get(keys)] if store.check(keys) else [])

    def watch(self, children: dict[int, "Popen[bytes]"], timeout: float) -> None:
        """Starts the thread that sends heartbeats and notices a dead rank."""
        Thread(target=self._watch, args=(self.store.clone(), children, timeout), daemon=True).start()

    def fail(self, cause: str) -> None:
        """The first cause that any rank gives is the one that all report."""
        with suppress(RuntimeError):
            cause = self.store.compare_set("failure", "", cause).decode()
        self.failure = self.failure or cause

    def leave(self) -> None:
        """Stops that thread."""
        self._leaving.set()

    def _listen_for_halt(self, store: Any) -> None:
        now = self._gathers
        if self.interruptible and store.check([f"halt/{now}"]):
            self._halted_at = now
            signal.pthread_kill(main_thread().ident or 0, HALT_SIGNAL)

    def _watch(self, store: Any, children: dict[int, "Popen[bytes]"], timeout: float) -> None:
        heard = {rank: (0, time.monotonic()) for rank in (range(1, self.size) if self.is_main else [0])}
        while not self.failure and not self._leaving.wait(BEAT_SECONDS):
            # If rank 0 freezes, so does its store, and no call to that returns, here or on the main thread.
            alarm = Timer(timeout, _end_process, [_silence(0, timeout)])
            if not self.is_main:
                alarm.start()
            try:
                store.add(f"beat/{self.rank}", 1)
                self.sync_spending(store)
                self._listen_for_halt(store)
                if store.check(["failure"]):
                    self.failure = store.get("failure").decode()
                for rank, child in children.items():
                    if child.poll():
                        self.fail(f"rank {rank} died, with exit status {child.returncode}")
                for rank, (count, since) in heard.items():
                    if (now := store.add(f"beat/{rank}", 0)) != count:
                        heard[rank] = now, time.monotonic()
                    elif time.monotonic() - since > timeout:
                        self.fail(_silence(rank, timeout))
            except OSError as error:
                self.fail(f"rank {self.rank}: {error}")
            except RuntimeError:
                self.failure = self.failure or "rank 0 is gone"
            finally:
                alarm.cancel()
        # The main thread may be inside a collective that will never end.
        if not self._leaving.wait(GRACE_SECONDS):
            _end_process(self.failure)


def _silence(rank: int, timeout: float) -> str:
    return f"rank {rank} has not been heard from for {timeout:g} s (distributed.timeout)"


def _end_process(cause: str | None) -> None:
    print(f"error: {cause}", file=sys.stderr, flush=True)
    os._exit(1)
