"""Finds the tools that a hint names and the agent lacks.

mempi is never given an agent's list of tools, so the agent's episodes are the evidence.
"""

import json
import re
from collections.abc import Iterable

from mempi.types import Episode, Step

_WORD = re.compile(r"\w+")
_CALL = re.compile(r"\s*[\w.-]+\(.*\)\s*", re.S)
_ARGUMENTS = re.compile(r"\((?!s\))[^()]*\)")  # "file(s)" is no call
_NAMED_AS_A_TOOL = re.compile(
    r"\b([A-Za-z]\w*)\(\)"  # search(...)
    r"|\b([A-Za-z][A-Za-z0-9]*(?:_[A-Za-z0-9]+)+)\b(?![=@/]|\.\w)"  # search_orders, but no argument, path or address
    r"|\b(?:[Cc]all|[Uu]se|[Ii]nvoke) (?:the )?`(\w+)`"
    r"|\b[Tt]he `?(\w+)`? tool\b"
)
_IN_A_LIST_OF_CALLS = re.compile(r"(?:^Call|, then) (\w+)(?=[,.]|$| repeatedly)")  # as the bank words a procedure
_NOT_NAMES = {"right", "correct", "same", "other", "appropriate", "first", "next", "last", "wrong", "stop", "finish"}
_NO_SUCH_TOOL = re.compile(
    r"\b(unknown|no such|invalid|not a valid|unrecogni[sz]ed) (tool|function|action)"
    r"|\b(tool|function)\b.{0,80}\b(not found|not exist|not available|not defined)",
    re.I,
)


def tools_named_in(hint: str) -> list[str]:
    """The words that the hint uses as the names of tools."""
    without_arguments = _ARGUMENTS.sub("()", hint)
    names = [match[match.lastindex or 0] for match in _NAMED_AS_A_TOOL.finditer(without_arguments)]
    if hint.startswith("Call "):
        names += _IN_A_LIST_OF_CALLS.findall(without_arguments)
    return [name for name in dict.fromkeys(names) if name not in _NOT_NAMES]


class KnownWords:
    """What some episodes show of the agent's world. A word in a prompt, a call or a result is no invented tool."""

    def __init__(self, episodes: Iterable[Episode]) -> None:
        self._words: set[str] = set()
        self._agent_calls_tools = False
        for episode in episodes:
            self.add(episode)

    def add(self, episode: Episode) -> None:
        """A hinted episode may echo its hint, so there only the calls that were accepted count."""
        calls = [step for step in episode.steps if _CALL.fullmatch(step.action)]
        self._agent_calls_tools |= bool(calls)
        texts = [episode.task.goal]
        texts += [f"{step.action} {step.result}" for step in calls if not _is_refused(step)]
        if not (episode.hint or episode.hints):
            prompts = [message for message in episode.messages if _is_prompt(message)]
            texts += [episode.observation, json.dumps(prompts, default=str).replace("\\n", " ")]
        self._words.update(word.lower() for text in texts for word in _WORD.findall(text))

    def unknown_tools(self, hint: str) -> list[str]:
        """Those that the hint names and no episode shows. There are none for an agent that calls no tools."""
        if not self._agent_calls_tools:
            return []
        return [name for name in tools_named_in(hint) if name.lower() not in self._words]


def _is_prompt(message: object) -> bool:
    return isinstance(message, dict) and message.get("role") in ("system", "developer", "user")


def _is_refused(step: Step) -> bool:
    """Whether there was no such tool. One that fails for its arguments does exist."""
    name = step.action.partition("(")[0].strip()
    is_key_error = "KeyError" in step.result and name in step.result  # as a dict of tools raises
    return not step.admissible or is_key_error or bool(_NO_SUCH_TOOL.search(step.result[:300]))
