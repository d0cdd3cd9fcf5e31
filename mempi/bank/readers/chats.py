"""Reads a conversation as a task and its steps."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

from mempi.errors import require
from mempi.types import Messages, Step

MAX_BYTES = 16 * 2**20
PART_ROLES = {"system-prompt": "system", "user-prompt": "user", "text": "assistant"}  # of pydantic-ai's parts


def plain_messages(messages: Sequence[Any]) -> Messages:
    """A copy in OpenAI's format that JSON can hold, of dicts, the OpenAI client's objects or pydantic-ai's."""
    text = json.dumps(list(messages), default=_fields_of, ensure_ascii=False, skipkeys=True).encode(errors="replace")
    require(len(text) <= MAX_BYTES, f"an episode's messages may take at most {MAX_BYTES // 2**20} MiB")
    plain: list[dict[str, Any]] = []
    for message in json.loads(text):
        plain += _from_parts(message["parts"]) if "parts" in message and "role" not in message else [message]
    return plain


def read_chat(messages: Sequence[Mapping[str, Any]], goal: str = "") -> tuple[str, list[Step]]:
    """The task and the steps. Each tool call is a step, and so is each reply that calls no tool.

    Without a `goal`, the first user message is the task, and what comes before it is a greeting.
    """
    moves = list[tuple[str, list[str]]]()
    by_call = dict[str, list[str]]()
    for message in messages:
        role = str(message["role"]).strip().lower()
        text = message_text(message.get("content"))
        if role == "assistant":
            calls = tool_calls(message)
            for call_id, call in calls:
                moves.append((call, []))
                by_call[call_id] = moves[-1][1]
            if text and not calls:
                moves.append((text, []))
        elif role == "user" and not goal:
            goal = text
            moves = []  # a greeting before it is no step
        elif role in ("user", "tool", "function") and moves:
            by_call.get(message.get("tool_call_id") or "?", moves[-1][1]).append(text)
    results = ["\n".join(lines) for _, lines in moves]
    steps = [
        Step(action, result, error=result.startswith("Error"))
        for (action, _), result in zip(moves, results, strict=True)
    ]
    return goal, steps


def tool_calls(message: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each call's id, and the call written as `name(arguments)`."""
    older_form = [{"function": message["function_call"]}] if message.get("function_call") else []
    written = []
    for call in message.get("tool_calls") or older_form:
        function = call.get("function", call)
        arguments = function.get("arguments") or ""
        shown = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        written.append((call.get("id") or "", f"{function['name']}({shown})"))
    return written


def _fields_of(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_none=True)
    if is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in fields(value)}
    return value.value if isinstance(value, Enum) else str(value)


def _from_parts(parts: Sequence[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
    """One of pydantic-ai's requests or responses. Thinking and files are left out."""
    calls = [part for part in parts if part["part_kind"] == "tool-call"]
    for part in parts:
        kind = part["part_kind"]
        if kind in PART_ROLES and not calls:
            yield {"role": PART_ROLES[kind], "content": part["content"]}
        elif kind in ("tool-return", "retry-prompt"):
            said = part["content"] if isinstance(part["content"], str) else json.dumps(part["content"])
            content = said if kind == "tool-return" else f"Error: {said}"
            yield {"role": "tool", "tool_call_id": part.get("tool_call_id"), "content": content}
    if calls:
        yield {
            "role": "assistant",
            "content": "\n".join(part["content"] for part in parts if part["part_kind"] == "text") or None,
            "tool_calls": [
                {"id": call["tool_call_id"], "function": {"name": call["tool_name"], "arguments": call["args"]}}
                for call in calls
            ],
        }


def message_text(content: Any) -> str:
    """The text of a message's content, which may be a list of parts."""
    if isinstance(content, list):
        return "\n".join(part if isinstance(part, str) else part.get("text") or "" for part in content).strip()
    return "" if content is None else (content if isinstance(content, str) else json.dumps(content)).strip()
