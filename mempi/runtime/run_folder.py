"""A run's folder: its lock, and the record of what made it."""

import logging
import platform
import subprocess
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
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
from mempi.runtime.migrate import migrated_config
from mempi.utils.files import check_format, checksum, clear_drafts, copy, json_object, write_json, write_text
from mempi.utils.own_files import RECORD, OwnFiles
from mempi.utils.secret_options import without_secrets

log = logging.getLogger(__name__)

FORMAT = 1
CONFIG = "config.yaml"
VERSIONS = "versions.json"
BANK = "bank.jsonl"
HINDSIGHT = "hindsight.jsonl"  # the hints that Stage 2 added to it
RESULTS = "results.json"
USAGE = "usage.json"
SWEEP = "sweep.json"
PACKAGES = ("mempi", "torch", "transformers", "trl", "peft", "accelerate", "gymnasium")
SOURCES = "sources.json"
STAGES = "stages"
EPISODE_TABLE = "episodes"
JOURNALS = ".journals"  # what a run from before the table had in its place
EARLIER = "earlier"  # work that a later command has superseded
PILOT = "pilot.json"
TIMING = "timing.json"
UNFINISHED = ".unfinished"  # of a comparison
WANDB = "wandb"
LOCK = ".lock"

# Every name that a command writes in its folder. Stages, `wandb/` and `earlier/` are only added to, and need no entry.
TABLE_FILES = (RESULTS, "episodes.jsonl", "report.html", "table.md", "table.csv", "table.tex")
COMPARISON_WORK = (*TABLE_FILES, "memories", "learned", UNFINISHED, TIMING)
TRAINING_WORK = (
    BANK,
    HINDSIGHT,
    "trajectories.jsonl",
    "screenshots",
    "distilled",
    "checkpoints",
    "guide",
    "metrics.jsonl",
)
# The records come last, so that they are moved after what they vouch for.
TRAINING_FILES = (
    *TRAINING_WORK,
    EPISODE_TABLE,
    JOURNALS,
    *COMPARISON_WORK,
    PILOT,
    USAGE,
    SWEEP,
    VERSIONS,
    CONFIG,
    SOURCES,
)
EVALUATION_FILES = (*COMPARISON_WORK, EPISODE_TABLE, USAGE, SWEEP, VERSIONS, CONFIG, SOURCES)
MERGE_FILES = (*TABLE_FILES, "settings.md", "settings.csv", SWEEP, VERSIONS, CONFIG)


@contextmanager
def lock_folder(folder: Path, writes: Collection[str] = ()) -> Iterator[None]:
    """Keeps other runs out, reserves the names that this one `writes`, and removes the drafts of one that was killed.

    It refuses a folder in which the user has something under one of those names.
    """
    require(not folder.is_file(), f"output_dir {folder} is a file; give a folder")
    own_files = run_files(folder)
    own_files.refuse_clashes(writes)  # before the lock is made, so that a refusal leaves nothing behind
    if (folder / LOCK).is_file() and (folder / LOCK).stat().st_size:  # ours is empty, and locking would empty theirs
        own_files.refuse_clashes([LOCK])
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / LOCK).acquire(timeout=0)
    except Timeout as error:
        raise MempiError(f"another run is using {folder}; wait for it, or give another output_dir") from error
    with lock, own_files.writing(writes):
        for name in (*writes, RECORD):
            clear_drafts(folder, name)
        for name in {"memories", "learned", "screenshots", UNFINISHED} & set(writes):
            clear_drafts(folder / name)
        yield


def run_files(folder: Path) -> OwnFiles:
    """mempi's files in the folder of a training run, an evaluation or a merge."""
    return OwnFiles(folder, _of_earlier_release)


def _of_earlier_release(folder: Path) -> Collection[str]:
    """What a release that kept no list wrote there, judged by the folder's records."""
    if (folder / CONFIG).is_file():
        config = read_config(folder / CONFIG)
        if "algo" in config and "memory" in config:
            return TRAINING_FILES
        if "memory" in config:
            return MERGE_FILES if config.get("merge") else EVALUATION_FILES
    if _is_record(folder / RESULTS, "merged"):  # a sweep's table has no config
        return MERGE_FILES
    is_unfinished_evaluation = (folder / UNFINISHED).is_dir() or _is_record(folder / USAGE, "requests")
    return EVALUATION_FILES if is_unfinished_evaluation else ()


def _is_record(path: Path, field: str) -> bool:
    record = json_object(path.read_bytes()) if path.is_file() else None
    return record is not None and "format" in record and field in record


def refuse_other_settings(folder: Path, keys: Sequence[str], advice: str = "Choose another output_dir") -> None:
    """A run that stopped before it made anything, say on a mistyped model name, may be corrected in place."""
    named = ", ".join(keys[:6]) + (" and more" if len(keys) > 6 else "")
    require(not keys or not has_work(folder), f"{folder} holds a run with other settings ({named}). {advice}")


def move_aside(folder: Path, paths: Sequence[Path]) -> Path:
    """Moves them, in that order, into a new numbered folder under the run's `earlier/`, and returns it."""
    aside = _new_aside(folder)
    for path in paths:
        target = aside / path.relative_to(folder)
        target.parent.mkdir(exist_ok=True)
        path.rename(target)
    return aside


def keep_table(folder: Path) -> None:
    """Copies a table that is about to be replaced into `earlier/`, with its options, unless it is there already."""
    if not (folder / RESULTS).is_file():
        return
    if checksum(folder / RESULTS) in map(checksum, folder.glob(f"{EARLIER}/*/{RESULTS}")):
        return
    aside = _new_aside(folder)
    for path in existing(folder, (CONFIG, *reversed(TABLE_FILES))):
        copy(path, aside / path.name)
    log.info("the earlier table is kept in %s", aside)


def existing(folder: Path, names: Iterable[str]) -> list[Path]:
    """The paths of those names that the folder holds."""
    return [folder / name for name in names if (folder / name).exists()]


def _new_aside(folder: Path) -> Path:
    aside = folder / EARLIER / str(len(list(folder.glob(f"{EARLIER}/*"))) + 1)
    while aside.exists():
        aside = aside.with_name(str(int(aside.name) + 1))
    aside.mkdir(parents=True)
    return aside


def record_run(folder: Path, config: Mapping[str, Any]) -> None:
    """Writes the config and the versions of the libraries."""
    write_text(folder / CONFIG, yaml.safe_dump({"format": FORMAT, **without_secrets(config)}, sort_keys=False))
    versions = {"python": platform.python_version(), **{name: version(name) for name in PACKAGES}}
    write_json(folder / VERSIONS, {"format": FORMAT, **versions, "commit": _commit()})


def read_config(path: Path) -> dict[str, Any]:
    """A run's `config.yaml`, in today's shape."""
    try:
        stored = deepcopy(_parsed(path.read_bytes()))
    except yaml.YAMLError as error:
        raise MempiError(f"cannot read {path}: {first_line(error)}") from error
    require(isinstance(stored, dict) and "format" in stored, f"{path} is not mempi's; choose another output_dir")
    check_format(str(path), stored["format"], FORMAT)
    return migrated_config(stored)


def read_sources(folder: Path) -> dict[str, str]:
    """The fingerprints of the user's code and data that the folder's work was made with. Empty if it has none."""
    record = json_object((folder / SOURCES).read_bytes()) if (folder / SOURCES).is_file() else None
    sources = (record or {}).get("sources")
    return sources if isinstance(sources, dict) else {}


@lru_cache(maxsize=8)
def _parsed(text: bytes) -> Any:
    """A comparison reads its run's config for every row."""
    return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def has_work(folder: Path) -> bool:
    """Whether a run has made anything in it."""
    return bool(existing(folder, (*TRAINING_WORK, *COMPARISON_WORK)))


def _commit() -> str | None:
    checkout = Path(mempi.__file__).parents[1]
    if not (checkout / ".git").exists():
        return None
    try:
        command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=40"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
