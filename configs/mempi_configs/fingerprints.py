"""Fingerprints of what a config only names: the user's code, command, tasks and data files."""

import logging
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Any

import gymnasium

from mempi.errors import PACKAGES, MempiError
from mempi.models.weight_files import weight_files
from mempi.rollout.own_loop.command import command_words
from mempi.rollout.suite import BaseSuite
from mempi.runtime.run_folder import read_sources
from mempi.utils.code_fingerprint import Fingerprint, fingerprint_of
from mempi.utils.files import checksum
from mempi.utils.imports import locate
from mempi.utils.seeding import digest
from mempi_configs.keys import ENVIRONMENT, leaves
from mempi_configs.plugins import Passed, is_own_loop
from mempi_configs.schema import RunConfig

log = logging.getLogger(__name__)

SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".bash", ".rb", ".pl", ".php", ".lua", ".jl", ".go", ".jar")
DATA_OPTION = re.compile(rf"{ENVIRONMENT}\.(options\.)?(path|file|\w*(data|task)\w*)")
GYM_ID = re.compile(rf"{ENVIRONMENT}\.id")
OWN_LOOP = ("env.run", "env.command", "env.tasks")
WORLD = ("env", "mix", "agent", "eval_agent")
AGENT_MODELS = ("agent.model", "eval_agent.model")
HELD_DATA = ".data"  # ends the key of the data that the code at a key holds
ONE_OFF = "env.one_off"  # a random source, which no other run has


def sources_of(config: RunConfig, suite: BaseSuite) -> dict[str, str]:
    """The fingerprints, by config key. Callbacks and the logger change no result, and are left out."""
    sources: dict[str, str | None] = {}
    unseen: list[str] = []
    for option, value in _options(config):
        key = option.removesuffix("._target_")
        if key == "env.tasks" and is_own_loop(config.env):
            continue
        if key == "env.command" and is_own_loop(config.env):
            sources[key] = _command(value)
        elif fingerprint := _code(option, value):
            sources[key] = fingerprint.code
            sources[key + HELD_DATA] = fingerprint.data
            unseen += fingerprint.unseen if key.partition(".")[0] in WORLD else ()
        elif key in AGENT_MODELS and (weights := weight_files(str(value))):
            sources[key] = digest(weights)
        elif DATA_OPTION.fullmatch(key):
            sources[key] = _data(value, config)
    if is_own_loop(config.env):
        sources["env.tasks"] = suite.fingerprint()
    sources[ONE_OFF] = _one_off_mark(config, unseen)
    return {key: source for key, source in sources.items() if source}


def unnamed_sources(config: RunConfig, sources: dict[str, str]) -> dict[str, str]:
    """Those that the options do not tell apart, such as two lambdas. They go into a run folder's name."""
    unnamed = {*OWN_LOOP, ONE_OFF, *passed_keys(config)}
    return {key: source for key, source in sources.items() if key.removesuffix(HELD_DATA) in unnamed}


def world_sources(sources: Mapping[str, str]) -> dict[str, str]:
    """Those of the code and data of the agent and the environment."""
    return {key: source for key, source in sources.items() if key.partition(".")[0] in WORLD and key != ONE_OFF}


def passed_keys(config: RunConfig) -> set[str]:
    """The options that hold an object from Python."""
    return {key.removesuffix("._target_") for key, value in _options(config) if isinstance(value, Passed)}


def _options(config: RunConfig) -> Iterator[tuple[str, Any]]:
    memory = {name: config.memory[name] for name in config.compared}
    options = leaves({**asdict(config), "memory": memory, "callbacks": None, "logger": None})
    return ((key, value) for key, value in options if value is not None)


def _one_off_mark(config: RunConfig, unseen: list[str]) -> str | None:
    """Where mempi cannot tell whether the agent is an earlier run's, only a folder that the user names says so.

    Without one, a random mark gives the run its own folder and its own keys. It keeps the mark when it is resumed.
    """
    if config.output_dir:
        return read_sources(Path(config.output_dir)).get(ONE_OFF)
    if not unseen:
        return None
    log.info(
        "mempi cannot read the settings of %s, so this run reuses no earlier one's work. "
        "To go on with a run, give its folder as output_dir",
        ", ".join(dict.fromkeys(unseen)),
    )
    return secrets.token_hex(8)


def _code(key: str, value: object) -> Fingerprint | None:
    """Of the user's code that the option holds or names, if any."""
    if isinstance(value, Passed):
        return fingerprint_of(value.value)
    if GYM_ID.fullmatch(key):
        return _gym_code(key, value)
    return _named_code(key, value) if key.endswith("._target_") or key == "env.run" else None


def _named_code(key: str, name: object) -> Fingerprint | None:
    if not isinstance(name, str) or re.split("[.:]", name)[0] in PACKAGES:
        return None
    with suppress(MempiError):  # it may be importable only under env.python; building it reports any other cause
        return fingerprint_of(locate(key, name))
    return None


def _gym_code(key: str, name: object) -> Fingerprint | None:
    """Of `module:Class`, or of a registered id, with the module that registers it."""
    module, _, rest = str(name).rpartition(":")
    if module and rest.replace(".", "_").isidentifier():
        return _named_code(key, name)
    parts = [_named_code(key, module)] if module else []
    if spec := gymnasium.registry.get(rest):
        made_by = spec.entry_point
        parts.append(_named_code(key, made_by) if isinstance(made_by, str) else fingerprint_of(made_by))
    if not any(parts):
        return None
    data = [part.data for part in parts if part and part.data]
    return Fingerprint(digest([part and part.code for part in parts]), digest(data) if data else None, ())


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
