"""Runs calls away from the main thread, which stays free to time them out and to hear Ctrl-C."""

import asyncio
import contextvars
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cache, partial
from queue import SimpleQueue
from threading import Semaphore, Thread
from typing import Any, TypeVar

R = TypeVar("R")


def run_on_event_loop(work: Coroutine[Any, Any, Any]) -> "Future[Any]":
    """There is one loop for the process, since an async client stays bound to the loop that first used it."""
    return asyncio.run_coroutine_threadsafe(work, _event_loop(os.getpid()))


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_BlockingCalls())
    Thread(target=loop.run_forever, name="mempi-async", daemon=True).start()
    return loop


def in_a_thread(call: Callable[[], R]) -> "Future[R]":
    """Starts the call, in a copy of this context. If it hangs, it does not keep the program alive."""
    with closing(DaemonThreads()) as threads:
        return threads.submit(call)


class DaemonThreads:
    """Reused threads, as many as there are calls at once.

    Python cannot stop a thread. In a ThreadPoolExecutor, a call that hangs would hold its place, and keep the program
    from ending.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._idle = Semaphore(0)
        self._count = 0

    def submit(self, call: Callable[[], Any]) -> "Future[Any]":
        """The future gives the call's result or its error. It can be cancelled at any time, which drops either."""
        future: Future[Any] = Future()
        if not self._idle.acquire(blocking=False):
            self._count += 1
            Thread(target=self._work, name=f"mempi-episode-{self._count}", daemon=True).start()
        self._jobs.put((partial(contextvars.copy_context().run, call), future))
        return future

    async def run(self, call: Callable[[], Any]) -> Any:
        """`submit`, for a coroutine."""
        return await asyncio.wrap_future(self.submit(call))

    def close(self) -> None:
        """Each thread ends once its call has."""
        for _ in range(self._count):
            self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            call, future = job
            try:
                result = None if future.cancelled() else call()
                report = partial(future.set_result, result)
            except BaseException as error:
                report = partial(future.set_exception, error)
            self._idle.release()
            with suppress(InvalidStateError):
                report()


class _BlockingCalls(ThreadPoolExecutor):
    """Runs an async agent's `asyncio.to_thread` calls in `DaemonThreads`.

    asyncio's default pool has at most 32 threads, which all the episodes under way would share. It can be replaced
    only by a ThreadPoolExecutor, hence the base class.
    """

    def __init__(self) -> None:
        super().__init__()
        self._daemons = DaemonThreads()

    def submit(self, call: Callable[..., R], /, *args: Any, **kwargs: Any) -> "Future[R]":
        return self._daemons.submit(partial(call, *args, **kwargs))
