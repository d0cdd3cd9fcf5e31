"""Answers many clients from one guide: what arrives while it works becomes its next batch."""

import asyncio
import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol

from mempi.errors import MempiError, TaskTooLongError
from mempi.guide.prompt import PromptFormat
from mempi.types import Guidance
from mempi.utils.lru_cache import LruCache
from mempi.utils.seeding import digest

Shown = tuple[str, str, bytes | None]

# A batch that has begun cannot be withdrawn, so one of long inputs is kept to a few passes of the guide.
BATCH = 64
BATCH_PASSES = 2
CHARS_PER_TOKEN = 4  # roughly; it only sizes batches
# Decoding costs little more for many inputs than for one, so a burst is awaited until it pauses.
PAUSE_SECONDS = 0.005
MAX_PAUSES = 20
REMEMBERED = 10_000
MAX_WAITING = 1024
MAX_WAITING_BYTES = 2**28


class Advising(Protocol):
    """What answers a server's inputs: a guide, or something in its place."""

    @property
    def prompt(self) -> PromptFormat:
        """Its limit on a prompt's tokens sizes the batches."""

    @property
    def batch_tokens(self) -> int:
        """The tokens that it reads in one pass."""

    def advise_batch(self, inputs: Sequence[Any]) -> Sequence[Guidance]:
        """Guidance for each (task, observation, screenshot)."""


class BusyError(Exception):
    """The guide is overloaded; the client should try again later."""


@dataclass
class _Job:
    """One input, and how many requests wait for its answer."""

    shown: Shown
    clients: int = 0
    since: float = field(default_factory=time.monotonic)
    answer: "asyncio.Future[Guidance | Exception]" = field(default_factory=asyncio.Future)


class Adviser:
    """Batches concurrent requests for one guide, which runs on a thread of its own.

    At most `max_waiting` inputs are queued, and one leaves the queue when no request waits for it any longer.
    Answers are cached, since an agent sends the same first message at every turn of an episode.
    """

    def __init__(self, guide: Advising, max_waiting: int = MAX_WAITING) -> None:
        self._guide = guide
        self._max_waiting = max_waiting
        self._thread = ThreadPoolExecutor(1, "mempi-guide")
        self._answers: LruCache[str, Guidance | Exception] = LruCache(REMEMBERED)
        self._waiting: dict[str, _Job] = {}  # oldest first
        self._running: dict[str, _Job] = {}
        self._worker: asyncio.Task[None] | None = None

    @property
    def waiting(self) -> int:
        """How many inputs are queued, without those that the guide is working on."""
        return len(self._waiting)

    async def advise(self, inputs: Sequence[Any], max_delay: float = math.inf) -> list[Guidance]:
        """Guidance for each (task, observation, screenshot). Cancelling the call withdraws the inputs.

        Raises `BusyError` if the new inputs do not fit in the queue, or its oldest has waited `max_delay` seconds.
        """
        keys = list(map(digest, inputs))
        answers = {key: self._answers[key] for key in keys if key in self._answers}
        jobs = self._join(
            {key: shown for key, shown in zip(keys, inputs, strict=True) if key not in answers}, max_delay
        )
        try:
            given = []
            for key in keys:
                answer = answers[key] if key in answers else await asyncio.shield(jobs[key].answer)  # others may wait
                if isinstance(answer, Exception):
                    raise _detached(answer) if isinstance(answer, MempiError) else answer
                given.append(answer)
            return given
        finally:
            self._leave(jobs)

    def _join(self, inputs: Mapping[str, Shown], max_delay: float) -> dict[str, _Job]:
        new = {
            key: _Job(shown) for key, shown in inputs.items() if key not in self._waiting and key not in self._running
        }
        if new and self._waiting:  # an idle guide takes any request, or a large one could never be served
            self._require_room([*self._waiting.values(), *new.values()], max_delay)
        self._waiting |= new
        jobs = {key: self._running.get(key) or self._waiting[key] for key in inputs}
        for job in jobs.values():
            job.clients += 1
        if self._waiting and (not self._worker or self._worker.done()):
            self._worker = asyncio.create_task(self._work())
        return jobs

    def _require_room(self, queue: Sequence[_Job], max_delay: float) -> None:
        if len(queue) > self._max_waiting:
            raise BusyError(f"the guide is overloaded: at most {self._max_waiting} inputs may wait (max_waiting)")
        if sum(len(part or "") for job in queue for part in job.shown) > MAX_WAITING_BYTES:
            raise BusyError(f"the guide is overloaded: at most {MAX_WAITING_BYTES // 2**20} MiB of inputs may wait")
        if time.monotonic() - queue[0].since > max_delay:
            raise BusyError(f"the guide is overloaded: inputs have been waiting for over {max_delay:g} s")

    def _leave(self, jobs: Mapping[str, _Job]) -> None:
        for key, job in jobs.items():
            job.clients -= 1
            if not job.clients and self._waiting.get(key) is job:
                del self._waiting[key]

    async def _work(self) -> None:
        await self._gather_burst()
        while self._waiting:
            self._running = {key: self._waiting.pop(key) for key in self._next_batch()}
            inputs = [job.shown for job in self._running.values()]
            answers = await asyncio.get_running_loop().run_in_executor(self._thread, self._ask, inputs)
            for (key, job), answer in zip(self._running.items(), answers, strict=True):
                job.answer.set_result(answer)
                if isinstance(answer, Guidance):
                    self._answers[key] = answer
                elif isinstance(answer, MempiError):  # any other error may pass
                    self._answers[key] = _detached(answer)
            self._running = {}

    async def _gather_burst(self) -> None:
        """Without this, an idle guide would begin on a burst's first input, and all the others would wait for it."""
        for _ in range(MAX_PAUSES):
            queued = len(self._waiting)
            await asyncio.sleep(PAUSE_SECONDS)
            if not queued < len(self._waiting) < BATCH:
                return

    def _next_batch(self) -> list[str]:
        """The keys of the oldest inputs."""
        keys: list[str] = []
        tokens = 0
        for key, job in self._waiting.items():
            if len(keys) == BATCH or tokens >= BATCH_PASSES * self._guide.batch_tokens:
                break
            task, observation, *_ = job.shown
            tokens += min((len(task) + len(observation)) // CHARS_PER_TOKEN, self._guide.prompt.max_prompt_tokens)
            keys.append(key)
        return keys

    def _ask(self, inputs: Sequence[Shown]) -> Sequence[Guidance | Exception]:
        try:
            return self._guide.advise_batch(inputs)
        except Exception as error:  # one client's input must not fail the others'
            return [error] if len(inputs) == 1 else [self._ask([shown])[0] for shown in inputs]


def _detached(refusal: MempiError) -> MempiError:
    """A copy with no traceback, whose frames would keep a whole request alive in the cache."""
    kind = TaskTooLongError if isinstance(refusal, TaskTooLongError) else MempiError
    return kind(str(refusal))
