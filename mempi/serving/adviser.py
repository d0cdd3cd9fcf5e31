"""Answers many clients from one guide: what arrives while it works becomes its next batch."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from mempi.errors import MempiError
from mempi.guide.guide import Guide
from mempi.types import Guidance
from mempi.utils.lru_cache import LruCache
from mempi.utils.seeding import digest

Shown = tuple[str, str, bytes | None]

BATCH = 64
REMEMBERED = 10_000
MAX_WAITING = 4096


class BusyError(Exception):
    """Too many inputs are queued for the guide; the client should try again later."""


class Adviser:
    """Batches concurrent requests for one guide, which runs on a thread of its own.

    Answers are cached, since an agent sends the same first message at every turn of an episode.
    """

    def __init__(self, guide: Guide) -> None:
        self._guide = guide
        self._thread = ThreadPoolExecutor(1, "mempi-guide")
        self._answers: LruCache[str, asyncio.Future[Guidance | Exception]] = LruCache(REMEMBERED)
        self._waiting: list[tuple[str, Shown, asyncio.Future[Guidance | Exception]]] = []
        self._worker: asyncio.Task[None] | None = None

    async def advise(self, inputs: Sequence[Shown]) -> list[Guidance]:
        """Guidance for each (task, observation, screenshot). Raises `BusyError` if the queue is full."""
        if len(self._waiting) > MAX_WAITING:
            raise BusyError("too many inputs are waiting for the guide")
        futures = list(map(self._answer, inputs))
        if self._waiting and (not self._worker or self._worker.done()):
            self._worker = asyncio.create_task(self._work())
        given = []
        for future in futures:
            if isinstance(answer := await asyncio.shield(future), Exception):  # others may wait on it too
                raise answer
            given.append(answer)
        return given

    def _answer(self, shown: Shown) -> "asyncio.Future[Guidance | Exception]":
        key = digest(shown)
        if key not in self._answers:
            self._answers[key] = asyncio.get_running_loop().create_future()
            self._waiting.append((key, shown, self._answers[key]))
        return self._answers[key]

    async def _work(self) -> None:
        while batch := self._waiting[:BATCH]:
            del self._waiting[:BATCH]
            inputs = [shown for _, shown, _ in batch]
            answers = await asyncio.get_running_loop().run_in_executor(self._thread, self._ask, inputs)
            for (key, _, future), answer in zip(batch, answers, strict=True):
                future.set_result(answer)
                if isinstance(answer, Exception) and not isinstance(answer, MempiError):  # it may pass
                    self._answers.pop(key, None)

    def _ask(self, inputs: Sequence[Shown]) -> Sequence[Guidance | Exception]:
        try:
            return self._guide.advise_batch(inputs)
        except Exception as error:  # one client's input must not fail the others'
            return [error] if len(inputs) == 1 else [self._ask([shown])[0] for shown in inputs]
