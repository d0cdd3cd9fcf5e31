"""Lends each replica to one episode at a time, and restores it in the background."""

import logging
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from threading import Condition, Thread

from mempi.errors import first_line
from mempi_envs.web.replicas.replica import Replica
from mempi_envs.web.replicas.reset_command import ResetError

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 60.0


class ReplicaPool:
    """A replica is dirty, being restored, clean or lent. Any thread may call.

    Nothing is reset until a replica is asked for, so a rank that plays no episodes leaves the sites alone.
    """

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self.replicas = replicas
        self._changed = Condition()
        self._dirty = list(replicas)
        self._restoring: set[Replica] = set()
        self._failures: dict[Replica, str] = {}  # of those whose last reset failed
        self._clean: list[Replica] = []
        self._waiting: deque[Future[Replica]] = deque()
        self._closed = False

    def request(self) -> "Future[Replica]":
        """The next clean replica, first come first served. It fails if a reset does while no replica is in order."""
        lease: Future[Replica] = Future()
        with self._changed:
            self._waiting.append(lease)
            self._restore_dirty()
            self._serve()
        return lease

    def give_back(self, replica: Replica, *, interrupted: bool = False) -> None:
        """Starts restoring a lent replica. An interruption may end the run, so then it waits for a request."""
        with self._changed:
            self._dirty.append(replica)
            if not interrupted or not all(lease.cancelled() for lease in self._waiting):
                self._restore_dirty()

    def wait_for_resets(self) -> list[str]:
        """Waits until the resets under way have ended or failed once, and returns the failures."""
        with self._changed:
            self._changed.wait_for(lambda: self._restoring <= self._failures.keys())
            return list(self._failures.values())

    def close(self) -> None:
        """Stops every reset and every worker."""
        with self._changed:
            self._closed = True
            self._serve()
            self._changed.notify_all()
        for replica in self.replicas:
            replica.close()

    def _restore_dirty(self) -> None:
        while self._dirty and not self._closed:
            replica = self._dirty.pop(0)
            self._restoring.add(replica)
            Thread(target=self._restore, args=(replica,), name="mempi-reset", daemon=True).start()

    def _restore(self, replica: Replica) -> None:
        """Tries until it succeeds, so that a replica that was down comes back into a long run."""
        pause = FIRST_RETRY_SECONDS
        while not self._try_to_restore(replica):
            with self._changed:
                if self._changed.wait_for(lambda: self._closed, pause):
                    self._restoring.remove(replica)
                    return
            pause = min(2 * pause, LONGEST_RETRY_SECONDS)
        with self._changed:
            if self._failures.pop(replica, None):
                log.info("replica %s is back in use", replica.deployment.name)
            self._restoring.remove(replica)
            self._clean.append(replica)
            self._serve()
            self._changed.notify_all()

    def _try_to_restore(self, replica: Replica) -> bool:
        try:
            replica.restore()
        except Exception as error:
            self._note_failure(replica, f"replica {replica.deployment.name}: {first_line(error)}")
            return False
        return True

    def _note_failure(self, replica: Replica, failure: str) -> None:
        with self._changed:
            if not self._closed and replica not in self._failures:
                log.warning("%s. It gets no episode until a reset succeeds", failure)
            self._failures[replica] = failure
            if len(self._failures) == len(self.replicas):
                self._fail_waiting(f"no replica could be reset; {failure}")
            self._changed.notify_all()

    def _serve(self) -> None:
        if self._closed:
            self._fail_waiting("the run was stopped")
        while self._waiting and self._clean:
            lease = self._waiting.popleft()
            if lease.set_running_or_notify_cancel():
                lease.set_result(self._clean.pop())  # the latest is the likeliest to have a worker running

    def _fail_waiting(self, cause: str) -> None:
        while self._waiting:
            lease = self._waiting.popleft()
            if lease.set_running_or_notify_cancel():
                lease.set_exception(ResetError(cause))
