"""Takes messages out of what they are packed in: JSON inside a string, a wrapper, or an API's whole response."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

SPEAKER_NAMES = ("role", "from", "source", "speaker", "sender", "author")
# Fields that hold a list of messages, in a request or in a response.
LIST_NAMES = ("messages", "contents", "output", "generations")
# Fields that hold one message. A choice has `message`, Gemini's candidate `content`, and LangChain's dump `kwargs`.
WRAPPER_NAMES = ("message", "kwargs", "data", "payload", "item", "content")
MAX_WRAPPERS = 4

_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[\[{"]|")')
_MESSAGE_CLASS = re.compile(r"(Human|User|AI|Assistant|System|Tool|Function)Message(Chunk)?")


def first_of(record: Mapping[str, Any], *names: str) -> Any:
    """The value of the first of these fields that is there and is not null."""
    for name in names:
        if (value := record.get(name)) is not None:
            return value
    return None


def unpacked(value: Any) -> Any:
    """The value that a string spells in JSON, however many times it was encoded. Anything else comes back as it is."""
    while isinstance(value, str) and _JSON_START.match(value):
        try:
            value = json.loads(value)
        except (RecursionError, ValueError):
            break
    return value


def unpacked_whole(text: str) -> Any:
    """As `unpacked`, for text that will be stored: half of a surrogate pair becomes `?`."""
    value = unpacked(text)
    if re.search(r"\\u[dD][89a-fA-F]", text):
        with suppress(RecursionError):
            return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    return value


def speaker_of(item: Mapping[str, Any]) -> str | None:
    """The role that an item states, in lower case and with `_` for hyphens."""
    speaker = first_of(item, *SPEAKER_NAMES)
    if isinstance(speaker, dict):
        speaker = speaker.get("role")
    if speaker is None:
        return None
    return str(speaker).strip().lower().removeprefix("messagerole.").replace("-", "_")


def unwrapped(item: Any) -> Any:
    """The message within an item, or the item itself if it wraps none."""
    item = unpacked_whole(item) if isinstance(item, str) else item
    for _ in range(MAX_WRAPPERS):
        if not isinstance(item, dict) or "role" in item:
            break
        inner = _wrapped_in(item)
        if inner is None:
            break
        item = inner
    return item


def listed_messages(value: Any) -> list[Any] | None:
    """The items of a value that may be a list of messages, one message, a request or a response. None for text."""
    value = unpacked_whole(value) if isinstance(value, str) else value
    if isinstance(value, list):
        is_batch_of_one = len(value) == 1 and isinstance(value[0], list)
        return listed_messages(value[0]) if is_batch_of_one else value
    if not isinstance(value, dict):
        return None
    if "role" in value:
        return [value]
    if isinstance(samples := first_of(value, "choices", "candidates"), list):
        return samples[:1]
    inner = first_of(value, *LIST_NAMES, "body")
    return listed_messages(inner) or [value]


def _wrapped_in(item: dict[str, Any]) -> dict[str, Any] | None:
    role = _role_of_class(item)
    for name in WRAPPER_NAMES:
        inner = item.get(name)
        if isinstance(inner, str) and name != "content" and not (role or speaker_of(item)):
            inner = unpacked_whole(inner)
        if not isinstance(inner, dict):
            continue
        if "role" in inner:
            return inner
        if role and name == "kwargs":
            return {**inner, "role": role}
        if name == "data" and "content" in inner and "type" in item:
            return {**inner, "type": item["type"]}
        if name != "content" and not speaker_of(item) and _may_be_message(inner):
            return inner
    if role:
        return {**item, "role": role}
    if len(item) == 1:
        (inner,) = item.values()
        if isinstance(inner, dict) and _may_be_message(inner):
            return inner
    return None


def _may_be_message(value: dict[str, Any]) -> bool:
    return any(name in value for name in ("role", "from", "type", "parts", *WRAPPER_NAMES))


def _role_of_class(item: Mapping[str, Any]) -> str | None:
    """A serialised object names its class, as `HumanMessage`, in its type or at the end of its import path."""
    path = item.get("id")
    name = path[-1] if isinstance(path, list) and path else item.get("type")
    match = _MESSAGE_CLASS.fullmatch(name) if isinstance(name, str) else None
    return match[1].lower() if match else None
