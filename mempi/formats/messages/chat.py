"""OpenAI's chat format, in which an episode keeps its messages."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

from mempi.errors import require
from mempi.formats.messages.formats import read_messages
from mempi.formats.messages.message import Message
from mempi.types import Messages

MAX_BYTES = 16 * 2**20


def plain_messages(raw: Sequence[Any]) -> Messages:
    """A copy in the chat format that JSON can hold, of dicts or of a client library's objects.

    Messages that are in that format already keep all their fields.
    """
    text = json_bytes(list(raw))
    require(len(text) <= MAX_BYTES, f"an episode's messages may take at most {MAX_BYTES // 2**20} MiB")
    items = json.loads(text)
    messages = read_messages(items)
    return items if all(map(_is_chat, items)) else as_chat(messages)


def json_bytes(value: Any) -> bytes:
    """The JSON of a value that may hold a client library's objects."""
    return json.dumps(value, default=_fields_of, ensure_ascii=False, skipkeys=True).encode(errors="replace")


def as_chat(messages: Sequence[Message]) -> Messages:
    """The messages in the chat format. A failed call's result also has `is_error`."""
    return [item for message in messages for item in _chat_items(message)]


def _chat_items(message: Message) -> Iterator[dict[str, Any]]:
    for result in message.results:
        failure = {"is_error": True} if result.error else {}
        yield {"role": "tool", "tool_call_id": result.call_id, "content": result.text, **failure}
    if message.role == "tool":
        return
    item: dict[str, Any] = {"role": message.role, "content": message.text}
    if message.images:
        images = [{"type": "image_url", "image_url": {"url": url}} for url in message.images]
        item["content"] = [{"type": "text", "text": message.text}, *images]
    if message.calls:
        item["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.calls
        ]
    yield item


def _is_chat(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    has_role = item.get("role") in ("system", "developer", "user", "assistant", "tool", "function")
    return has_role and "parts" not in item and isinstance(item.get("content"), str | None)


def _fields_of(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_none=True)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    if is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in fields(value)}
    return value.value if isinstance(value, Enum) else str(value)
