"""Finds a record's conversation by its shape, wherever the record keeps it and whatever it calls it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mempi.formats.messages.formats import role_of
from mempi.formats.messages.parts import is_known_part
from mempi.formats.messages.wrappers import first_of, listed_messages, unpacked_whole, unwrapped

PROMPT_NAMES = ("prompt", "input", "question", "query", "instruction")
REPLY_NAMES = ("response", "completion", "output", "outputs", "reply", "response_body", "choices")
SYSTEM_NAMES = ("system", "system_prompt", "instructions")
# These hold what the agent was offered, or should have said, and not what it did.
_NOT_PLAYED = re.compile(
    r"tools|functions|answers?|(\w+_)?(tools?_(def|schema|spec)\w*|available_tools|demos?|examples?|few_?shots?|expected|gold"
    r"|ground_truth|reference|target|ideal|judge|grader|logprobs)(_\w+)?",
    re.I,
)
MAX_DEPTH = 4


@dataclass(frozen=True)
class Held:
    """A list of messages within a record."""

    path: tuple[str, ...]
    items: list[Any]
    holders: tuple[Mapping[str, Any], ...]  # the objects on the way to it, without the record itself

    @property
    def expression(self) -> str:
        """Its place, in JMESPath."""
        return ".".join(map(quoted_name, self.path))

    @property
    def has_replies(self) -> bool:
        """Whether the assistant speaks in it."""
        return any(role_of(item) == "assistant" for item in self.items)

    @property
    def has_request(self) -> bool:
        """Whether the user speaks in it."""
        return any(role_of(item) == "user" for item in self.items)


def quoted_name(name: str) -> str:
    """A field's name as a JMESPath expression."""
    return name if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) else f'"{name}"'


def messages_within(record: Mapping[str, Any], passed_over: Any = None) -> list[Held]:
    """Every field of the record, at any depth, that holds messages. The value `passed_over` is not looked at."""
    held = {}
    for candidate in _held_in(record, (), (), passed_over):
        held[tuple(name.lower().replace("-", "_").replace(" ", "_") for name in candidate.path)] = candidate
    return list(held.values())  # a record has each name as it was spelt, and again in lower case


def reply_in(record: Mapping[str, Any]) -> list[Any] | str | None:
    """What a record gives as the answer to its messages: more messages, or text."""
    reply = first_of(record, *REPLY_NAMES)
    if reply is not None and reply is record.get("choices"):
        reply = {"choices": reply}
    items = listed_messages(reply)
    if items and any(map(role_of, items)):
        return items
    if items and any(isinstance(item, dict) and "tool_calls" in item for item in items):
        return [{"role": "assistant", **item} for item in items]
    if isinstance(reply, dict):
        reply = first_of(reply, "content", "text", "output_text", "output")
    if isinstance(reply, list) and any(map(is_known_part, reply)):
        return [{"role": "assistant", "content": reply}]
    return reply if isinstance(reply, str) and reply.strip() else None


def prompt_in(record: Mapping[str, Any]) -> str | None:
    """The user's request, in a record that gives it as text."""
    texts = (record.get(name) for name in PROMPT_NAMES)
    return next((text for text in texts if isinstance(text, str) and text.strip()), None)


def system_prompt_in(record: Mapping[str, Any]) -> list[Any]:
    """The system prompt as a list of one message, where it stands beside the messages."""
    system = first_of(record, *SYSTEM_NAMES)
    return [{"role": "system", "content": system}] if isinstance(system, str) and system.strip() else []


def records_within(record: Mapping[str, Any], depth: int = 2) -> Iterator[tuple[str, list[Any]]]:
    """Each field that lists records with conversations, after its place in JMESPath."""
    for name, value in record.items():
        value = unpacked_whole(value) if isinstance(value, str) else value
        if _NOT_PLAYED.fullmatch(name) and name != "examples":
            continue
        if isinstance(value, list) and not any(map(role_of, value)):
            if any(map(_holds_conversation, value)):
                yield quoted_name(name), value
        elif isinstance(value, dict) and depth > 1:
            yield from ((f"{quoted_name(name)}.{path}", inner) for path, inner in records_within(value, depth - 1))


def _holds_conversation(value: Any) -> bool:
    value = unpacked_whole(value) if isinstance(value, str) else value
    if isinstance(value, list):
        return any(role_of(item) == "user" for item in value)
    return isinstance(value, dict) and any(held.has_request for held in messages_within(value))


def _held_in(
    holder: Mapping[str, Any], path: tuple[str, ...], holders: tuple[Mapping[str, Any], ...], passed_over: Any
) -> Iterator[Held]:
    for name, raw in holder.items():
        if raw is passed_over or not isinstance(raw, str | list | dict) or _NOT_PLAYED.fullmatch(name):
            continue
        value = unpacked_whole(raw) if isinstance(raw, str) else raw
        if isinstance(value, list):
            items = listed_messages(value) or []
            if any(map(role_of, items)):
                yield Held((*path, name), items, holders)
        elif isinstance(value, dict):
            if "role" in value and role_of(value):
                yield Held((*path, name), [unwrapped(value)], holders)
            elif len(path) < MAX_DEPTH:
                yield from _held_in(value, (*path, name), (*holders, value), passed_over)
