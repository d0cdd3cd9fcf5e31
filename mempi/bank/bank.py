"""The bank: (task, observation) -> hint, with where each hint came from."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

from mempi.bank.tables import read_records
from mempi.errors import require
from mempi.files import check_format, write_jsonl
from mempi.seeding import digest
from mempi.types import Episode

FORMAT = 1
MAX_FIELD_CHARS = 100_000


@dataclass(frozen=True)
class Entry:
    task: str
    observation: str
    hint: str
    task_id: str = ""
    trajectories: tuple[str, ...] = ()
    hinter: str = ""


Bank = Sequence[Entry]


@dataclass(frozen=True)
class Hint:
    text: str
    sources: tuple[Episode, ...]


class Hinter(Protocol):
    def write(self, tries: Sequence[Sequence[Episode]]) -> list[list[Hint]]:
        """The hints for each task, from that task's episodes."""


def trajectory_id(episode: Episode) -> str:
    return digest(episode.task.id, [step.action for step in episode.steps])[:12]


def build_bank(episodes: Iterable[Episode], hinter: Hinter) -> Bank:
    by_task: dict[str, dict[str, Episode]] = defaultdict(dict)
    for episode in episodes:
        if episode.steps and not episode.fault:
            by_task[episode.task.id].setdefault(trajectory_id(episode), episode)
    tries = [list(distinct.values()) for distinct in by_task.values()]
    bank, name = [], type(hinter).__name__
    for (first, *_), hints in zip(tries, hinter.write(tries), strict=True):
        for text, hint in {hint.text: hint for hint in hints if hint.text}.items():
            sources = tuple(map(trajectory_id, hint.sources))
            bank.append(Entry(first.task.goal, first.observation, text, first.task.id, sources, name))
    return bank


def save_bank(path: Path, bank: Bank) -> None:
    write_jsonl(path, ({"format": FORMAT, **asdict(entry)} for entry in bank))


def load_bank(path: Path) -> Bank:
    """Reads mempi's own file, or a user's JSON, JSON Lines or CSV table that has `task` and `hint` columns."""
    bank = [_entry(f"{path}, {place}", record) for place, record in read_records(path, required=("task", "hint"))]
    require(bank, f"{path} holds no hints")
    return bank


def _entry(where: str, record: dict[str, Any]) -> Entry:
    version = record.get("format") or FORMAT
    check_format(where, int(version) if str(version).isdecimal() else version, FORMAT)
    fields = {}
    for name in ("task", "observation", "hint", "task_id", "hinter"):
        value = "" if record.get(name) is None else record[name]
        require(isinstance(value, str | int | float), f"{where}: {name} must be text")
        fields[name] = str(value).replace("\r\n", "\n").encode(errors="replace").decode().strip()
        require(len(fields[name]) <= MAX_FIELD_CHARS, f"{where}: {name} is over {MAX_FIELD_CHARS:,} characters")
        require(fields[name] or name not in ("task", "hint"), f"{where}: there is no {name}")
    sources = record.get("trajectories")
    return Entry(**fields, trajectories=tuple(map(str, sources)) if isinstance(sources, list) else ())
