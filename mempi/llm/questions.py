"""What is asked of an endpoint, and how that is put to a server that rejects part of the usual request."""

import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from mempi.types import Messages

Tools = Sequence[Mapping[str, Any]]

# What a server may reject, beside an option of the request, which goes by its own name.
SYSTEM_ROLE = "the system role"
THINKING_WITH_TOOLS = "tools unless reasoning_effort is none"

_NO_SYSTEM_ROLE = re.compile(
    r"roles must alternate|developer instruction is not enabled|only user and assistant roles"
    r"|system\W{1,3}(role|message|prompt|instruction)s?\W{1,3}((is|are) )?(not (supported|allowed)|unsupported)"
    r"|(not support|unsupported role|invalid role)\W{1,4}(the )?system\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Question:
    """What is asked of the model. `room` is the tokens for thinking, on top of `max_tokens`."""

    messages: Messages
    max_tokens: int
    temperature: float = 0.0
    seed: int = 0
    tools: Tools = ()
    room: int = 0

    @property
    def limit(self) -> int:
        """The most tokens that the model may write."""
        return self.max_tokens + self.room


def request_for(question: Question, extra_body: Mapping[str, Any], rejected: Set[str]) -> dict[str, Any]:
    """The arguments of the OpenAI client's `create`, but for the model, without what the server has `rejected`."""
    messages = _without_system_role(question.messages) if SYSTEM_ROLE in rejected else question.messages
    request = {"messages": messages, **_options(question, rejected), "extra_body": extra_body}
    if question.tools:
        request["tools"] = question.tools
        if THINKING_WITH_TOOLS in rejected:
            request["extra_body"] = {**extra_body, "reasoning_effort": "none"}
    return request


def rejected_form(error_text: str, question: Question, rejected: Set[str]) -> str | None:
    """`SYSTEM_ROLE` or `THINKING_WITH_TOOLS`, if the error is about one that the request still had."""
    has_system_role = question.messages[0]["role"] == "system" and SYSTEM_ROLE not in rejected
    if has_system_role and _NO_SYSTEM_ROLE.search(error_text):
        return SYSTEM_ROLE
    if question.tools and THINKING_WITH_TOOLS not in rejected and "reasoning_effort" in error_text:
        return THINKING_WITH_TOOLS
    return None


def rejected_option(error_text: str, question: Question, rejected: Set[str]) -> str | None:
    """An option of the request that the error names, and that the request can do without."""
    needed = {"max_completion_tokens"}
    if question.room and "max_completion_tokens" not in error_text:
        needed.add("max_tokens")  # its size is what the server objects to
    for name in _options(question, rejected):
        if name not in needed and re.search(rf"\b{name}\b", error_text):
            return name
    return None


def with_text_around(message: Mapping[str, Any], before: str = "", after: str = "") -> dict[str, Any]:
    """A copy of the message with more text at its start or its end."""
    content = message["content"]
    if isinstance(content, str):
        return {**message, "content": before + content + after}
    opening, closing = ([{"type": "text", "text": text}] if text else [] for text in (before, after))
    return {**message, "content": [*opening, *content, *closing]}


def _options(question: Question, rejected: Set[str]) -> dict[str, Any]:
    length = "max_completion_tokens" if "max_tokens" in rejected else "max_tokens"
    options = {length: question.limit, "temperature": question.temperature}
    if question.seed:
        options["seed"] = question.seed % 2**31
    return {name: value for name, value in options.items() if name not in rejected}


def _without_system_role(messages: Messages) -> Messages:
    """The system message's text opens the first user message."""
    system, *rest = messages
    if system["role"] != "system":
        return messages
    if rest and rest[0]["role"] == "user":
        return [with_text_around(rest[0], before=f"{system['content']}\n\n"), *rest[1:]]
    return [{**system, "role": "user"}, *rest]
