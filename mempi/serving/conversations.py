"""The proxy's memory of its conversations, so that what the upstream has seen of one never changes."""

import logging
import time
from dataclasses import replace
from functools import partial
from typing import Any

from mempi.errors import MempiError
from mempi.feedback.ledger import Conversation, Ledger
from mempi.serving.marks import Marks
from mempi.serving.recorder import Recorder

log = logging.getLogger(__name__)


class Conversations:
    """Keeps them in memory, and with a `recorder` in its store too, for other servers and for after a restart."""

    def __init__(self, recorder: Recorder | None) -> None:
        self._recorder = recorder
        self._memory = Ledger.in_memory()
        self._has_warned_of_twins = False

    async def named(self, key: str) -> Conversation | None:
        """The conversation with this key."""
        return next(iter(await self._matching(key=key)), None)

    async def continued_by(self, marks: Marks, needs_same_reply: bool) -> Conversation | None:
        """The unnamed conversation that a request most likely continues. Of equals, it is the one active last."""
        matching = await self._matching(
            signature=marks.signature, reply=marks.reply, history=marks.previous_history, client=marks.client
        )
        candidates = [candidate for candidate in matching if marks.may_continue(candidate, needs_same_reply)]
        if not candidates:
            return None
        best = max(candidates, key=lambda candidate: (marks.closeness(candidate), candidate.time))
        twins = [candidate for candidate in candidates if marks.closeness(candidate) == marks.closeness(best)]
        if any(twin.hint != best.hint for twin in twins) and not self._has_warned_of_twins:
            self._has_warned_of_twins = True
            log.warning("conversations with different hints look alike; name them with x-mempi-conversation")
        return best

    async def keep(self, conversation: Conversation) -> None:
        """Remembers a conversation. This server knows of it before anything is awaited."""
        conversation = replace(conversation, time=time.time())
        self._memory.keep(conversation)
        try:
            if self._recorder:
                await self._recorder.run(self._recorder.store.keep_conversation, conversation)
        except MempiError as error:
            log.warning("a conversation will be forgotten when the server stops: %s", error)

    async def amend(self, key: str, **changes: Any) -> None:
        """Changes some fields of a conversation that was kept here."""
        for conversation in self._memory.matching(key=key):
            await self.keep(replace(conversation, **changes))

    def mark_scored(self, guidance_id: str) -> None:
        """Notes that a conversation has had its feedback, so that it is most likely over."""
        self._memory.mark_scored(guidance_id)

    async def _matching(self, **values: str | None) -> list[Conversation]:
        """The latest state of each conversation that has any of these values."""
        stored: list[Conversation] = []
        try:
            if self._recorder:
                stored = await self._recorder.run(partial(self._recorder.store.conversations, **values))
        except MempiError as error:
            log.warning("a conversation could not be looked up: %s", error)
        # Memory is read last, since another request may have changed it while the store was being read.
        states = self._memory.matching(**values)
        states += [state for conversation in stored for state in self._memory.matching(key=conversation.key)]
        oldest_first = sorted([*states, *stored], key=lambda state: state.time)
        return list({state.key: state for state in oldest_first}.values())
