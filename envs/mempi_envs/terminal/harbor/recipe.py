"""Stands in for a task's image where there is no Docker: its Dockerfile's steps, as work for a bubblewrap sandbox."""

import io
import json
import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from mempi.errors import BrokenTaskError
from mempi.formats.tables.tables import read_text
from mempi_envs.terminal.harbor.task import ROOT_USER, HarborTask
from mempi_envs.terminal.sandbox import ENVIRONMENT

# The images whose place the system's own programs take.
_STOCK_IMAGE = re.compile(r"(?:--platform=\S+\s+)?(ubuntu|debian|python)(?:[:@]\S+)?(?:\s+AS\s+\S+)?", re.IGNORECASE)
_WITHOUT_EFFECT = ("COMMENT", "CMD", "EXPOSE", "LABEL", "MAINTAINER", "STOPSIGNAL", "VOLUME")
_HEREDOC = re.compile(r"""(?<!<)<<-?["']?\w""")
_FANCY_VARIABLE = re.compile(r"\$\{\w*[^\w}]")
_STAGING = "/run/.copy"


@dataclass(frozen=True)
class Upload:
    """Files, by name, to put in a folder of the sandbox."""

    files: dict[str, Path]
    folder: str


@dataclass
class Recipe:
    """The steps that set a fresh sandbox up, each a bash script or an upload, and where commands then start."""

    steps: list[str | Upload] = field(default_factory=list)
    workdir: str = "/"
    variables: dict[str, str] = field(default_factory=dict)


def entering(workdir: str, variables: Mapping[str, str]) -> str:
    """The bash lines that go to a working folder, and set variables."""
    return f"mkdir -p {shlex.quote(workdir)} && cd {shlex.quote(workdir)} || exit\n{exporting(variables)}"


def exporting(variables: Mapping[str, str]) -> str:
    """The bash lines that set variables."""
    return "".join(f"export {shlex.quote(f'{name}={value}')}\n" for name, value in variables.items())


def tree(folder: Path) -> dict[str, Path]:
    """All that is under `folder`, by relative name. Links stay links, as in Docker."""
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*"))}


def recipe_of(task: HarborTask) -> Recipe:
    """Raises a BrokenTaskError if the task needs an image of its own."""
    from dockerfile_parse import DockerfileParser

    source = read_text(task.context / "Dockerfile") if task.has_dockerfile else f"FROM {task.image}"
    if task.has_dockerfile and (task.context / ".dockerignore").exists():
        _needs_docker("its .dockerignore")
    reader = _Reader(task.context.resolve())
    for line in DockerfileParser(fileobj=io.BytesIO(source.encode())).structure:
        try:
            reader.read(line["instruction"], line["value"].strip())
        except (ValueError, IndexError) as error:
            raise BrokenTaskError(f"line {line['startline'] + 1} of its Dockerfile cannot be read") from error
    return reader.recipe


class _Reader:
    def __init__(self, context: Path) -> None:
        self.recipe = Recipe()
        self._context = context
        self._arguments: dict[str, str] = {}  # of ARG, which last only for the build
        self._has_base = False

    def read(self, instruction: str, value: str) -> None:
        if instruction in _WITHOUT_EFFECT or (instruction == "USER" and value in ROOT_USER):
            return
        handlers = {"FROM": self._from, "RUN": self._run, "COPY": self._copy, "WORKDIR": self._workdir}
        handlers |= {"ENV": self._env, "ARG": self._arg}
        has_options = instruction != "FROM" and value.startswith("--")
        is_fancy = _HEREDOC.search(value) or (instruction != "RUN" and _FANCY_VARIABLE.search(value))
        if instruction not in handlers or has_options or is_fancy:
            _needs_docker(f"`{instruction} {value[:60]}`")
        handlers[instruction](value)

    def _from(self, value: str) -> None:
        stock = _STOCK_IMAGE.fullmatch(" ".join(self._words(value)))
        if self._has_base or not stock:
            _needs_docker(f"the image {value[:60]}")
        self._has_base = True
        if stock[1] == "python":
            self.recipe.steps.append("ln -s /usr/bin/python3 /usr/local/bin/python")

    def _run(self, value: str) -> None:
        command = _json_form(value) or ["/bin/sh", "-c", value]
        self.recipe.steps.append(entering(self.recipe.workdir, self._known) + shlex.join(command))

    def _workdir(self, value: str) -> None:
        self.recipe.workdir = posixpath.join(self.recipe.workdir, " ".join(self._words(value)))
        self.recipe.steps.append(entering(self.recipe.workdir, {}))

    def _env(self, value: str) -> None:
        self.recipe.variables |= self._pairs(value)

    def _arg(self, value: str) -> None:
        if "=" in value:
            self._arguments |= self._pairs(value)

    def _copy(self, value: str) -> None:
        *patterns, target = _json_form(value) or self._words(value)
        target = posixpath.join(self.recipe.workdir, target)
        sources = [source for pattern in patterns for source in self._sources(pattern)]
        if not sources:
            raise ValueError("nothing to copy")
        for source in sources:
            if source.is_dir():
                self.recipe.steps.append(Upload(tree(source.resolve()), target))
                continue
            # Only the sandbox knows whether the target is a folder already.
            folder = target if len(sources) > 1 else posixpath.dirname(target)
            moving = shlex.join(["mv", f"{_STAGING}/{source.name}", target])
            self.recipe.steps.append(Upload({source.name: source.resolve()}, _STAGING))
            self.recipe.steps.append(f"mkdir -p {shlex.quote(folder)} && {moving} && rmdir {_STAGING}")

    def _sources(self, pattern: str) -> Iterator[Path]:
        pattern = posixpath.normpath(pattern.lstrip("/"))
        found = [self._context] if pattern == "." else sorted(self._context.glob(pattern))
        if not (found and all(path.exists() and path.resolve().is_relative_to(self._context) for path in found)):
            raise BrokenTaskError(f"its Dockerfile copies {pattern}, which is not in environment/")
        yield from found

    @property
    def _known(self) -> dict[str, str]:
        return {"PATH": ENVIRONMENT["PATH"], **self._arguments, **self.recipe.variables}

    def _words(self, value: str) -> list[str]:
        from dockerfile_parse.util import WordSplitter

        return list(WordSplitter(value, envs=self._known).split())

    def _pairs(self, value: str) -> dict[str, str]:
        from dockerfile_parse.util import extract_key_values

        return dict(extract_key_values(True, {}, self._known, value))


def _json_form(value: str) -> list[str] | None:
    with suppress(ValueError, RecursionError):
        words = json.loads(value)
        if isinstance(words, list) and all(isinstance(word, str) for word in words):
            return words
    return None


def _needs_docker(cause: str) -> NoReturn:
    raise BrokenTaskError(f"it needs sandbox@env.sandbox=docker, for {cause}")
