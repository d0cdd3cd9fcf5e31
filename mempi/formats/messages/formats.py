"""Reads the messages of any API as `Message`s.

Each item is read by its own shape, so a list may mix OpenAI's chat messages and Responses items, Anthropic's blocks,
ShareGPT's turns, and the messages of Gemini, LangChain, pydantic-ai and OpenTelemetry. Whatever is neither understood
nor known to carry no action is reported as `Unread`.
"""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from mempi.errors import MempiError, first_line
from mempi.formats.messages.injected import users_words
from mempi.formats.messages.message import Message, Role, ToolResult, Unread
from mempi.formats.messages.parts import (
    CALL_ID_NAMES,
    RESULT_NAMES,
    Image,
    NotUnderstoodError,
    Part,
    carries_no_action,
    has_shape_of_call,
    holds_results,
    is_call,
    is_result,
    kind_of,
    read_call,
    read_call_and_result,
    read_parts,
    read_result,
    snake_case,
)
from mempi.formats.messages.text_calls import listed_calls
from mempi.formats.messages.wrappers import SPEAKER_NAMES, first_of, speaker_of, unpacked_whole, unwrapped
from mempi.types import ToolCall

log = logging.getLogger(__name__)

IGNORE = "ignore"
CALLER_ROLES = ("function_call", "tool_call")  # the content of such a message is the calls
ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "customer"), "user"),
    **dict.fromkeys(("assistant", "model", "ai", "gpt", "chatgpt", "gemini", "bot", "agent"), "assistant"),
    **dict.fromkeys(CALLER_ROLES, "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "environment", "ipython", "function_response"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result", "toolresult", "tool_output"), "tool"),
}
SILENT_ROLES = ("exit", "info", "reasoning", "thinking", "example_user", "example_assistant")
PYDANTIC_AI_ROLES: dict[str, Role] = {"system_prompt": "system", "user_prompt": "user"}
CONTENT_NAMES = ("content", "value", "parts", "message", "text", "contents")
CALL_LIST_NAMES = ("tool_calls", "toolCalls", "function_call", "function_calls", "tool_call", "toolInvocations")
RESULT_LIST_NAMES = ("observation", "tool_results", "toolResults", "tool_responses")

_READ_FIELDS = frozenset({*SPEAKER_NAMES, *CONTENT_NAMES, *CALL_LIST_NAMES, *CALL_ID_NAMES, "type", "name"})
_BOOKKEEPING = re.compile(
    r"\w*(_?id|time(stamp)?|_at|model|usage|tokens?|status|reason|metadata|kwargs|signature|cost|choice)"
    r"|tools|functions|(available|invalid)_\w+|refusal|annotations|provider\w*|api|extras?|agent"
)
_NAMED_FOR_ACTIONS = re.compile(r"(\w+_)?(calls?|tool|tool_uses?|function|commands?|actions?|invocations?)(_\w+)?")


class UnknownShapeError(MempiError):
    """A message is sound, and in a shape that mempi does not know."""


def read_messages(
    raw: str | Sequence[Any],
    read_as: Mapping[str, str] | None = None,
    on_unread: Callable[[int, Unread], None] | None = None,
) -> list[Message]:
    """The messages of a conversation, given as JSON values. A string is one user message, as in the Responses API.

    Items that are no turn, such as reasoning, give no message. One that cannot be read raises a `MempiError`.

    Args:
        read_as: For a role, type or field that mempi does not know, the role to read it as, or `IGNORE`. Its keys
            come from `option_key`.
        on_unread: Is given each item's index and what was not understood in it. By default, a warning names that.
    """
    items = [{"role": "user", "content": raw}] if isinstance(raw, str) else raw
    read_as = read_as or {}
    messages: list[Message] = []
    for index, item in enumerate(items):
        if not read_as and (plain := _plain_turn(item, index)):
            messages.append(plain)
            continue
        try:
            turns = list(_read_item(unwrapped(item), index, read_as))
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
            refusal = UnknownShapeError if isinstance(error, NotUnderstoodError) else MempiError
            raise refusal(f"message {index + 1} cannot be read: {cause}") from error
        for turn in turns:
            if isinstance(turn, Message):
                messages.append(turn)
            elif read_as.get(option_key(turn.name)) == IGNORE:
                continue
            elif on_unread:
                on_unread(index, turn)
            else:
                _warn_of(turn)
    return messages


@lru_cache(maxsize=256)
def option_key(name: str) -> str:
    """A role, type or field as a key of `read_as`, in which case and punctuation do not count."""
    return re.sub(r"[\W_]", "", name.lower())


def role_of(item: Any) -> Role | None:
    """The role of an item that has the shape of a message, a call or a result. None for anything else."""
    item = unwrapped(item)
    if not isinstance(item, dict):
        return None
    kind = kind_of(item)
    role = ROLES.get(speaker_of(item) or kind)
    if role and any(name in item for name in (*CONTENT_NAMES, *CALL_LIST_NAMES)):
        return role
    if is_call(kind) and kind not in ("function", "tool"):  # which are also the types of a tool's definition
        return "assistant"
    return "tool" if is_result(kind) else None


@lru_cache(maxsize=64)
def _warn_of(unread: Unread) -> None:
    log.warning("%s of a message is not understood, and is left out", unread)


def _plain_turn(item: Any, index: int) -> Message | None:
    """A short cut for most of a log's messages, which have a role and prose, and nothing else."""
    if not (isinstance(item, dict) and len(item) == 2):
        return None
    role, text = item.get("role"), item.get("content")
    if role not in ("system", "user", "assistant") or not (isinstance(text, str) and text[:1].isalnum()):
        return None
    return Message(role, users_words(text.strip()) if role == "user" else text.strip(), index=index)


def _read_item(item: Any, index: int, read_as: Mapping[str, str]) -> Iterable[Message | Unread]:
    if isinstance(item, list) and len(item) == 2 and str(item[0]).lower() in ROLES:
        item = {"role": item[0], "content": item[1]}
    if not isinstance(item, dict):
        raise ValueError(f"it is {item!r:.40}, not an object with a role")
    if _is_demonstration(item):
        return ()
    kind = kind_of(item)
    speaker = speaker_of(item)
    has_content = first_of(item, *CONTENT_NAMES) is not None
    if is_result(kind):
        return _messages("tool", [read_result(item)], index)
    if is_call(kind) and (has_shape_of_call(item) or not (has_content or speaker)):
        return _messages("assistant", read_call_and_result(item), index)
    if _is_named(kind, read_as) and speaker is None:
        speaker = kind
    if speaker is not None:
        return _read_turn(read_as.get(option_key(speaker), speaker), item, index)
    if "parts" in item:
        return _read_pydantic_ai(item, index)
    if carries_no_action(kind):
        return ()
    if has_shape_of_call(item):
        return _messages("assistant", read_call_and_result(item), index)
    if kind and kind != "message":
        return [Unread("item", kind)]
    if fields := [name for name in item if name not in CONTENT_NAMES]:
        raise NotUnderstoodError(f"it has no role among its fields {', '.join(fields):.80}")
    raise KeyError("role")


def _is_named(kind: str, read_as: Mapping[str, str]) -> bool:
    """Whether the type names the speaker, as LangChain's does."""
    return kind in ROLES or kind in SILENT_ROLES or option_key(kind) in read_as


def _is_demonstration(item: Mapping[str, Any]) -> bool:
    is_flagged = item.get("is_demo") is True or item.get("example") is True
    return is_flagged or item.get("name") in ("example_user", "example_assistant")


def _read_turn(speaker: str, item: dict[str, Any], index: int) -> Iterable[Message | Unread]:
    if speaker in SILENT_ROLES or speaker == IGNORE:
        return ()
    if speaker not in ROLES:
        return [Unread("role", speaker)]
    role = ROLES[speaker]
    content = first_of(item, *CONTENT_NAMES)
    if isinstance(item.get("observation"), str) and "action" not in item and "content" in item:
        role = "tool"  # an event that names the kind of its observation
        item = {**item, "id": None}  # which is the event's own, and no call's
    parts: list[Part]
    if speaker in CALLER_ROLES and not first_of(item, *CALL_LIST_NAMES):
        text = "\n".join(part for part in read_parts(content) if isinstance(part, str))
        calls = listed_calls(text) or _as_list(item if content is None else content)
        parts = [part for call in calls for part in read_call_and_result(call)]
    elif role == "tool" and not holds_results(content):
        content = first_of(item, *RESULT_NAMES) if content is None else content
        parts = [read_result({**item, "content": content})]
    else:
        parts = [*read_parts(content), *_calls_beside(item), *_results_beside(item)]
    if not _READ_FIELDS.issuperset(item):
        parts += _other_fields(item, role, parts, has_content=content is not None)
    return _messages(role, parts, index)


def _calls_beside(item: Mapping[str, Any]) -> Iterator[Part]:
    """The calls that stand beside a message's content. LangChain may keep them only in `additional_kwargs`."""
    for holder in (item, item.get("additional_kwargs")):
        for name in CALL_LIST_NAMES if isinstance(holder, dict) else ():
            if holder and (calls := holder.get(name)):
                for call in _as_list(calls):
                    yield from read_call_and_result(call)
                return


def _results_beside(item: Mapping[str, Any]) -> Iterator[Part]:
    """ATIF and others keep a step's results within it."""
    results = first_of(item, *RESULT_LIST_NAMES)
    if isinstance(results, dict):
        results = results.get("results", [results])
    for result in results if isinstance(results, list) else ():
        yield read_result(result if isinstance(result, dict) else {"content": result})


def _other_fields(item: dict[str, Any], role: Role, parts: Sequence[Part], has_content: bool) -> Iterator[Part]:
    """Reads or reports the fields of a message that may hold what it says or does."""
    has_calls = any(isinstance(part, ToolCall) for part in parts)
    may_hide_calls = role == "assistant" and not has_calls
    if may_hide_calls and has_shape_of_call(item):
        yield from read_call_and_result(item)
        return
    for field, value in item.items():
        name = snake_case(field)
        if field in _READ_FIELDS or not value or not isinstance(value, str | list | dict):
            continue
        if _BOOKKEEPING.fullmatch(name) or carries_no_action(name) or (role == "tool" and name == "error"):
            continue
        if may_hide_calls and all(map(has_shape_of_call, calls := _as_list(value))):
            yield from (part for call in calls for part in read_call_and_result(call))
        elif may_hide_calls and name == "action" and isinstance(value, str):
            yield from _named_action(value, item.get("args"))
        elif (may_hide_calls and _NAMED_FOR_ACTIONS.fullmatch(name)) or not (has_content or has_calls):
            yield Unread("field", name)


def _named_action(action: str, arguments: Any) -> Iterator[Part]:
    if not isinstance(arguments, dict):
        yield f"Action: {action}"
    elif action not in ("message", "system"):
        yield read_call({"name": action, "args": arguments})


def _read_pydantic_ai(item: Mapping[str, Any], index: int) -> Iterator[Message | Unread]:
    """A request holds the turns of several roles, and a response is the assistant's turn."""
    parts = item["parts"]
    if not any("part_kind" in part for part in parts):
        raise NotUnderstoodError(f"it has no role among its fields {', '.join(item):.80}")
    if isinstance(item.get("instructions"), str):
        yield from _messages("system", [item["instructions"]], index)
    for part in parts:
        if role := PYDANTIC_AI_ROLES.get(kind_of(part)):
            yield from _messages(role, read_parts([part]), index)
    others = [part for part in parts if kind_of(part) not in PYDANTIC_AI_ROLES]
    if other_parts := list(read_parts(others)):
        yield from _messages("assistant", other_parts, index)


def _as_list(value: Any) -> list[Any]:
    value = unpacked_whole(value) if isinstance(value, str) else value
    return value if isinstance(value, list) else [value]


def _messages(role: Role, parts: Iterable[Part], index: int) -> Iterator[Message | Unread]:
    """Results are a message of their own: after the assistant's calls, and before what the user goes on to say."""
    texts: list[str] = []
    calls: list[ToolCall] = []
    results: list[ToolResult] = []
    images: list[str] = []
    for part in parts:
        if isinstance(part, str):
            texts.append(part)
        elif isinstance(part, ToolCall):
            calls.append(part)
        elif isinstance(part, ToolResult):
            results.append(part)
        elif isinstance(part, Image):
            images.append(part.url)
        else:
            yield part
    text = "\n".join(texts).strip()
    if role == "user":
        text = users_words(text)
    if results and role != "assistant":
        yield Message("tool", results=tuple(results), index=index)
    if role != "tool" and (text or calls or images or not results):
        yield Message(role, text, tuple(calls), images=tuple(images), index=index)
    if results and role == "assistant":
        yield Message("tool", results=tuple(results), index=index)
