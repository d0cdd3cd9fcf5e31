"""Where every route gets its guidance. It gives each an id, keeps a conversation's, and records it if asked to."""

import asyncio
import logging
import math
import random
import time
import uuid
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from mempi.errors import MempiError
from mempi.feedback.effect import effect
from mempi.feedback.records import EXPLORING, HELD_OUT, FeedbackError, Record
from mempi.guide.guide import Guide
from mempi.models.tokens import encode_text
from mempi.serving.adviser import MAX_WAITING, Adviser, Advising, Shown
from mempi.serving.conversations import Conversations
from mempi.serving.exploration import Arms, ExploringGuide
from mempi.serving.metrics import ServerMetrics
from mempi.serving.recorder import Recorder
from mempi.serving.served_memory import ServedMemory
from mempi.types import Guidance
from mempi.utils.lru_cache import LruCache
from mempi.utils.seeding import digest

log = logging.getLogger(__name__)

CONVERSATIONS = 100_000
MAX_SCORE = 1e9


@dataclass(frozen=True)
class Served:
    """A conversation's guidance."""

    id: str
    text: str | None
    speak_probability: float | None
    verdict: str  # given, abstained or held-out

    @classmethod
    def of(cls, record: Record) -> "Served":
        """What a client is told of a record."""
        verdict = HELD_OUT if record.arm == HELD_OUT else "given" if record.hint else "abstained"
        return cls(record.id, record.hint, record.speak_probability, verdict)


class Desk:
    """Without a `recorder`, every conversation gets the guide's own answer, and nothing is stored.

    A `threshold` takes the place of every version's own.
    """

    def __init__(
        self,
        guide: Guide | ServedMemory,
        max_waiting: int = MAX_WAITING,
        recorder: Recorder | None = None,
        version: str = "",
        threshold: float | None = None,
    ) -> None:
        self.recorder = recorder
        self._arms = recorder.arms if recorder else Arms()
        self._max_waiting = max_waiting
        self._rng = random.Random()
        self._by_name: LruCache[str, Served] = LruCache(CONVERSATIONS)
        self.conversations = Conversations(recorder)
        self.metrics = ServerMetrics(lambda: self.waiting)
        self._threshold = threshold
        self.use(guide, version)

    def use(self, guide: Guide | ServedMemory, version: str) -> None:
        """New conversations get this guide. Requests under way finish with the one that they began with."""
        advising: Advising = guide
        if isinstance(guide, Guide):
            guide.threshold = guide.threshold if self._threshold is None else self._threshold
            advising = ExploringGuide(guide) if self._arms.explore else guide
        self._adviser = Adviser(advising, self._max_waiting)
        self._tokenizer = deepcopy(guide.tokenizer)  # the guide's thread changes the settings of its own
        self.guide = guide
        self.version = version

    @property
    def waiting(self) -> int:
        """How many inputs are queued for the guide."""
        return self._adviser.waiting

    async def serve(self, shown: Shown, name: str | None = None, max_delay: float = math.inf) -> Served:
        """The guidance that the conversation of this name has, or else a new one."""
        if name is None:
            return (await self.serve_all([shown], max_delay))[0]
        if known := await self.guidance_of(name):
            return known
        key = digest(name)
        (record,) = await self._advise([shown], key, max_delay)
        if known := self._by_name.get(key):  # another of its requests was answered meanwhile
            return known
        self._by_name[key] = served = self._counted(record)
        await self._record([record])
        return served

    async def guidance_of(self, name: str) -> Served | None:
        """The guidance that a named conversation has had, from memory or from the store."""
        key = digest(name)
        if key not in self._by_name and self.recorder and (stored := await self._stored(self.recorder, key)):
            self._by_name.setdefault(key, Served.of(stored))
        return self._by_name.get(key)

    async def serve_all(self, inputs: Sequence[Shown], max_delay: float = math.inf) -> list[Served]:
        """New guidance for each input. Raises as `Adviser.advise` does."""
        records = await self._advise(inputs, None, max_delay)
        await self._record(records)
        return list(map(self._counted, records))

    async def preview(self, shown: Shown) -> Guidance:
        """The guide's own answer. It is no conversation, so it is never held out, explored or recorded."""
        return (await self._adviser.advise([shown]))[0]

    async def feedback(self, guidance_id: Any, score: Any) -> bool:
        """Records how a conversation ended. False if that was known already; a FeedbackError if it is refused."""
        recorder = self._recording()
        is_id = isinstance(guidance_id, str) and guidance_id.isascii()
        if not (is_id and isinstance(score, int | float) and abs(score) <= MAX_SCORE):
            raise FeedbackError(400, f'send JSON like {{"id": "…", "score": 1}}, with a score within ±{MAX_SCORE:g}')
        is_new = await recorder.run(recorder.store.set_score, guidance_id, float(score), recorder.max_age)
        self.conversations.mark_scored(guidance_id)
        return is_new

    async def delete(self, guidance_id: str) -> None:
        """Removes a record from the store."""
        recorder = self._recording()
        await recorder.run(recorder.store.delete, guidance_id)
        self.conversations.mark_scored(guidance_id)  # it can take no score any more

    async def effect(self) -> dict[str, Any]:
        """The guide's measured effect so far."""
        recorder = self._recording()
        return await asyncio.to_thread(effect, await recorder.run(recorder.store.outcomes))

    async def _advise(self, inputs: Sequence[Shown], conversation: str | None, max_delay: float) -> list[Record]:
        # Another threshold is another policy, whose effect is measured apart.
        version = self.version if self._threshold is None else f"{self.version}@{self._threshold:g}"
        ids = [uuid.uuid4().hex for _ in inputs]
        arms = [self._arms.draw(self._rng.random()) for _ in inputs]
        explored = [(*shown, own) for shown, own, arm in zip(inputs, ids, arms, strict=True) if arm == EXPLORING]
        with self.metrics.asking():
            answers = await self._adviser.advise([*inputs, *explored], max_delay)
        sampled = iter(answers[len(inputs) :])
        records = []
        for shown, own, arm, usual in zip(inputs, ids, arms, answers[: len(inputs)], strict=True):
            given = Guidance() if arm == HELD_OUT else next(sampled) if arm == EXPLORING else usual
            chances = self._arms.probability(given, usual), self._arms.hint_probability(usual), self._arms.holdout
            choice = arm, given.text, usual.speak_probability or 0.0
            records.append(Record(own, time.time(), conversation, version, *shown, *choice, *chances))
        return records

    def _counted(self, record: Record) -> Served:
        served = Served.of(record)
        hint_tokens = len(encode_text(self._tokenizer, served.text)) if served.text and self._tokenizer else None
        self.metrics.count_guidance(served.verdict, hint_tokens)
        return served

    async def _stored(self, recorder: Recorder, key: str) -> Record | None:
        try:
            return await recorder.run(recorder.store.latest_of, key)
        except MempiError as error:
            log.warning("a conversation could not be looked up: %s", error)
            return None

    async def _record(self, records: Sequence[Record]) -> None:
        try:
            if self.recorder:
                await self.recorder.run(self.recorder.store.add, records)
        except MempiError as error:  # a full disk must not stop the agent
            log.warning("guidance is given, but not recorded: %s", error)

    def _recording(self) -> Recorder:
        if not self.recorder:
            raise FeedbackError(404, "nothing is recorded; start mempi-serve with feedback.store=<a folder>")
        return self.recorder
