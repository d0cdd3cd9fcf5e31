"""Reads a conversation in OpenAI's message format as a task and its steps."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from mempi.types import Step


def read_chat(messages: Sequence[Mapping[str, Any]]) -> tuple[str, list[Step]]:
    """The first user message is the task. Each tool call is a step, and so is each reply that calls no tool."""
    goal = ""
    moves = list[tuple[str, list[str]]]()
    by_call = dict[str, list[str]]()
    for message in messages:
        role = str(message["role"]).strip().lower()
        text = _text(message.get("content"))
        if role == "assistant":
            calls = message.get("tool_calls") or (
                [{"function": message["function_call"]}] if message.get("function_call") else []
            )
            for call in calls:
                function = call.get("function", call)
                arguments = function.get("arguments") or ""
                shown = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
                moves.append((f"{function['name']}({shown})", []))
                by_call[call.get("id") or ""] = moves[-1][1]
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


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(part if isinstance(part, str) else part.get("text") or "" for part in content).strip()
    return "" if content is None else (content if isinstance(content, str) else json.dumps(content)).strip()
