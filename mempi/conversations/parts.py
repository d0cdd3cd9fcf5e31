"""Reads the parts of one message: text, images, tool calls and tool results, under the names that each API uses."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mempi.conversations.message import ToolResult
from mempi.types import ToolCall

_REASONING = ("thinking", "redacted_thinking", "reasoning")
_CALL = re.compile(r"(\w+_)?(tool_use|call)")  # tool_use, server_tool_use, function_call, web_search_call
_RESULT = re.compile(r"(\w+_)?(tool_result|tool_return|call_output|call_response)|retry_prompt")
# Coding agents put these in the user's turn, though the user did not write them.
_INJECTED = re.compile(
    r"^(?:# AGENTS\.md instructions for .*\n+)?[ \t]*"
    r"<(system-reminder|environment_context|environment_details|user_instructions|INSTRUCTIONS|ide_opened_file"
    r"|ide_selection|local-command-caveat|local-command-stdout|command-name|command-message)>"
    r"(?:(?!<\1>)(?s:.))*?</\1>[ \t]*\n?",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Image:
    """An image part."""

    url: str


Part = str | Image | ToolCall | ToolResult


def read_parts(content: Any) -> Iterator[Part]:
    """The parts of a message's content, which is text, one part or a list of parts. Reasoning is left out."""
    if isinstance(content, list | tuple):
        for part in content:
            yield from _read_part(part) if isinstance(part, Mapping) else read_parts(part)
    elif isinstance(content, Mapping) and kind_of(content) == "text":
        yield from _read_part(content)
    elif content is not None:
        yield _as_text(content)


def text_of(content: Any) -> str:
    """The text parts of a message's content, with a line break between them."""
    return "\n".join(part for part in read_parts(content) if isinstance(part, str)).strip()


def without_injected_context(text: str) -> str:
    """A user's turn without the blocks that the agent's own program added to it."""
    return _INJECTED.sub("", text).strip()


def kind_of(part: Mapping[str, Any]) -> str:
    """The type that a part or an item states, with `_` for hyphens."""
    return str(part.get("type") or part.get("part_kind") or "").replace("-", "_")


def is_call(kind: str) -> bool:
    """Whether parts or items of this type are tool calls."""
    return bool(_CALL.fullmatch(kind))


def is_result(kind: str) -> bool:
    """Whether parts or items of this type are tool results."""
    return bool(_RESULT.fullmatch(kind))


def read_call(call: Mapping[str, Any]) -> ToolCall:
    """A tool call of any API. Its arguments become JSON, unless they are text already."""
    inner = first_of(call, "function", "custom")
    body = inner if isinstance(inner, Mapping) else call
    name = first_of(body, "name", "tool_name", "toolName", "function_name", "function")
    if name is None and kind_of(call) not in ("", "function", "function_call", "tool_call", "tool_use"):
        name = kind_of(call).removesuffix("_call")  # one of the provider's own tools
    if not isinstance(name, str):
        raise ValueError("a tool call has no name")
    arguments = first_of(body, "arguments", "args", "input", "action")
    return ToolCall(_call_id(call), name, "" if arguments is None else _as_text(arguments))


def read_result(result: Mapping[str, Any]) -> ToolResult:
    """A tool's result, from a part, an item or a whole message."""
    content = first_of(result, "content", "output", "result", "response", "value")
    text = text_of(content) if _is_parts(content) else _as_text(content).strip()
    error = result.get("error")
    failed = (
        bool(error or first_of(result, "is_error", "isError"))
        or first_of(result, "status", "outcome") in ("error", "failed", "denied", "retried")
        or kind_of(result) == "retry_prompt"
    )
    if not text and isinstance(error, str | Mapping):
        text = _as_text(error.get("message", error) if isinstance(error, Mapping) else error)
    return ToolResult(_call_id(result), text, failed)


def first_of(record: Mapping[str, Any], *names: str) -> Any:
    """The value of the first of these fields that is there and is not null."""
    return next((record[name] for name in names if record.get(name) is not None), None)


def _read_part(part: Mapping[str, Any]) -> Iterator[Part]:
    kind = kind_of(part)
    if kind in _REASONING or part.get("thought") is True:
        return
    if is_call(kind):
        yield read_call(part)
    elif is_result(kind):
        yield read_result(part)
    elif call := first_of(part, "functionCall", "function_call", "toolUse"):  # Gemini and Bedrock state no type
        yield read_call(call)
    elif result := first_of(part, "functionResponse", "function_response", "toolResult"):
        yield read_result(result)
    elif kind in ("image", "image_url", "input_image"):
        if url := _image_url(part):
            yield Image(url)
    elif (text := first_of(part, "text", "refusal")) is not None:
        yield _as_text(text)
    elif kind in ("text", "user_prompt", "system_prompt"):
        yield from read_parts(part.get("content"))


def _image_url(part: Mapping[str, Any]) -> str:
    source = first_of(part, "image_url", "source", "image")
    if not isinstance(source, Mapping):
        return source if isinstance(source, str) else ""
    if source.get("data"):
        return f"data:{source.get('media_type', 'image/png')};base64,{source['data']}"
    return str(source.get("url") or "")


def _call_id(record: Mapping[str, Any]) -> str:
    names = ("call_id", "tool_call_id", "tool_use_id", "toolCallId", "toolUseId", "source_call_id", "id")
    return str(first_of(record, *names) or "")


def _is_parts(content: Any) -> bool:
    """False for a tool's own data, such as a list of search results."""
    if not isinstance(content, list):
        return content is None
    kinds = ("text", "input_text", "output_text", "image", "image_url", "input_image")
    return bool(content) and all(
        isinstance(part, Mapping) and (kind_of(part) in kinds or set(part) == {"text"}) for part in content
    )


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
