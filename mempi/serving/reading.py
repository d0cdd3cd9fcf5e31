"""Finds the task and the observation in a user's message, as the guide saw them in training."""

import logging
import re
from collections.abc import Sequence

from mempi.agents.prompts import PROMPTS
from mempi.errors import MempiError, require

log = logging.getLogger(__name__)

# What mempi's own agents write around the task and the observation.
LABEL = "Task: "
ACTIONS = "\n\nAdmissible actions:\n"
CUE = "\nNext action:"
# In these families a task may have paragraphs, and the first observation has only one.
LONG_TASKS = ("terminal", "database", "code", "writing", "math")
FAMILIES = {prompt: family for family, prompt in PROMPTS.items()}


class TaskReader:
    """Reads by `pattern` if there is one. Else the whole message is the task, unless one of mempi's agents wrote it."""

    def __init__(self, pattern: str | None) -> None:
        try:
            self._pattern = re.compile(pattern) if pattern else None
        except re.error as error:
            raise MempiError(f"proxy.task_pattern is not a regular expression: {error}") from error
        has_task = not self._pattern or "task" in self._pattern.groupindex
        require(has_task, "proxy.task_pattern needs a group (?P<task>…)")
        self._has_warned = False

    def read(self, text: str, parts: Sequence[str], system: str) -> tuple[str, str] | None:
        """The task and the observation, or None if the message holds no task.

        `text` is the message as a log's reader gives it, and `parts` are its texts as they were sent.
        """
        if self._pattern:
            match = next(filter(None, map(self._pattern.search, [*parts, text])), None)
            found = match.groupdict("") if match else {"task": ""}
            task, observation = found["task"].strip(), found.get("observation", "").strip()
        elif parts[0].startswith(LABEL) and system in FAMILIES:
            task, observation = _of_react_agent(parts[0].removeprefix(LABEL), FAMILIES[system])
        elif parts[0].startswith(LABEL) and parts[0].endswith(CUE):  # the local agent
            task, _, observation = parts[0].removeprefix(LABEL).removesuffix(CUE).partition("\n")
        else:
            task, observation = text, ""
            self._warn_of_label(text)
        return (task, observation) if task.strip() else None

    def _warn_of_label(self, text: str) -> None:
        if text.startswith(LABEL) and not self._has_warned:
            self._has_warned = True
            log.warning(
                "a message begins with %r, and all of it is taken for the task, as in a log; if the guide was trained "
                "without that label, set proxy.task_pattern (see docs/serving.md)",
                LABEL,
            )


def _of_react_agent(text: str, family: str) -> tuple[str, str]:
    """Its template has a blank line between the task and the observation."""
    text = text.rpartition(ACTIONS)[0] or text
    half = text[: len(text) // 2 - 1]
    if text == f"{half}\n\n{half}":  # an environment that states no goal has its first observation for one
        return half, half
    task, _, observation = text.rpartition("\n\n") if family in LONG_TASKS else text.partition("\n\n")
    return (task, observation) if task else (text, "")
