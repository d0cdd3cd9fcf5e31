"""Finds the actions in a reply that is plain text, as agents without tool calls write them."""

import re

from mempi.formats.messages.text_calls import calls_in_json, calls_in_markup
from mempi.llm.replies import read_reply
from mempi.types import Reply

THINKING_MARKS = ("<", "[", "◁", "assistantfinal")  # every way of marking a thought has one
SHELLS = ("bash", "sh", "shell", "zsh", "powershell")

_LABEL = re.compile(
    r"^[ \t>*#]*(thought|think|action input|action|act|observation|final answer)[ \d*]*:\**", re.I | re.M
)
_OBSERVATION = re.compile(r"observation[ \d]*:\s*", re.I)
_CODE = re.compile(r"```(\w*)[ \t]*\n(.*?)```", re.S)


def without_thinking(reply: str) -> str:
    """A reply without what stands in thinking tags."""
    may_think = any(mark in reply for mark in THINKING_MARKS)  # far quicker than reading every reply
    return (read_reply(Reply(reply)).text if may_think else reply).strip()


def actions_in(reply: str) -> list[str] | None:
    """The actions that a reply writes as markup, JSON or `Action:` lines: none for a thought, None for other text."""
    for read in (calls_in_markup, calls_in_json, _labelled_actions):
        if (actions := read(reply)) is not None:
            return actions
    return None


def fenced_commands(reply: str, is_answered: bool) -> list[str] | None:
    """The code that a reply gives to be run. Other code than a shell's may be the answer itself, unless it gets one."""
    blocks = _CODE.findall(reply)
    commands = [code for language, code in blocks if language.lower() in SHELLS or language.endswith("_command")]
    if not commands and is_answered:
        commands = [code for _, code in blocks[-1:]]
    return [command.strip() for command in commands if command.strip()] or None


def observation_in(text: str) -> str:
    """What the environment said, without an `Observation:` label."""
    label = _OBSERVATION.match(text)
    return text[label.end() :] if label else text


def _labelled_actions(reply: str) -> list[str] | None:
    if not any(map(_LABEL.match, reply.split("\n"))):  # quicker than a search, and most replies have no label
        return None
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


def _code_in(text: str) -> str:
    block = _CODE.search(text)
    return block[2].strip() if block else ""
