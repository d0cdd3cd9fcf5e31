"""Runs slow calls side by side."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar, copy_context
from threading import Event, Thread
from typing import TypeVar

from mempi.errors import MempiError

T = TypeVar("T")
R = TypeVar("R")

# Set once nobody waits for the call that runs in this context, which then sends no further request.
STOP: ContextVar[Event | None] = ContextVar("stop", default=None)


def in_threads(job: Callable[[T], R], items: Sequence[T], count: int) -> list[R | Exception]:
    """Each item's result or error. A MempiError, or Ctrl-C, sets their `STOP` and is raised.

    Not a ThreadPoolExecutor, whose threads would keep an interrupted program alive until every request timed out.
    """
    stop = Event()
    waiting = deque(enumerate(items))
    results = dict[int, R | Exception]()

    def work() -> None:
        STOP.set(stop)
        with suppress(IndexError):
            while not stop.is_set():
                index, item = waiting.popleft()
                try:
                    results[index] = job(item)
                except Exception as error:
                    results[index] = error
                    if isinstance(error, MempiError):
                        stop.set()

    threads = [Thread(target=copy_context().run, args=(work,), daemon=True) for _ in range(min(count, len(items)))]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        stop.set()
    for result in results.values():
        if isinstance(result, MempiError):
            raise result
    return [results[index] for index in range(len(items))]
