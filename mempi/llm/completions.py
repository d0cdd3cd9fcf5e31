"""Reads the body of an OpenAI-compatible chat completion."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mempi.llm.replies import read_reply
from mempi.types import Messages, Reply, ToolCall
from mempi.utils.text import encodable

CHARS_PER_TOKEN = 4  # for pacing, and for servers that report no usage


@dataclass(frozen=True)
class Completion:
    """A reply, and the tokens that are billed for it."""

    reply: Reply
    input_tokens: int
    output_tokens: int


def read_completion(body: Mapping[str, Any], messages: Messages) -> Completion:
    """The first choice. A body of another shape raises AttributeError, LookupError, TypeError or ValueError."""
    choice = body["choices"][0]
    text, thought = _text_and_thought(choice["message"])
    usage = body.get("usage") or {}
    read = int(usage.get("prompt_tokens") or estimate_tokens(messages))
    written = int(usage.get("completion_tokens") or len((text or "") + thought) // CHARS_PER_TOKEN)
    # Some APIs show a hidden thought only in the total.
    itemised = usage.get("prompt_tokens") and usage.get("completion_tokens") is not None
    unlisted = max(int(usage.get("total_tokens") or 0) - read - written, 0) if itemised else 0
    hidden = unlisted or (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")

    calls = tuple(map(_call, choice["message"].get("tool_calls") or ()))
    ending = choice.get("finish_reason")
    cut = ending in ("length", "max_tokens", "model_length")
    thinks = bool(thought or hidden or (cut and not text and not calls))
    explained = thinks or calls or ending in ("content_filter", "tool_calls") or choice["message"].get("refusal")
    if text is None and not explained:
        raise TypeError("the message has no content")
    reply = Reply(encodable(text or ""), read + written + unlisted, calls, cut)
    reply = replace(reply, thought=encodable(thought)) if thinks else reply
    return Completion(read_reply(reply), read, written + unlisted)


def estimate_tokens(messages: Messages) -> int:
    """Roughly how many tokens the messages' texts have."""
    parts = [
        part
        for each in messages
        for part in ([each["content"]] if isinstance(each["content"], str) else each["content"])
    ]
    return sum(len(part if isinstance(part, str) else part.get("text", "")) for part in parts) // CHARS_PER_TOKEN


def _text_and_thought(message: Mapping[str, Any]) -> tuple[str | None, str]:
    content = message.get("content")
    thought = message.get("reasoning_content") or message.get("reasoning") or ""
    thought = thought.strip() if isinstance(thought, str) else ""
    if isinstance(content, list):
        thinking = [part for part in content if part.get("type") in ("thinking", "reasoning")]
        thought += _joined([part.get("thinking") or part for part in thinking])
        return _joined([part for part in content if part not in thinking]), thought
    if not isinstance(content, str | None):
        raise TypeError("the message's content is not text")
    return content, thought


def _joined(part: Any) -> str:
    """The text of a string, a content part, or a list of those."""
    if isinstance(part, list):
        return "".join(map(_joined, part))
    return part if isinstance(part, str) else str(part.get("text") or "")


def _call(call: Mapping[str, Any]) -> ToolCall:
    arguments = call["function"].get("arguments") or "{}"  # some servers send the object itself
    return ToolCall(
        str(call.get("id")),
        call["function"]["name"],
        arguments if isinstance(arguments, str) else json.dumps(arguments),
    )
