"""Fingerprints of what a config only names: the user's code, command, tasks and data files."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Any

import gymnasium

from mempi.errors import PACKAGES, MempiError
from mempi.rollout.own_loop.command import command_words
from mempi.rollout.suite import BaseSuite
from mempi.utils.code_fingerprint import code_fingerprint
from mempi.utils.files import checksum
from mempi.utils.imports import locate
from mempi.utils.seeding import digest
from mempi_configs.builders.rollouts import is_own_loop
from mempi_configs.plugins import Passed
from mempi_configs.schema import RunConfig

SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".bash", ".rb", ".pl", ".php", ".lua", ".jl", ".go", ".jar")
ENV = r"(env|mix\.[^.]+)"
DATA_OPTION = re.compile(rf"{ENV}\.(options\.)?(path|file|\w*(data|task)\w*)")
GYM_ID = re.compile(rf"{ENV}\.id")
OWN_LOOP = ("env.run", "env.command", "env.tasks")


def sources_of(config: RunConfig, suite: BaseSuite) -> dict[str, str]:
    """By config key. Callbacks and the logger change no result, and are left out."""
    found = {}
    for key, value in _options(config):
        if key == "env.tasks" and is_own_loop(config.env):
            fingerprint = suite.fingerprint()
        elif key == "env.command" and is_own_loop(config.env):
            fingerprint = _command(value)
        elif isinstance(value, Passed):
            fingerprint = code_fingerprint(value.value)
        elif GYM_ID.fullmatch(key):
            fingerprint = _gym_code(key, value)
        elif key.endswith("._target_") or key == "env.run":
            fingerprint = _named_code(key, value)
        else:
            fingerprint = _data(value, config) if DATA_OPTION.fullmatch(key) else None
        if fingerprint:
            found[key.removesuffix("._target_")] = fingerprint
    if is_own_loop(config.env) and "env.tasks" not in found and (tasks := suite.fingerprint()):
        found["env.tasks"] = tasks
    return found


def unnamed_sources(config: RunConfig, sources: dict[str, str]) -> dict[str, str]:
    """Those that the options do not tell apart, such as two lambdas. They go into a run folder's name."""
    return {key: each for key, each in sources.items() if key in OWN_LOOP or key in passed_keys(config)}


def passed_keys(config: RunConfig) -> set[str]:
    """The options that hold an object from Python."""
    return {key.removesuffix("._target_") for key, value in _options(config) if isinstance(value, Passed)}


def _options(config: RunConfig) -> Iterator[tuple[str, Any]]:
    memory = {name: config.memory[name] for name in config.compared}
    return _leaves({**asdict(config), "memory": memory, "callbacks": None, "logger": None})


def _leaves(options: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in options.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value


def _named_code(key: str, name: object) -> str | None:
    if not isinstance(name, str) or re.split("[.:]", name)[0] in PACKAGES:
        return None
    with suppress(MempiError):  # it may be importable only under env.python; building it reports any other cause
        return code_fingerprint(locate(key, name))
    return None


def _gym_code(key: str, name: object) -> str | None:
    """Of `module:Class`, or of a registered id, with the module that registers it."""
    module, _, rest = str(name).rpartition(":")
    if module and rest.replace(".", "_").isidentifier():
        return _named_code(key, name)
    parts = [_named_code(key, module)] if module else []
    if spec := gymnasium.registry.get(rest):
        made_by = spec.entry_point
        parts.append(_named_code(key, made_by) if isinstance(made_by, str) else code_fingerprint(made_by))
    return digest(parts) if any(parts) else None


def _command(command: Any) -> str:
    """Of its program and scripts. Its other words may name files that it writes."""
    words = command_words(command)
    scripts = [words[0], *(word for word in words[1:] if word.endswith(SCRIPTS))]
    scripts += [f"{word.replace('.', '/')}.py" for flag, word in pairwise(words) if flag == "-m"]
    return digest([checksum(Path(word)) for word in scripts if os.path.isfile(word)])  # noqa: PTH113 - never raises


def _data(value: object, config: RunConfig) -> str | None:
    """The names and contents of the files at a path, without hidden ones and what runs write."""
    if isinstance(value, list):
        parts = [_data(each, config) for each in value]
        return digest(parts) if any(parts) else None
    if not isinstance(value, str) or not value or not os.path.exists(Path(value).expanduser()):  # noqa: PTH110
        return None
    root = Path(value).expanduser().resolve()
    if root.is_file():
        return checksum(root)
    skipped = {Path(each).resolve() for each in ("outputs", config.stage_dir, config.output_dir or "outputs")}
    sums = {}
    for folder, folders, files in os.walk(root, followlinks=True):
        skipped.add(Path(folder).resolve())  # links may go round in a circle
        folders[:] = sorted(each for each in folders if _is_data(each) and Path(folder, each).resolve() not in skipped)
        for path in (Path(folder, each) for each in files if _is_data(each)):
            if path.is_file() and os.access(path, os.R_OK):
                sums[path.relative_to(root).as_posix()] = checksum(path)
    return digest(sums)


def _is_data(name: str) -> bool:
    return not name.startswith((".", "__"))
