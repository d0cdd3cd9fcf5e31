"""Runs slow calls side by side."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from threading import Event, Thread
from typing import TypeVar

from mempi.errors import MempiError

T = TypeVar("T")
R = TypeVar("R")


def in_threads(job: Callable[[T], R], items: Sequence[T], count: int, stop: Event) -> list[R | Exception]:
    """Each item's result or error. A MempiError, or Ctrl-C, sets `stop` and is raised.

    Not a ThreadPoolExecutor, whose threads would keep an interrupted program alive until every request timed out.
    """
    waiting = deque(enumerate(items))
    results = dict[int, R | Exception]()

    def work() -> None:
        with suppress(IndexError):
            while not stop.is_set():
                index, item = waiting.popleft()
                try:
                    results[index] = job(item)
                except Exception as error:
                    results[index] = error
                    if isinstance(error, MempiError):
                        stop.set()

    threads = [Thread(target=work, daemon=True) for _ in range(min(count, len(items)))]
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
