"""Follows conversations whose earlier turns the upstream keeps, as the Responses API does.

The hint is among those turns, so a later request needs none; it needs only to be told its guidance's id.
"""

from collections.abc import Mapping
from typing import Any

from mempi.feedback.ledger import Conversation
from mempi.serving.conversations import Conversations
from mempi.serving.marks import mark


def followed(body: Mapping[str, Any]) -> str | None:
    """The id of the response or the conversation that a request adds to."""
    named = body.get("previous_response_id") or body.get("conversation")
    upstream_id = named.get("id") if isinstance(named, dict) else named
    return str(upstream_id) if upstream_id else None


async def earlier_turns(conversations: Conversations, upstream_id: str) -> Conversation | None:
    """What the turns under one of the upstream's ids got, if they passed through the proxy."""
    return await conversations.named(_key(upstream_id))


async def link(conversations: Conversations, upstream_id: str, verdict: str, guidance_id: str | None) -> None:
    """Notes what the turns under one of the upstream's ids got."""
    await conversations.keep(Conversation(_key(upstream_id), verdict, guidance_id))


def _key(upstream_id: str) -> str:
    return mark("upstream", str(upstream_id))
