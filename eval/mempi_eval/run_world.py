"""`run=…` is compared in the environment, and with the agent, that it was trained for."""

import logging
import re
from collections.abc import Iterator
from copy import copy
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mempi.errors import PACKAGES, is_users_module, require
from mempi.runtime.identity import identity
from mempi.runtime.run_folder import CONFIG, read_config
from mempi_configs.schema import EvalConfig

log = logging.getLogger(__name__)

# A run's folder may come from someone else, so it is never trusted to start a program.
STARTS_PROGRAMS = ("command", "python", "reset_command", "browser")
NAMES_CODE = ("_target_", "run", "id", "tasks")


def in_runs_world(config: EvalConfig) -> EvalConfig:
    """The config with the run's own environment and agent, where the user has chosen none."""
    stored = _stored(config)
    if not stored or config.gives("env", "mix", "experiment"):
        return config
    groups = ["env", "mix"] if config.gives("agent") else ["env", "mix", "agent"]
    world = {group: stored[group] for group in groups}
    passed = str(stored["env"].get("run")).startswith("<") or str(stored["env"]["_target_"]).startswith("<")
    require(not passed, f"{config.run} was trained from Python, so give evaluate() your function or env, or give env=")
    if not all(_can_be_trusted(name, value) for name, value in _leaves(world)):
        return config
    adopted = copy(config)
    vars(adopted).update(world)
    if _differences(config, stored):
        log.info("playing with the %s of %s", " and ".join(each for each in groups if stored[each]), config.run)
    return adopted


def world_notes(config: EvalConfig) -> list[str]:
    """Says, in the log and for the table, where the comparison's world is not the run's."""
    stored = _stored(config)
    if not stored or not (keys := _differences(config, stored)):
        return []
    named = ", ".join(keys[:4]) + (" and more" if len(keys) > 4 else "")
    note = f"The run was trained with other settings than these tasks are played with ({named}); {CONFIG} has its own."
    log.warning(note)
    return [note]


def _stored(config: EvalConfig) -> dict[str, Any]:
    path = Path(config.run or "", CONFIG)
    if not config.run or not path.is_file():
        return {}
    stored = read_config(path)
    return {"env": stored["env"], "mix": stored.get("mix") or {}, "agent": stored.get("eval_agent") or stored["agent"]}


def _differences(config: EvalConfig, stored: dict[str, Any]) -> list[str]:
    """A group that names another class differs as a whole."""
    keys = []
    for group, node in stored.items():
        before = identity({group: node})
        now = identity({group: getattr(config, group)})
        changed = sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key))
        keys += [group] if f"{group}._target_" in changed else changed
    return keys


def _leaves(options: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in options.items():
        yield from _leaves(value) if isinstance(value, dict) else [(name, value)]


def _can_be_trusted(name: str, value: Any) -> bool:
    if name in STARTS_PROGRAMS:
        return not value
    if not isinstance(value, str):
        return True
    if name in NAMES_CODE and (name in ("_target_", "run") or ":" in value):
        package = value.replace(":", ".").split(".")[0]
        return value in _built_in_targets() or (package not in PACKAGES and _is_users(package))
    return value != "[hidden]"


def _built_in_targets() -> set[str]:
    """Those that mempi's own environments and agents name."""
    root = Path(str(files("mempi_configs")))
    groups = ("env", "agent", "endpoint", "llm", "sandbox")
    texts = [path.read_text(encoding="utf-8") for group in groups for path in root.glob(f"{group}/**/*.yaml")]
    return {name for text in texts for name in re.findall(r"_target_: (mempi[\w.]+)", text)}


def _is_users(package: str) -> bool:
    if not package.isidentifier():
        return False
    found = find_spec(package)
    if not found:
        return Path(package).is_dir() or Path(f"{package}.py").is_file()
    return is_users_module({"__file__": found.origin if found.has_location else None})
