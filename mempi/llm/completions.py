"""Reads the body of an OpenAI-compatible chat completion."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mempi.llm.replies import read_reply
from mempi.llm.usage import Usage, has_hidden_thought, read_usage
from mempi.types import Messages, Reply, ToolCall
from mempi.utils.text import encodable

CHARS_PER_TOKEN = 4  # for pacing, and for servers that report no usage
# Servers refuse a tool's result unless the thought behind its call, or that thought's signature, comes back with it.
FIELDS_TO_SEND_BACK = (
    *("extra_content", "thought_signature", "provider_specific_fields"),  # Gemini, directly or through LiteLLM
    *("reasoning_details", "reasoning_content", "thinking_blocks"),  # OpenRouter, DeepSeek, Claude through LiteLLM
)


@dataclass(frozen=True)
class Completion:
    """A reply, and the tokens that are billed for it."""

    reply: Reply
    usage: Usage
    has_counts: bool  # False: the prompt's tokens are an estimate
    server: str  # its system_fingerprint


def read_completion(body: Mapping[str, Any], messages: Messages) -> Completion:
    """The first choice. A body of another shape raises AttributeError, LookupError, TypeError or ValueError."""
    choice = body["choices"][0]
    text, thought = _text_and_thought(choice["message"])
    reported = body.get("usage") or {}
    estimate = Usage(estimate_tokens(messages), len((text or "") + thought) // CHARS_PER_TOKEN)
    usage = read_usage(reported, estimate)
    hidden = has_hidden_thought(reported, usage)

    calls = tuple(map(_call, choice["message"].get("tool_calls") or ()))
    ending = choice.get("finish_reason")
    cut = ending in ("length", "max_tokens", "model_length")
    thinks = bool(thought or hidden or (cut and not text and not calls))
    if ending == "tool_calls" and not (calls or text):
        raise TypeError("the message has lost its tool call")
    explained = thinks or calls or ending == "content_filter" or choice["message"].get("refusal")
    if text is None and not explained:
        raise TypeError("the message has no content")
    reply = Reply(encodable(text or ""), usage.input_tokens + usage.output_tokens, calls, cut)
    reply = replace(reply, sent_back=_fields_to_send_back(choice["message"])) if calls else reply
    reply = replace(reply, thought=encodable(thought)) if thinks else reply
    server = str(body.get("system_fingerprint") or "")
    return Completion(read_reply(reply), usage, bool(reported.get("prompt_tokens")), server)


def assistant_message(reply: Reply) -> dict[str, Any]:
    """A reply with tool calls, as the message that comes before their results."""
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
            **call.sent_back,
        }
        for call in reply.calls
    ]
    return {"role": "assistant", "content": reply.text, "tool_calls": calls, **reply.sent_back}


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
        _fields_to_send_back(call),
    )


def _fields_to_send_back(message_or_call: Mapping[str, Any]) -> dict[str, Any]:
    return {name: message_or_call[name] for name in FIELDS_TO_SEND_BACK if message_or_call.get(name) is not None}
