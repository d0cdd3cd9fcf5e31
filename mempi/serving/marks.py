"""The digests by which a request without a name is matched to the conversation that it continues."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import dropwhile, takewhile
from typing import Any

from mempi.feedback.ledger import Conversation
from mempi.formats.messages import Message
from mempi.serving.adviser import Shown
from mempi.utils.seeding import digest

MARK_LENGTH = 32


@dataclass(frozen=True)
class Marks:
    """A request's marks. Those that a `Conversation` also has mean the same there."""

    opening: str
    screenshot: str | None
    client: str
    reply: str | None  # None: no assistant's turn follows the task
    signature: str | None
    history: str
    previous_history: str  # what `history` was one turn ago

    def may_continue(self, conversation: Conversation, needs_same_reply: bool) -> bool:
        """Whether this request can be a later turn of the conversation.

        Many agents rewrite the assistant's turns, so the same client and opening can be enough. A signed turn is
        never rewritten.
        """
        if self.signature and conversation.signature:
            return self.signature == conversation.signature
        if self.screenshot and self.screenshot != conversation.screenshot:
            return False
        if self.reply and self.reply == conversation.reply:
            return True
        return self.client == conversation.client and not (self.signature or needs_same_reply)

    def closeness(self, conversation: Conversation) -> tuple[bool, ...]:
        """The signs that this request continues the conversation, strongest first."""
        has_same_signature = bool(self.signature) and self.signature == conversation.signature
        has_same_reply = self.reply == conversation.reply
        is_next_turn = self.previous_history == conversation.history
        is_repeat = self.history == conversation.history
        is_open = not conversation.is_scored
        return (
            has_same_signature,
            has_same_reply and (is_next_turn or is_open),
            self.client == conversation.client,
            is_next_turn,
            is_repeat,
            is_open,
            has_same_reply,
        )


def mark(*parts: object) -> str:
    """A short digest."""
    return digest(*parts)[:MARK_LENGTH]


def marks_of(
    body: Mapping[str, Any], api_key: str, items: Sequence[Any], messages: Sequence[Message], place: int, shown: Shown
) -> Marks:
    """The marks of a request whose task is in `messages[place]`. `items` are its raw turns."""
    task, observation, screenshot = shown
    opening = mark(_end_user(body), task, observation)
    reply, signature = reply_marks(opening, items, messages[place + 1 :])
    newest_first = list(dropwhile(_is_assistants, reversed(messages)))
    before_last_reply = dropwhile(_is_assistants, dropwhile(lambda turn: not _is_assistants(turn), newest_first))
    return Marks(
        opening=opening,
        screenshot=mark(screenshot) if screenshot else None,
        client=mark(opening, api_key),
        reply=reply,
        signature=signature,
        history=_history(opening, newest_first),
        previous_history=_history(opening, list(before_last_reply)),
    )


def reply_marks(opening: str, items: Sequence[Any], messages: Sequence[Message]) -> tuple[str | None, str | None]:
    """The marks of the first reply among the messages: of its words and call ids, and of its thinking's signature."""
    reply = list(takewhile(_is_assistants, dropwhile(lambda turn: not _is_assistants(turn), messages)))
    if not reply:
        return None, None
    letters = "".join("".join(turn.text for turn in reply).split())  # clients join and trim the parts as they like
    call_ids = [call.id for turn in reply for call in turn.calls]
    signature = _signature(items[reply[0].index])
    return mark(opening, letters, call_ids), mark(opening, signature) if signature else None


def has_signed_thinking(items: Sequence[Any]) -> bool:
    """Whether any of these raw turns is bound to the system prompt and the messages before it."""
    return any(_signature(item) for item in items if isinstance(item, dict))


def _is_assistants(message: Message) -> bool:
    return message.role == "assistant"


def _end_user(body: Mapping[str, Any]) -> list[Any]:
    """The fields in which OpenAI's and Anthropic's clients name the person whom they serve."""
    metadata = body.get("metadata")
    user_id = metadata.get("user_id") if isinstance(metadata, dict) else None
    return [body.get("user"), body.get("safety_identifier"), user_id]


def _history(opening: str, messages: Sequence[Message]) -> str:
    return mark(opening, [(turn.role, turn.text, turn.calls, turn.results) for turn in messages])


def _signature(item: Mapping[str, Any]) -> Any:
    """What binds a turn's thinking to the messages before it, in Anthropic's API."""
    content = item.get("content")
    for block in content if isinstance(content, list) else ():
        if isinstance(block, dict) and block.get("type") in ("thinking", "redacted_thinking"):
            return block.get("signature") or block.get("data")
    return None
