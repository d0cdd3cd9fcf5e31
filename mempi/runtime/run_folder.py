"""A run's folder: its lock, and the record of what made it."""

import platform
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

import mempi
from mempi.errors import MempiError, first_line, require
from mempi.runtime.identity import identity, without_secrets
from mempi.utils.files import check_format, clear_drafts, write_json, write_text

FORMAT = 1
CONFIG = "config.yaml"
VERSIONS = "versions.json"
BANK = "bank.jsonl"
RESULTS = "results.json"
USAGE = "usage.json"
SWEEP = "sweep.json"
PACKAGES = ("mempi", "torch", "transformers", "trl", "peft", "accelerate", "gymnasium")
SOURCES = "sources.json"
STAGES = "stages"
JOURNALS = ".journals"  # paid work that no finished stage holds yet
EARLIER = "earlier"  # what fresh=true, or a higher algo.steps, has moved aside
PILOT = "pilot.json"
TABLE_FILES = (RESULTS, "episodes.jsonl", "report.html", "table.md", "table.csv", "table.tex")
NOT_WORK = (PILOT, CONFIG, VERSIONS, SOURCES, USAGE, STAGES, JOURNALS, EARLIER, SWEEP, ".lock", "wandb")


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Keeps other runs out, and removes the drafts of one that was killed."""
    require(not folder.is_file(), f"output_dir {folder} is a file; give a folder")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout as error:
        raise MempiError(f"another run is using {folder}; wait for it, or give another output_dir") from error
    with lock:
        for each in (folder, *(folder / name for name in ("memories", "learned", "screenshots", ".unfinished"))):
            clear_drafts(each)
        yield


def changed_options(folder: Path, config: Mapping[str, Any]) -> list[str]:
    """The dotted keys that differ from those of the folder's last run."""
    if not (folder / CONFIG).exists():
        return []
    stored = read_config(folder / CONFIG)
    # A memory that was added to mempi since is no change of the user's.
    memory = {name: node for name, node in config["memory"].items() if name in stored.get("memory", ())}
    before = identity(stored)
    now = identity({"format": FORMAT, **config, "memory": memory})
    return sorted(key for key in before.keys() | now.keys() if before.get(key) != now.get(key))


def refuse_other_settings(folder: Path, keys: Sequence[str], advice: str = "Choose another output_dir") -> None:
    """A run that stopped before it made anything, say on a mistyped model name, may be corrected in place."""
    named = ", ".join(keys[:6]) + (" and more" if len(keys) > 6 else "")
    require(not keys or not has_work(folder), f"{folder} holds a run with other settings ({named}). {advice}")


def move_aside(folder: Path, paths: Sequence[Path]) -> Path:
    """Moves them, in that order, into a new numbered folder under the run's `earlier/`, and returns it."""
    aside = folder / EARLIER / str(len(list(folder.glob(f"{EARLIER}/*"))) + 1)
    while aside.exists():
        aside = aside.with_name(str(int(aside.name) + 1))
    aside.mkdir(parents=True)
    for path in paths:
        path.rename(aside / path.name)
    return aside


def record_run(folder: Path, config: Mapping[str, Any]) -> None:
    """Writes the config and the versions of the libraries."""
    write_text(folder / CONFIG, yaml.safe_dump({"format": FORMAT, **without_secrets(config)}, sort_keys=False))
    versions = {"python": platform.python_version(), **{name: version(name) for name in PACKAGES}}
    write_json(folder / VERSIONS, {"format": FORMAT, **versions, "commit": _commit()})


def read_config(path: Path) -> dict[str, Any]:
    """A run's `config.yaml`."""
    try:
        stored = deepcopy(_parsed(path.read_bytes()))
    except yaml.YAMLError as error:
        raise MempiError(f"cannot read {path}: {first_line(error)}") from error
    require(isinstance(stored, dict) and "format" in stored, f"{path} is not mempi's; choose another output_dir")
    check_format(str(path), stored["format"], FORMAT)
    return dict(stored)


@lru_cache(maxsize=8)
def _parsed(text: bytes) -> Any:
    """A comparison reads its run's config for every row."""
    return yaml.safe_load(text)


def has_work(folder: Path) -> bool:
    """Whether a run has made anything in it."""
    return any(path.name not in NOT_WORK for path in folder.iterdir())


def _commit() -> str | None:
    checkout = Path(mempi.__file__).parents[1]
    if not (checkout / ".git").exists():
        return None
    try:
        command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=40"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
