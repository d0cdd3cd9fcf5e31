"""Fingerprints of what a config only names: the user's function, command and tasks, and objects passed from Python."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mempi.rollout.own_loop.command import command_words
from mempi.rollout.suite import BaseSuite
from mempi.utils.code_fingerprint import code_fingerprint
from mempi.utils.files import checksum
from mempi.utils.imports import locate
from mempi.utils.seeding import digest
from mempi_configs.builders.rollouts import is_own_loop
from mempi_configs.plugins import Passed
from mempi_configs.schema import RunConfig

MAX_SCRIPT_BYTES = 2**20


def sources_of(config: RunConfig, suite: BaseSuite) -> dict[str, str]:
    """By config key. Callbacks change no result, and are left out."""
    options = {**asdict(config), "callbacks": None}
    found = {key: code_fingerprint(each.value) for key, each in _passed(options) if key != "env.tasks"}
    if not is_own_loop(config.env):
        return found
    if tasks := suite.fingerprint():
        found["env.tasks"] = tasks
    if "env.run" not in found and isinstance(name := config.env.get("run"), str):
        found["env.run"] = code_fingerprint(locate("env.run", name))
    if command := config.env.get("command"):
        found["env.command"] = digest([checksum(Path(word)) for word in command_words(command) if _is_script(word)])
    return found


def _passed(options: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Passed]]:
    for name, value in options.items():
        if isinstance(value, dict):
            yield from _passed(value, f"{prefix}{name}.")
        elif isinstance(value, Passed):
            yield f"{prefix}{name}".removesuffix("._target_"), value


def _is_script(word: str) -> bool:
    try:
        return Path(word).is_file() and Path(word).stat().st_size <= MAX_SCRIPT_BYTES
    except (OSError, ValueError):  # a word that is no path, such as a whole program after -c
        return False
