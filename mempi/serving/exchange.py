"""One request through the proxy, and what its reply teaches about its conversation."""

from collections.abc import AsyncIterator, Mapping
from typing import Any

from mempi.serving.apis import Api, readable_messages
from mempi.serving.conversations import Conversations
from mempi.serving.hinting import Hinted
from mempi.serving.marks import reply_marks
from mempi.serving.replies import Reply
from mempi.serving.stored_turns import followed, link


class Exchange:
    """Notes a reply before the client has all of it, since the client may then send its next turn at once."""

    def __init__(self, conversations: Conversations, api: Api, body: Mapping[str, Any], hinted: Hinted) -> None:
        self._conversations = conversations
        self._api = api
        self._hinted = hinted
        is_chained = bool(body.get("previous_response_id"))
        self._upstream_conversation = followed(body) if api.stores_turns and not is_chained else None
        self._reply: Reply | None = None
        self._is_accepted = False
        self._is_linked = False
        self._is_noted = False

    async def watch(self, chunks: AsyncIterator[bytes], is_stream: bool) -> AsyncIterator[bytes]:
        """Passes a successful reply on."""
        self._is_accepted = True
        if self._upstream_conversation:
            await self._link(self._upstream_conversation)
        if self._hinted.opened or self._api.stores_turns:
            self._reply = self._api.reply(is_stream)
        async for chunk in chunks:
            if self._reply:
                self._reply.feed(chunk)
                await self._note(self._reply)
            yield chunk
        await self.end()

    async def end(self) -> None:
        """Notes what came of the request, however it ended. It may be called again."""
        if self._reply:
            self._reply.end()
            await self._note(self._reply)
        elif not self._is_accepted and (continued := self._hinted.continued):
            # The client will send this turn again, and must find its conversation still waiting for it.
            await self._conversations.amend(continued.key, history=continued.history)

    async def _note(self, reply: Reply) -> None:
        if reply.id and not self._is_linked:
            self._is_linked = True
            await self._link(reply.id)
        opened = self._hinted.opened
        if opened and opened.opening and reply.is_complete and not self._is_noted:
            self._is_noted = True
            words, signature = reply_marks(opened.opening, reply.turns, readable_messages(reply.turns))
            await self._conversations.amend(opened.key, reply=words, signature=signature)

    async def _link(self, upstream_id: str) -> None:
        await link(self._conversations, upstream_id, self._hinted.verdict, self._hinted.id)
