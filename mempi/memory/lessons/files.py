"""The tools: a folder of text files, which no call can leave."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mempi.memory.search import Bm25Index
from mempi.utils.files import write_text
from mempi.utils.text import encodable

MAX_FILE_CHARS = 4000
MAX_FILES = 10_000
FOUND = 5
_NAME = re.compile(r"(\w[\w.-]{0,79}/){0,3}\w[\w.-]{0,79}", re.ASCII)

TOOLS = {
    "ls": ("List the lesson files.", ()),
    "search": ("List the lesson files that best match some words.", ("query",)),
    "read_file": ("Read a lesson file.", ("path",)),
    "write_file": ("Create a lesson file. It never overwrites one.", ("path", "content")),
    "edit_file": ("Replace a string that occurs exactly once in a lesson file.", ("path", "old", "new")),
}
READING = ("ls", "search", "read_file")


class ToolError(Exception):
    """A tool call was invalid or failed. The model is shown the message, and may try again."""


def schemas(names: tuple[str, ...]) -> list[dict[str, Any]]:
    """The named tools' definitions, as OpenAI's API takes them."""
    functions = []
    for name in names:
        description, fields = TOOLS[name]
        shape = {
            "type": "object",
            "properties": {each: {"type": "string"} for each in fields},
            "required": list(fields),
        }
        functions.append({"name": name, "description": description, "parameters": shape})
    return [{"type": "function", "function": function} for function in functions]


class LessonFiles:
    """The lesson files under `root`, and the tools that a model uses on them. `ls` shows at most `max_listed`."""

    def __init__(self, root: Path, max_listed: int) -> None:
        root.mkdir(parents=True, exist_ok=True)
        self.root = root.resolve()
        self.max_listed = max_listed
        self._index: tuple[list[str], Bm25Index] | None = None

    def call(self, name: str, arguments: Mapping[str, Any] | None, allowed: tuple[str, ...] = tuple(TOOLS)) -> str:
        """Runs a model's tool call and returns its output. Raises `ToolError` if it is invalid or not `allowed`."""
        if name not in allowed:
            raise ToolError(f"the tools are {', '.join(allowed)}")
        fields = TOOLS[name][1]
        if arguments is None or not all(isinstance(arguments.get(field), str) for field in fields):
            raise ToolError(f"{name} takes a JSON object with the strings: {', '.join(fields)}")
        try:
            return str(getattr(self, name)(*(arguments[field] for field in fields)))
        except OSError as error:
            raise ToolError(error.strerror) from error

    def names(self) -> list[str]:
        """Every lesson file's path, relative to the root and sorted."""
        found = (path for path in self.root.rglob("*") if path.is_file() and path.resolve().is_relative_to(self.root))
        return sorted(name for path in found if _NAME.fullmatch(name := path.relative_to(self.root).as_posix()))

    def ls(self) -> str:
        """The first `max_listed` names, one a line, and how many more there are."""
        names = self.names()
        more = [f"and {len(names) - self.max_listed} more; use search"] * (len(names) > self.max_listed)
        return "\n".join([*names[: self.max_listed], *more]) or "(no files)"

    def search(self, query: str) -> str:
        """The result of `matching` as text for the model, one name a line."""
        return "\n".join(self.matching(query)) or "(no match)"

    def matching(self, query: str) -> list[str]:
        """The few files whose name and content best match the query by BM25, best first."""
        if not self._index:
            if not (names := self.names()):
                return []
            self._index = names, Bm25Index([f"{name.replace('_', ' ')} {self.read_file(name)}" for name in names])
        names, index = self._index
        (scores,) = index.scores([query])
        return [names[place] for place in np.argsort(-scores, kind="stable")[:FOUND] if scores[place] > 0]

    def read_file(self, path: str) -> str:
        """A file's text, cut to `MAX_FILE_CHARS`."""
        if not self._inside(path).is_file():
            raise ToolError(f"there is no file {path}")
        with self._inside(path).open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(MAX_FILE_CHARS)

    def write_file(self, path: str, content: str) -> str:
        """Creates a file, and refuses to overwrite one."""
        if self._inside(path).exists():
            raise ToolError(f"{path} exists; use edit_file")
        if len(self.names()) >= MAX_FILES:
            raise ToolError(f"there may be at most {MAX_FILES} files")
        return self._write(path, content)

    def edit_file(self, path: str, old: str, new: str) -> str:
        """Replaces `old`, which must occur exactly once in the file, with `new`."""
        content = self.read_file(path)
        if not old or content.count(old) != 1:
            raise ToolError(f"that string occurs {content.count(old) if old else 0} times in {path}, not once")
        return self._write(path, content.replace(old, new))

    def remove(self, path: str) -> None:
        """Deletes a file if it exists. This is for pruning, and is not among the model's tools."""
        self._inside(path).unlink(missing_ok=True)
        self._index = None

    def _write(self, path: str, content: str) -> str:
        if len(content) > MAX_FILE_CHARS:
            raise ToolError(f"a file may have at most {MAX_FILE_CHARS} characters")
        write_text(self._inside(path), encodable(content))
        self._index = None
        return "done"

    def _inside(self, path: str) -> Path:
        if not _NAME.fullmatch(path) or not (self.root / path).resolve().is_relative_to(self.root):
            raise ToolError("a path must stay in the lesson folder, and hold only letters, digits and _.-/")
        return self.root / path
