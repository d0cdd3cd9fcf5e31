"""A run's folder: its name, its lock, and the record of what made it."""

import platform
import subprocess
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

import mempi
from mempi.errors import MempiError, first_line, require
from mempi.utils.files import check_format, write_json, write_text
from mempi.utils.seeding import digest
from mempi_configs.schema import RunConfig
from mempi_eval.identity import identity, without_secrets

FORMAT = 1
CONFIG = "config.yaml"
VERSIONS = "versions.json"
BANK = "bank.jsonl"
USAGE = "usage.json"
PACKAGES = ("mempi", "torch", "transformers", "trl", "peft", "accelerate", "gymnasium")
NOT_IN_FIRST_NAMES = ("compare", "corrupt_bank", "llm", "memory_models", "merge")
FIRST_MEMORIES = ("none", "retrieval", "distilled", "mempi", "mempi_forced")


def folder_for(config: RunConfig, name: str) -> Path:
    if config.output_dir:
        return Path(config.output_dir)
    now = {**asdict(config), "memory": {each: config.memory[each] for each in config.compared}}
    # The first release had fewer options, and named a folder by all its memories. Such a run still goes on.
    first = {key: value for key, value in now.items() if key not in NOT_IN_FIRST_NAMES}
    first["memory"] = {
        each: node for each, node in config.memory.items() if each in (*FIRST_MEMORIES, *config.memories)
    }
    named = identity(first), identity(now) | {"corrupt_bank": config.corrupt_bank}  # in every name since release 0.2
    old, new = (Path(f"outputs/{name}-{digest(options)[:10]}") for options in named)
    return old if old.is_dir() and not (config.corrupt_bank or getattr(config, "merge", None)) else new


@contextmanager
def claim(folder: Path, config: RunConfig, may_change: Collection[str]) -> Iterator[list[str]]:
    """Locks the folder and yields the options that differ from its last run. Only `may_change` may."""
    require(not folder.is_file(), f"output_dir {folder} is a file")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise MempiError(f"another run is using {folder}") from error
    with lock:
        record = {"format": FORMAT, **asdict(config)}
        changed = _changes(folder / CONFIG, record)
        # A run that stopped before it made anything, say on a mistyped model name, may be corrected in place.
        begun = any(path.name not in (CONFIG, VERSIONS, USAGE, ".lock", "wandb") for path in folder.iterdir())
        refused = [key for key in changed if begun and key.split(".")[0] not in may_change]
        named = ", ".join(refused[:6]) + (" and more" if len(refused) > 6 else "")
        require(not refused, f"{folder} holds a run with other settings ({named}); choose another output_dir")
        yield changed


def record_run(folder: Path, config: RunConfig) -> None:
    write_text(folder / CONFIG, yaml.safe_dump({"format": FORMAT, **without_secrets(asdict(config))}, sort_keys=False))
    versions = {"python": platform.python_version(), **{name: version(name) for name in PACKAGES}}
    write_json(folder / VERSIONS, {"format": FORMAT, **versions, "commit": _commit()})


def read_config(path: Path) -> dict[str, Any]:
    try:
        stored = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise MempiError(f"cannot read {path}: {first_line(error)}") from error
    require(isinstance(stored, dict) and "format" in stored, f"{path} is not mempi's; choose another output_dir")
    check_format(str(path), stored["format"], FORMAT)
    return dict(stored)


def _changes(path: Path, record: Mapping[str, Any]) -> list[str]:
    if not path.exists():
        return []
    before = identity(read_config(path))
    now = identity(record)
    return sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key))


def _commit() -> str | None:
    checkout = Path(mempi.__file__).parents[1]
    if not (checkout / ".git").exists():
        return None
    try:
        command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=40"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
