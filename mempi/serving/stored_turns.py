"""Follows conversations whose earlier turns the upstream keeps, as the Responses API does.

The hint is among those turns, so a later request needs none; it needs only to be told its guidance's id.
"""

from collections.abc import AsyncIterator, Mapping
from typing import Any

from mempi.serving.hinting import NO_TASK, Hinted
from mempi.utils.files import json_object
from mempi.utils.lru_cache import LruCache
from mempi.utils.seeding import digest

REMEMBERED = 100_000
MAX_HELD_BYTES = 2**25  # of a reply that is searched for its id


class StoredTurns:
    """What became of the hint, by the ids of responses and of the upstream's conversations."""

    def __init__(self) -> None:
        self._known: LruCache[str, Hinted] = LruCache(REMEMBERED)

    def before(self, body: Mapping[str, Any]) -> Hinted | None:
        """What the turns before a request got, or None if it follows a response that did not pass through here."""
        if previous := body.get("previous_response_id"):
            return self._known.get(digest(previous))
        return self._known.get(digest(followed(body)), NO_TASK)

    async def watch(
        self, body: Mapping[str, Any], hinted: Hinted, chunks: AsyncIterator[bytes], is_stream: bool
    ) -> AsyncIterator[bytes]:
        """Passes a successful reply on. Its id is noted before the client has all of it, and can follow it up."""
        if not body.get("previous_response_id") and (conversation := followed(body)):
            self._known[digest(conversation)] = hinted
        held = bytearray()
        response_id = None
        async for chunk in chunks:
            if not response_id and len(held) < MAX_HELD_BYTES:
                held += chunk
                if is_stream and (response_id := _take_id_from_events(held)):
                    self._known[digest(response_id)] = hinted
            yield chunk
        if not is_stream and (response_id := (json_object(bytes(held)) or {}).get("id")):
            self._known[digest(response_id)] = hinted


def followed(body: Mapping[str, Any]) -> str | None:
    """The id of the response or the conversation that a request adds to."""
    named = body.get("previous_response_id") or body.get("conversation")
    found = named.get("id") if isinstance(named, dict) else named
    return str(found) if found else None


def _take_id_from_events(held: bytearray) -> Any:
    """Removes the whole lines of a stream, and returns the response's id if one of them has it."""
    end = held.rfind(b"\n") + 1
    lines = bytes(held[:end]).splitlines()
    del held[:end]
    for line in lines:
        response = (json_object(line.removeprefix(b"data:")) or {}).get("response")
        if isinstance(response, dict) and response.get("id"):
            return response["id"]
    return None
