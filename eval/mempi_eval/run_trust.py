"""Which stored options may be acted on. A run's folder may come from someone else.

It is never trusted to start a program, to name an installed library's class, or to say where a key goes.
"""

import os
import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mempi.errors import PACKAGES, is_users_module

STARTS_PROGRAMS = ("command", "python", "reset_command", "browser", "program")
NAMES_CODE = ("_target_", "run", "id", "tasks")
BUILT_IN_GROUPS = ("env", "agent", "endpoint", "llm", "sandbox", "memory")
OPENAI = "https://api.openai.com/v1"
OPENAI_KEY = "OPENAI_API_KEY"


def obstacles(key: str, stored: Any) -> dict[str, str]:
    """The options at or under the dotted `key` that cannot be taken from a run's folder, each with the reason."""
    if not isinstance(stored, dict):
        reason = _obstacle(key.rpartition(".")[2], stored)
        return {key: reason} if reason else {}
    reasons = {}
    if _sends_key_elsewhere(stored):
        reasons[f"{key}.base_url"] = "says where your key is sent"
    for name, value in stored.items():
        reasons |= obstacles(f"{key}.{name}", value)
    return reasons


def _sends_key_elsewhere(options: Mapping[str, Any]) -> bool:
    key_variable = str(options.get("api_key_env", OPENAI_KEY))
    if "base_url" not in options or not os.environ.get(key_variable):
        return False
    return key_variable != OPENAI_KEY or options["base_url"] != os.environ.get("OPENAI_BASE_URL", OPENAI)


def _obstacle(name: str, value: Any) -> str | None:
    if name in STARTS_PROGRAMS and value:
        return "starts a program"
    if not isinstance(value, str):
        return None
    if "[hidden]" in value:
        return "held a secret, which was not stored"
    if name in NAMES_CODE and value.startswith("<"):
        return "was an object in Python"
    names_code = name in ("_target_", "run") or (name in NAMES_CODE and ":" in value)
    if names_code and value not in _built_in_targets() and not _is_users_code(value):
        return "names code that is not among your own files here"
    return None


@cache
def _built_in_targets() -> set[str]:
    """The classes that mempi's own YAML files name."""
    root = Path(str(files("mempi_configs")))
    paths = [path for group in BUILT_IN_GROUPS for path in root.glob(f"{group}/**/*.yaml")]
    return {name for path in paths for name in re.findall(r"_target_: (mempi[\w.]+)", path.read_text("utf-8"))}


def _is_users_code(dotted_name: str) -> bool:
    package = dotted_name.replace(":", ".").split(".")[0]
    if package in PACKAGES or not package.isidentifier():
        return False
    if package == "__main__":
        return True
    spec = find_spec(package)
    if not spec:
        return Path(package).is_dir() or Path(f"{package}.py").is_file()
    return is_users_module({"__file__": spec.origin if spec.has_location else None})
