"""Reads the parts of one message: text, images, tool calls and tool results, under the names that each API uses."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from mempi.formats.messages.failures import FAILED_STATES
from mempi.formats.messages.message import ToolResult, Unread
from mempi.formats.messages.wrappers import first_of, unpacked_whole
from mempi.types import ToolCall

TOOL_NAMES = ("name", "tool_name", "toolName", "function_name", "function", "tool")
ARGUMENT_NAMES = ("arguments", "args", "input", "parameters", "params", "tool_input", "tool_args", "action")
RESULT_NAMES = ("content", "output", "result", "response", "value", "text")
CALL_ID_NAMES = ("call_id", "tool_call_id", "tool_use_id", "toolCallId", "toolUseId", "source_call_id", "callID", "id")
TEXT_KINDS = ("text", "input_text", "output_text")
IMAGE_KINDS = ("image", "image_url", "input_image")

_CALL = re.compile(r"(\w+_)?(tool_use|call|toolcall|tool_invocation|tool_request)|function|tool|dynamic_tool")
_RESULT = re.compile(
    r"(\w+_)?((tool|function|call|execution)_(result|return|output|response))|retry_prompt|observation"
)
_THINKING = re.compile(r"(\w+_)?(thinking|reasoning|thought)(_\w+)?")
# Attachments, citations and a client's own bookkeeping.
_NO_ACTION = re.compile(
    r"(input_|output_)?(file|document|audio|video|media|binary|blob|uri)(_\w+)?|(inline|file)_data|data_\w+"
    r"|source(_\w+)?|citations?|search_result|step_(start|finish)|cache_(point|control)|compaction|summary|(\w+_)?snapshot"
    r"|patch|item_reference|tool_reference|container_upload|mcp_(list_tools|approval_\w+)|guard_content|usage"
)
_NAMES_A_PART = re.compile(r'"type\\*":\s*\\*"[\w.-]*?(?i:text|tool|call|function)|"function(Call|Response)')
_RESULT_BOOKKEEPING = re.compile(
    r"role|type|part_kind|name|status|state|\w*(id|error|time(stamp)?|name|metadata|kwargs)", re.I
)
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])|-")


@dataclass(frozen=True)
class Image:
    """An image part."""

    url: str


Part = str | Image | ToolCall | ToolResult | Unread


class NotUnderstoodError(ValueError):
    """The item is sound, and in a shape that mempi does not know."""


def read_parts(content: Any) -> Iterator[Part]:
    """The parts of a message's content, which is text, one part or a list of parts. Reasoning is left out."""
    content = _packed_parts(content) or content
    if isinstance(content, list | tuple):
        for part in content:
            yield from _read_part(part) if isinstance(part, dict) else read_parts(part)
    elif content is not None:
        yield as_text(content)


def kind_of(part: Mapping[str, Any]) -> str:
    """The type that a part or an item states, in lower case and with `_` between its words."""
    kind = part.get("type") or part.get("part_kind")
    return snake_case(str(kind).rpartition(".")[2]) if kind else ""


@lru_cache(maxsize=1024)
def snake_case(name: str) -> str:
    """`toolCall` and `tool-call` as `tool_call`."""
    return _CAMEL_HUMP.sub("_", name).lower()


@lru_cache(maxsize=1024)
def is_call(kind: str) -> bool:
    """Whether parts or items of this type are tool calls."""
    return bool(_CALL.fullmatch(kind))


@lru_cache(maxsize=1024)
def is_result(kind: str) -> bool:
    """Whether parts or items of this type are tool results."""
    return bool(_RESULT.fullmatch(kind))


@lru_cache(maxsize=1024)
def carries_no_action(kind: str) -> bool:
    """Whether parts or items of this type are known to hold no call, no result and no reply."""
    return bool(_THINKING.fullmatch(kind) or _NO_ACTION.fullmatch(kind))


def has_shape_of_call(value: Any) -> bool:
    """Whether an object names a tool and gives its arguments. A tool's definition also describes it."""
    if not isinstance(value, dict):
        return False
    body = _body_of_call(value)
    has_arguments = any(name in body for name in ARGUMENT_NAMES)
    return has_arguments and isinstance(first_of(body, *TOOL_NAMES), str) and "description" not in body


def read_call(call: Any) -> ToolCall:
    """A tool call of any API. Its arguments become JSON, unless they are text already."""
    call = unpacked_whole(call) if isinstance(call, str) else call
    if not isinstance(call, dict):
        raise NotUnderstoodError(f"a tool call is {call!r:.40}, not an object")
    body = _body_of_call(call)
    name = first_of(body, *TOOL_NAMES)
    kind = kind_of(call)
    if name is None and kind.endswith("_call") and kind not in ("function_call", "tool_call"):
        name = kind.removesuffix("_call")  # one of the provider's own tools
    if not (isinstance(name, str) and name):
        other_fields = _other_fields_of(body)
        if set(other_fields) - set(ARGUMENT_NAMES):
            raise NotUnderstoodError(f"a tool call has no name among its fields {', '.join(other_fields):.80}")
        raise ValueError("a tool call has no name")
    arguments = first_of(body, *ARGUMENT_NAMES)
    if arguments is None and not any(field in body for field in ARGUMENT_NAMES):
        arguments = _arguments_under_another_name(body)
    return ToolCall(_call_id(call) or _call_id(body), name, "" if arguments is None else as_text(arguments))


def read_call_and_result(call: Any) -> Iterator[Part]:
    """A call, and its result if the same object holds that too."""
    tool_call = read_call(call)
    yield tool_call
    if not isinstance(call, dict):
        return
    body = _body_of_call(call)
    if first_of(body, "output", "result", "error", "errorText") is not None:
        yield read_result({**body, "content": first_of(body, "output", "result"), "call_id": tool_call.id})


def read_result(result: Mapping[str, Any]) -> ToolResult:
    """A tool's result, from a part, an item or a whole message."""
    content = first_of(result, *RESULT_NAMES)
    if content is None and not any(name in result for name in RESULT_NAMES):
        others = {name: value for name, value in result.items() if not _RESULT_BOOKKEEPING.fullmatch(name)}
        content = next(iter(others.values())) if len(others) == 1 else others or None
    error = first_of(result, "error", "errorText")
    if isinstance(content, dict) and set(content) == {"type", "value"}:  # the AI SDK types its outputs
        error = error or str(content["type"]).startswith("error")
        content = content["value"]
    text = _text_of_result(content)
    failed = (
        bool(error or first_of(result, "is_error", "isError"))
        or first_of(result, "status", "outcome", "state") in FAILED_STATES
        or result.get("success") is False
        or kind_of(result) == "retry_prompt"
    )
    if not text and isinstance(error, str | dict):
        text = as_text(error.get("message", error) if isinstance(error, dict) else error)
    return ToolResult(_call_id(result), text, failed)


def holds_results(content: Any) -> bool:
    """Whether a message's content has parts that are tools' results."""
    parts = _packed_parts(content) or content
    objects = [part for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []
    return any(is_result(kind_of(part)) or any(map(_names_result, part)) for part in objects)


def _names_result(field: str) -> bool:
    return snake_case(field) in ("function_response", "tool_result")


def as_text(value: Any) -> str:
    """Text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _read_part(part: dict[str, Any]) -> Iterator[Part]:
    kind = kind_of(part)
    if part.get("thought") is True or carries_no_action(kind):
        return
    if is_call(kind):
        yield from read_call_and_result(part)
    elif is_result(kind):
        yield read_result(part)
    elif kind.startswith("tool_") and "toolCallId" in part:  # the AI SDK puts the tool's name in the type
        yield from read_call_and_result({"name": str(part["type"])[len("tool-") :], **part})
    elif kind in IMAGE_KINDS:
        if url := _image_url(part):
            yield Image(url)
    elif kind in ("text", "user_prompt", "system_prompt") and "content" in part:
        yield from read_parts(part["content"])
    else:
        yield from _read_by_fields(part, kind)


def _read_by_fields(part: dict[str, Any], kind: str) -> Iterator[Part]:
    """A part whose type says nothing. Those of Gemini and Bedrock have none, and one field that is named for it."""
    objects = {snake_case(name): value for name, value in part.items() if isinstance(value, dict)}
    if has_shape_of_call(part):
        yield from read_call_and_result(part)
    elif call := next((value for name, value in objects.items() if is_call(name)), None):
        yield read_call(call)
    elif result := next((value for name, value in objects.items() if is_result(name)), None):
        yield read_result(result)
    elif first_of(part, "tool_use_id", "tool_call_id", "toolCallId") and first_of(part, *RESULT_NAMES) is not None:
        yield read_result(part)
    elif (text := first_of(part, "text", "refusal")) is not None:
        yield as_text(text)
    else:
        fields = [name for name, value in part.items() if value and name not in ("type", "part_kind")]
        is_inert = not kind and any(carries_no_action(snake_case(name)) or name == "image" for name in fields)
        if fields and not is_inert:
            yield Unread("part", kind or snake_case(fields[0]))


def _packed_parts(content: Any) -> list[Any] | None:
    """The parts within JSON text or a wrapper, or a lone part as a list. A reply that merely is JSON has none."""
    if isinstance(content, str):
        is_json = content.startswith(("[", "{", '"'))
        if not (is_json and ('"type' in content or '"function' in content) and _NAMES_A_PART.search(content)):
            return None
        content = unpacked_whole(content)
    if isinstance(content, list):
        parts = [inner for part in content for inner in _packed_parts(part) or [part]]
        return parts if any(map(_is_typed_part, parts)) else None
    if not isinstance(content, dict):
        return None
    if isinstance(content.get("parts"), list):
        return list(content["parts"])
    if _is_typed_part(content):
        return [content]
    return _packed_parts(*content.values()) if len(content) == 1 else None


def _is_typed_part(part: Any) -> bool:
    """As `is_known_part`, or a part of such a type whose other fields are not known, which must then be reported."""
    if not isinstance(part, dict):
        return False
    kind = kind_of(part)
    return kind in (*TEXT_KINDS, "tool_use") or (is_known_part(part) and set(part) != {"text"})


def is_known_part(part: Any) -> bool:
    """Whether a value is surely text, a call or a result in a message's content, and not some other JSON."""
    if not isinstance(part, dict):
        return False
    kind = kind_of(part)
    if kind in TEXT_KINDS:
        return "text" in part or "content" in part
    if kind:
        return has_shape_of_call(part) if is_call(kind) else is_result(kind)
    return set(part) == {"text"} or any(name in part for name in ("functionCall", "functionResponse"))


def _body_of_call(call: dict[str, Any]) -> dict[str, Any]:
    for name in ("function", "custom", "functionCall", "function_call", "toolCall", "tool_call", "toolInvocation"):
        body = call.get(name)
        if isinstance(body, str):
            body = unpacked_whole(body)
        if isinstance(body, dict):
            return body if "name" in body else _body_of_call(body)
    state = call.get("state")
    return {**call, **state} if isinstance(state, dict) else call


def _other_fields_of(body: Mapping[str, Any]) -> list[str]:
    return [field for field in body if field not in ("type", "index", *CALL_ID_NAMES) and body[field]]


def _arguments_under_another_name(body: Mapping[str, Any]) -> Any:
    """The one field that holds an object, if there is just one."""
    values = [body[name] for name in _other_fields_of(body) if name not in ("output", "result", "error")]
    objects = [value for value in values if isinstance(value, dict) or str(value).startswith("{")]
    return objects[0] if len(objects) == 1 else None


def _text_of_result(content: Any) -> str:
    if _is_text_and_images(parts := _packed_parts(content)):
        content = parts
    if content is None:
        return ""
    if _is_text_and_images(content):
        return "\n".join(part for part in read_parts(content) if isinstance(part, str)).strip()
    return as_text(content).strip()


def _is_text_and_images(content: Any) -> bool:
    """False for a tool's own data, such as a list of search results."""
    if not (isinstance(content, list) and content):
        return False
    kinds = (*TEXT_KINDS, *IMAGE_KINDS)
    return all(isinstance(part, dict) and (kind_of(part) in kinds or set(part) == {"text"}) for part in content)


def _image_url(part: Mapping[str, Any]) -> str:
    source = first_of(part, "image_url", "source", "image")
    if not isinstance(source, dict):
        return source if isinstance(source, str) else ""
    if source.get("data"):
        return f"data:{source.get('media_type', 'image/png')};base64,{source['data']}"
    return str(source.get("url") or "")


def _call_id(record: Mapping[str, Any]) -> str:
    return str(first_of(record, *CALL_ID_NAMES) or "")
