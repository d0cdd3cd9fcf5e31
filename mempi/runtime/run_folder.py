"""A run's folder: its lock, and the record of what made it."""

import platform
import subprocess
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

import mempi
from mempi.errors import MempiError, first_line, require
from mempi.runtime.identity import identity, without_secrets
from mempi.utils.files import check_format, read_json, write_json, write_text

FORMAT = 1
CONFIG = "config.yaml"
VERSIONS = "versions.json"
BANK = "bank.jsonl"
RESULTS = "results.json"
USAGE = "usage.json"
PACKAGES = ("mempi", "torch", "transformers", "trl", "peft", "accelerate", "gymnasium")
SOURCES = "sources.json"
STAGES = "stages"
NOT_WORK = (CONFIG, VERSIONS, SOURCES, USAGE, STAGES, ".lock", "wandb")


@contextmanager
def lock_folder(folder: Path, config: Mapping[str, Any], may_change: Collection[str]) -> Iterator[list[str]]:
    """Locks the folder and yields the options that differ from its last run. Only `may_change` may."""
    require(not folder.is_file(), f"output_dir {folder} is a file")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise MempiError(f"another run is using {folder}") from error
    with lock:
        record = {"format": FORMAT, **config}
        changed = _changes(folder / CONFIG, record)
        # A run that stopped before it made anything, say on a mistyped model name, may be corrected in place.
        refused = [key for key in changed if _has_work(folder) and key.split(".")[0] not in may_change]
        named = ", ".join(refused[:6]) + (" and more" if len(refused) > 6 else "")
        require(not refused, f"{folder} holds a run with other settings ({named}); choose another output_dir")
        yield changed


def check_sources(folder: Path, sources: Mapping[str, str], keep_work: bool) -> dict[str, str]:
    """The fingerprints of the user's code and tasks that the folder's work was made with.

    Work that was made with others is refused, unless `keep_work` says that the change does not matter to it.
    """
    path = folder / SOURCES
    if path.exists() and (keep_work or _has_work(folder)):
        pinned = read_json(path, FORMAT)["sources"]
        changed = [name for name in sources if pinned.get(name, sources[name]) != sources[name]]
        require(
            keep_work or not changed,
            f"{', '.join(changed)} changed since the run in {folder} began. Choose another output_dir to start "
            "afresh, or give keep_work=true if the episodes that it has played still stand",
        )
        return {**sources, **{name: pinned[name] for name in changed}}
    if sources:
        write_json(path, {"format": FORMAT, "sources": sources})
    return dict(sources)


def record_run(folder: Path, config: Mapping[str, Any]) -> None:
    """Writes the config and the versions of the libraries."""
    write_text(folder / CONFIG, yaml.safe_dump({"format": FORMAT, **without_secrets(config)}, sort_keys=False))
    versions = {"python": platform.python_version(), **{name: version(name) for name in PACKAGES}}
    write_json(folder / VERSIONS, {"format": FORMAT, **versions, "commit": _commit()})


def read_config(path: Path) -> dict[str, Any]:
    """A run's `config.yaml`."""
    try:
        stored = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise MempiError(f"cannot read {path}: {first_line(error)}") from error
    require(isinstance(stored, dict) and "format" in stored, f"{path} is not mempi's; choose another output_dir")
    check_format(str(path), stored["format"], FORMAT)
    return dict(stored)


def _has_work(folder: Path) -> bool:
    return any(path.name not in NOT_WORK for path in folder.iterdir())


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
