"""Two ways for a model to use the tools: by its own calls, or, for a small one, by choosing among valid calls."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mempi.llm.completions import assistant_message
from mempi.memory.base import Tally
from mempi.memory.lessons.files import MAX_FILE_CHARS, READING, TOOLS, LessonFiles, ToolError, schemas
from mempi.memory.llm_hints import ask, write_hints
from mempi.memory.search import words
from mempi.utils.files import json_object

RECALL = """You keep lessons from earlier tasks in files. Read those that bear on the task below, searching first \
if not all are listed; what you read is passed to the agent that does it. Then reply "done"."""
REVISE = """You keep lessons from earlier tasks in files. From the report below, draw a general lesson that would help \
with other tasks of this kind. Read and edit a file where the lesson belongs or conflicts with it, and \
otherwise write a new one with a telling name. Then reply "done"."""
LESSON = "{report}\n\nRestate that as short instructions for the next task of this kind."
WHICH = "Task: {task}\nWhich file has notes for this kind of task? Reply with its name."
NAME_WORDS = 5
KEPT_LINES = 3


@dataclass
class LessonManager:
    """What both managers work with. `max_calls` bounds the model's turns in one tool-calling conversation."""

    llm: Any
    files: LessonFiles
    tally: Tally
    max_calls: int
    max_tokens: int


class ToolCallingManager(LessonManager):
    """Lets the model read and write the lesson files by its own tool calls."""

    def recall(self, task: str) -> list[str]:
        """Lets the model look for lessons that bear on the task, and returns the names of the files that it read."""
        return self._converse(RECALL, f"Task: {task}", READING)["read_file"] if self.files.names() else []

    def revise(self, task: str, report: str) -> list[str]:
        """Lets the model record a lesson from an episode's `report`, and returns the names of the files it changed."""
        allowed = tuple(TOOLS) if self.files.names() else ("write_file",)
        used = self._converse(REVISE, f"Task: {task}\n{report}", allowed)
        return used["write_file"] + used["edit_file"]

    def _converse(self, role: str, text: str, allowed: tuple[str, ...]) -> dict[str, list[str]]:
        # The listing saves a turn, and without it a small model makes up the names of files.
        request = f"Lesson files:\n{self.files.ls()}\n\n{text}"
        messages: list[dict[str, Any]] = [{"role": "system", "content": role}, {"role": "user", "content": request}]
        used: dict[str, list[str]] = {name: [] for name in TOOLS}
        for turn in range(self.max_calls):
            (reply,) = ask(self.llm, [messages], self.max_tokens, tools=schemas(allowed))
            messages.append(assistant_message(reply))
            sound = bool(reply.calls or turn)  # a model that calls nothing at all has not understood
            for call in reply.calls:
                arguments = json_object(call.arguments or "{}")
                try:
                    result = self.files.call(call.name, arguments, allowed)
                    used[call.name] += [arguments["path"]] if arguments and "path" in TOOLS[call.name][1] else []
                except ToolError as error:
                    result = f"error: {error}"
                    sound = False
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            self.tally.add_reply(reply, sound)
            if not reply.calls:
                break
        return used


class RankingManager(LessonManager):
    """The model writes the lessons and picks the file; the calls around that are fixed."""

    def recall(self, task: str) -> list[str]:
        """At most one file: the one whose name the task makes most likely, if it shares enough words with the task."""
        names = self.files.names()
        if len(names) > self.files.max_listed:
            names = self.files.matching(task)
        if not names:
            return []
        # How much likelier the task makes a name, since a short name is always the likeliest outright.
        prompts = [[{"role": "user", "content": WHICH.format(task=each)}] for each in (task, "(unknown)")]
        given, bare = self.llm.score(prompts, [names, names])
        self.tally.tokens += sum(self.llm.count(prompt, " ".join(names)) for prompt in prompts)
        gain, name = max((a - b, name) for a, b, name in zip(given, bare, names, strict=True))
        return [name] if gain > 0 and self._alike(name, task) else []

    def revise(self, task: str, report: str) -> list[str]:
        """Adds a lesson from an episode's `report` to the task's file or a new one; returns the names changed."""
        (lesson,) = write_hints(self.llm, [LESSON.format(report=report)], self.max_tokens, self.tally, whole=True)
        if not lesson:
            return []
        with suppress(ToolError):
            for name in self.recall(task) or [each for each in self.files.names() if each == name_for(task)]:
                old = self.files.read_file(name)
                lines = [*(line for line in old.splitlines() if line != lesson), lesson][-KEPT_LINES:]
                self.files.edit_file(name, old, "\n".join(lines)[-MAX_FILE_CHARS:])
                return [name]
            self.files.write_file(name_for(task), lesson)
            return [name_for(task)]
        return []

    @staticmethod
    def _alike(name: str, task: str) -> bool:
        """A lone file would otherwise be picked for every task."""
        named = set(words(name.removesuffix(".md").replace("_", " ")))
        return len(named & set(words(task))) > len(named) * 0.6


def name_for(task: str, count: int = NAME_WORDS) -> str:
    """A file name made from the task's first `count` words."""
    return ("_".join(word for word in words(task)[:count] if word.isascii())[:70] or "lesson") + ".md"
