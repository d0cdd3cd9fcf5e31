"""Words an episode's steps as a procedure: what the agent did, without the values of that one case."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from mempi.agents.sentences import complete_sentences
from mempi.bank.hinters.identifiers import identifiers_in, is_identifier, is_personal, masked, mentions
from mempi.formats.messages import read_dialogue, read_messages
from mempi.types import Episode, Step

MAX_ACTION_CHARS = 160
THINKING_TOOLS = ("think", "thinking", "sequentialthinking", "todowrite", "update_plan")  # they act on nothing
COMMAND_ARGUMENTS = ("command", "cmd", "sql", "keystrokes", "action")  # here the value is the procedure

_CALL = re.compile(r"([\w.-]+)\((.*)\)", re.S)
_WORDS = re.compile(r"[^\W\d][\w./-]{0,29}( [\w./-]{1,20}){0,2}")


def procedure(episode: Episode, steps: Sequence[Step], limit: int) -> str:
    """The last `limit` of these steps of the episode, as a hint. A call that is repeated at once counts as one."""
    case = _Case(episode)
    phrases = []
    for phrase, run in groupby(filter(None, map(case.phrase, steps))):
        count = len(list(run))
        is_name = " " not in phrase and _are_tool_calls(steps)
        phrases += [f"{phrase} repeatedly"] if count > 1 and is_name else [phrase] * count
    listed = ", then ".join(phrases[-limit:])
    return f"Call {listed}." if listed and _are_tool_calls(steps) else listed


def is_tool_call(step: Step) -> bool:
    """Whether the step calls a tool with named arguments, or with none."""
    call = _CALL.fullmatch(step.action)
    return call is not None and call[2].lstrip()[:1] in ("", "{")


def _are_tool_calls(steps: Sequence[Step]) -> bool:
    return all(map(is_tool_call, steps))


class _Case:
    """What one episode showed the agent, by which its own values are told from the agent's choices."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._dialogue = read_dialogue(read_messages(episode.messages), episode.task.goal)
        self._identifiers = identifiers_in([episode])
        self._places = {id(step): place for place, step in enumerate(episode.steps)}

    def phrase(self, step: Step) -> str:
        """The step in a few words, never cut short. Empty if there is no such way to say it."""
        call = _CALL.fullmatch(step.action)
        if call and call[1].lower() in THINKING_TOOLS:
            return ""
        if call and is_tool_call(step):
            arguments = self._arguments(call[2], self._places[id(step)])
            written = f"{call[1]}({', '.join(arguments)})"
            return written if arguments and len(written) <= MAX_ACTION_CHARS else call[1]
        text = masked(" ".join(step.action.split()), self._identifiers)
        if len(text) <= MAX_ACTION_CHARS:
            return text
        # Cut one character further, so that the point in "3.5" does not pass for the end of a sentence.
        return call[1] if call else complete_sentences(f"{text[: MAX_ACTION_CHARS + 1]}_")

    def _arguments(self, written: str, place: int) -> list[str]:
        arguments: dict[str, Any] = {}
        with suppress(RecursionError, ValueError):
            arguments = json.loads(written)
        kept = []
        for name, value in arguments.items():
            if name in COMMAND_ARGUMENTS and isinstance(value, list) and all(isinstance(word, str) for word in value):
                value = " ".join(value)
            if name in COMMAND_ARGUMENTS and isinstance(value, str):
                kept.append(f'{name}="{masked(" ".join(value.split()), self._identifiers)}"')
            elif not is_personal(name) and self._is_choice(value, place):
                kept.append(f"{name}={json.dumps(value, ensure_ascii=False)}")
        return kept

    def _is_choice(self, value: Any, place: int) -> bool:
        """Whether it is a switch or a few words that the agent chose, and did not take from the customer's case."""
        if not isinstance(value, str):
            return isinstance(value, bool)
        if not _WORDS.fullmatch(value) or any(map(is_identifier, value.split())):
            return False
        episode = self._episode
        results = "\n".join(step.result for step in episode.steps[:place])
        answers = "\n".join(text for at, said in self._dialogue.user_turns.items() if at <= place for text in said)
        if mentions(answers.lower(), value.lower().replace("_", " ")) or re.search(f"[\"']{re.escape(value)}", results):
            return False
        if value.islower() and not any(map(str.isdigit, value)):
            return True
        # A name or a code. One that the case mentions is the case's own.
        return not mentions(f"{episode.task.goal}\n{episode.observation}\n{results}".lower(), value.lower())
