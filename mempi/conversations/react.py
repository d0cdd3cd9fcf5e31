"""Finds the actions in a reply that is plain text, as agents without tool calls write them."""

import json
import re
from contextlib import suppress

from mempi.conversations.parts import read_call
from mempi.llm.replies import read_reply
from mempi.types import Reply, ToolCall

_LABEL = re.compile(
    r"^[ \t>*#]*(thought|think|action input|action|act|observation|final answer)[ \d*]*:\**", re.I | re.M
)
_OBSERVATION = re.compile(r"observation[ \d]*:\s*", re.I)
_TAGGED_CALL = re.compile(r"<tool_call>((?:(?!<tool_call>).)*?)</tool_call>", re.S)  # as Hermes and Qwen write one
_CODE = re.compile(r"```\w*\n(.*?)```", re.S)


def call_text(call: ToolCall) -> str:
    """A tool call as a step's action: `name(arguments)`."""
    return f"{call.name}({call.arguments})"


def without_thinking(reply: str) -> str:
    """A reply without what stands in thinking tags."""
    return read_reply(Reply(reply)).text.strip()


def actions_in(reply: str) -> list[str] | None:
    """The actions of a reply with `Action:` lines or `<tool_call>` tags: none for a thought, None for other text."""
    if tagged := _TAGGED_CALL.findall(reply):
        return list(map(_tagged_call, tagged))
    _, *pieces = _LABEL.split(reply)
    actions: list[str] = []
    has_thought = False
    for label, text in zip(map(str.lower, pieces[::2]), map(str.strip, pieces[1::2]), strict=True):
        if label in ("action", "act"):
            actions.append(_code_in(text) or text)
        elif label == "action input" and actions:
            actions[-1] = f"{actions[-1]}({_code_in(text) or text})"
        elif label == "final answer":
            actions.append(f"answer: {text}")
        elif label == "observation" and actions:
            break  # the model went on to imagine the result
        has_thought |= label in ("thought", "think")
    if has_thought and not actions:
        actions = [_code_in(reply)]
    return [action for action in actions if action] if actions else None


def observation_in(text: str) -> str:
    """What the environment said, without an `Observation:` label."""
    label = _OBSERVATION.match(text)
    return text[label.end() :] if label else text


def _code_in(text: str) -> str:
    block = _CODE.search(text)
    return block[1].strip() if block else ""


def _tagged_call(body: str) -> str:
    with suppress(AttributeError, RecursionError, ValueError):
        return call_text(read_call(json.loads(body)))
    return body.strip()
