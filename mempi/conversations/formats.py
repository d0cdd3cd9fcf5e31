"""Reads the messages of any API as `Message`s.

Each item is read by its own shape, so a list may mix OpenAI's chat messages and Responses items, Anthropic's blocks,
ShareGPT's turns, and the messages of Gemini, LangChain, pydantic-ai and OpenTelemetry.
"""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from mempi.conversations.message import Message, Role, ToolResult
from mempi.conversations.parts import (
    Image,
    Part,
    first_of,
    is_call,
    is_result,
    kind_of,
    read_call,
    read_parts,
    read_result,
    without_injected_context,
)
from mempi.errors import MempiError, first_line
from mempi.types import ToolCall

log = logging.getLogger(__name__)

ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "customer"), "user"),
    **dict.fromkeys(("assistant", "model", "ai", "gpt", "chatgpt", "bot", "agent", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "environment", "ipython", "function_response"), "tool"),
}
PYDANTIC_AI_ROLES: dict[str, Role] = {"system_prompt": "system", "user_prompt": "user"}


def read_messages(raw: str | Sequence[Any]) -> list[Message]:
    """The messages of a conversation, given as JSON values. A string is one user message, as in the Responses API.

    Items that are no turn, such as reasoning, give no message. One that cannot be read raises a `MempiError`.
    """
    items = [{"role": "user", "content": raw}] if isinstance(raw, str) else raw
    messages: list[Message] = []
    for index, item in enumerate(items):
        try:
            messages += _read_item(item, index)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
            raise MempiError(f"message {index + 1} cannot be read: {cause}") from error
    return messages


def _read_item(item: Any, index: int) -> Iterator[Message]:
    if not isinstance(item, Mapping):
        raise ValueError(f"it is {item!r:.40}, not an object with a role")
    kind = kind_of(item)
    speaker = first_of(item, "role", "from", "source", "speaker")
    if speaker is None and kind in ROLES and not is_call(kind):  # LangChain
        yield from _read_turn(kind, item.get("data") or item, index)
    elif speaker is not None:
        yield from _read_turn(str(speaker).strip().lower(), item, index)
    elif "parts" in item:
        yield from _read_pydantic_ai(item, index)
    elif is_call(kind):
        yield from _messages("assistant", _with_own_result(item), index)
    elif is_result(kind):
        yield from _messages("tool", [read_result(item)], index)
    elif not kind or ("content" in item and kind != "reasoning"):
        raise KeyError("role")


def _read_turn(speaker: str, item: Mapping[str, Any], index: int) -> Iterator[Message]:
    if speaker not in ROLES:
        _warn_of_role(speaker[:40])
        return iter(())
    role = ROLES[speaker]
    content = first_of(item, "content", "value", "parts", "message", "text")
    if speaker == "function_call":  # ShareGPT holds a call, or a list of them, as JSON text
        calls = json.loads(content) if isinstance(content, str) else content
        return _messages(role, map(read_call, calls if isinstance(calls, list) else [calls]), index)
    if role == "tool" and not _holds_results(content):
        return _messages(role, [read_result({**item, "content": content})], index)
    older_form = [item["function_call"]] if item.get("function_call") else []
    parts = [*read_parts(content), *map(read_call, item.get("tool_calls") or older_form)]
    if isinstance(item.get("observation"), Mapping):  # ATIF keeps a step's results within it
        parts += map(read_result, item["observation"].get("results") or ())
    return _messages(role, parts, index)


@lru_cache(maxsize=64)
def _warn_of_role(speaker: str) -> None:
    log.warning("messages with the role %r are left out; the roles are system, user, assistant and tool", speaker)


def _read_pydantic_ai(item: Mapping[str, Any], index: int) -> Iterator[Message]:
    """A request holds the turns of several roles, and a response is the assistant's turn."""
    parts = item["parts"]
    if isinstance(item.get("instructions"), str):
        yield from _messages("system", [item["instructions"]], index)
    for part in parts:
        if role := PYDANTIC_AI_ROLES.get(kind_of(part)):
            yield from _messages(role, read_parts([part]), index)
    others = [part for part in parts if kind_of(part) not in PYDANTIC_AI_ROLES]
    if found := list(read_parts(others)):
        yield from _messages("assistant", found, index)


def _with_own_result(call: Mapping[str, Any]) -> Iterator[Part]:
    """A tool that the provider runs has its call and its result in one item."""
    yield read_call(call)
    if first_of(call, "output", "error") is not None:
        yield read_result(call)


def _holds_results(content: Any) -> bool:
    parts = content if isinstance(content, list) else []
    return any(isinstance(part, Mapping) and (is_result(kind_of(part)) or "functionResponse" in part) for part in parts)


def _messages(role: Role, found: Iterable[Part], index: int) -> Iterator[Message]:
    """Results are a message of their own: after the assistant's calls, and before what the user goes on to say."""
    parts = list(found)
    text = "\n".join(part for part in parts if isinstance(part, str)).strip()
    calls = tuple(part for part in parts if isinstance(part, ToolCall))
    results = tuple(part for part in parts if isinstance(part, ToolResult))
    images = tuple(part.url for part in parts if isinstance(part, Image))
    if role == "user":
        text = without_injected_context(text)
    if results and role != "assistant":
        yield Message("tool", results=results, index=index)
    if role != "tool" and (text or calls or images or not results):
        yield Message(role, text, calls, images=images, index=index)
    if results and role == "assistant":
        yield Message("tool", results=results, index=index)
