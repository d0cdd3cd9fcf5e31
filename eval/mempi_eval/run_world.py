"""`run=…` is compared in the environment, and with the agent, that it was trained for."""

import logging
import os
import re
from copy import copy
from dataclasses import asdict, replace
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mempi.errors import PACKAGES, is_users_module, require
from mempi.runtime.identity import identity
from mempi.runtime.run_folder import CONFIG, read_config
from mempi_configs.builders.rollouts import check_own_loop, is_own_loop
from mempi_configs.schema import EvalConfig

log = logging.getLogger(__name__)

# A run's folder may come from someone else, so it is never trusted to start a program, nor to say where a key goes.
STARTS_PROGRAMS = ("command", "python", "reset_command", "browser")
OPENAI = "https://api.openai.com/v1"
EPISODE_RULES = ("max_steps", "ask_every", "ask_after_error")
FITTING_SPLITS = ("train", "validation")
NAMES_CODE = ("_target_", "run", "id", "tasks")


def in_runs_world(config: EvalConfig) -> EvalConfig:
    """The config with the run's own environment and agent, where the user has chosen none."""
    stored = _stored(config)
    if not stored or config.gives("env", "mix", "experiment"):
        return config
    passed = str(stored["env"].get("run")).startswith("<") or str(stored["env"]["_target_"]).startswith("<")
    require(not passed, f"{config.run} was trained from Python, so give evaluate() your function or env, or give env=")
    if not _is_trusted({"env": stored["env"], "mix": stored["mix"]}):
        return config
    adopted = copy(config)
    adopted.env = stored["env"]
    adopted.mix = stored["mix"]
    if (agent := _runs_agent(config, stored["agent"])) and _is_trusted(agent):
        adopted.agent = agent
    adopted.rollout = replace(config.rollout, **_not_given(config, "rollout", stored))
    adopted.max_tasks = replace(config.max_tasks, **_not_given(config, "max_tasks", stored))
    if is_own_loop(adopted.env):
        check_own_loop(adopted, config.given)
    if taken := sorted(set(_differences(config, stored)) - set(_differences(adopted, stored))):
        log.info("taking %s from %s", ", ".join(taken), config.run)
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


def _not_given(config: EvalConfig, group: str, stored: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in stored[group].items() if not config.gives(f"{group}.{name}")}


def _runs_agent(config: EvalConfig, stored: dict[str, Any]) -> dict[str, Any] | None:
    """The run's agent, with the user's options that change no result, such as a cache. None if they chose another."""
    given = {key.removeprefix("agent.") for key in config.given if key.split(".")[0] == "agent"}
    if not given <= stored.keys() & config.agent.keys():
        return None
    can_change_results = identity({"agent": dict.fromkeys(given, "any value")})
    return None if can_change_results else stored | {name: config.agent[name] for name in given}


def _stored(config: EvalConfig) -> dict[str, Any]:
    path = Path(config.run or "", CONFIG)
    if not config.run or not path.is_file():
        return {}
    stored = read_config(path)
    # Baselines are fitted on the tasks that the guide had. How many are compared on is the user's choice.
    limited = [split for split in FITTING_SPLITS if split != config.split]
    return {
        "env": stored["env"],
        "mix": stored.get("mix") or {},
        "agent": stored.get("eval_agent") or stored["agent"],
        "rollout": {name: value for name, value in stored["rollout"].items() if name in EPISODE_RULES},
        "max_tasks": {split: (stored.get("max_tasks") or {}).get(split) for split in limited},
    }


def _differences(config: EvalConfig, stored: dict[str, Any]) -> list[str]:
    """A group that names another class differs as a whole."""
    keys = []
    whole = asdict(config)
    for group, node in stored.items():
        before = identity({group: node})
        own = whole[group]
        now = identity({group: {name: own[name] for name in node} if group in ("rollout", "max_tasks") else own})
        changed = sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key))
        keys += [group] if f"{group}._target_" in changed else changed
    return keys


def _is_trusted(options: dict[str, Any]) -> bool:
    if "base_url" in options and os.environ.get(str(options.get("api_key_env", "OPENAI_API_KEY"))):
        is_own = options["base_url"] == os.environ.get("OPENAI_BASE_URL", OPENAI)
        if not is_own or options.get("api_key_env", "OPENAI_API_KEY") != "OPENAI_API_KEY":
            return False
    return all(
        _is_trusted(value) if isinstance(value, dict) else _can_be_trusted(name, value)
        for name, value in options.items()
    )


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
