"""The bank: (task, observation) -> hint, with where each hint came from."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mempi.bank.secrets import entry_without_secrets, episodes_without_secrets
from mempi.errors import MempiError, require
from mempi.formats.tables.tables import read_records, read_records_in_folder
from mempi.types import MODEL_LABELLED, Bank, Entry, Episode, Hinter
from mempi.utils.files import atomic, check_format, write_jsonl
from mempi.utils.images import image_bytes
from mempi.utils.secrets import hide_secrets
from mempi.utils.seeding import digest
from mempi.utils.text import encodable

log = logging.getLogger(__name__)

FORMAT = 1
MAX_FIELD_CHARS = 100_000
SCREENSHOTS = "screenshots"

# What other tools call the two columns, in order of preference.
TASK_NAMES = ("task", "goal", "question", "instruction", "task_name", "name")
HINT_NAMES = ("hint", "hints", "lesson", "reflection", "memory")


def trajectory_id(episode: Episode) -> str:
    """A short hash that is the same for two episodes of a task that took the same actions."""
    actions = [step.action for step in episode.steps]
    without_messages = not actions and episode.task.family != "log"
    return digest(episode.task.id, [episode.score, episode.feedback] if without_messages else actions)[:12]


def build_bank(episodes: Iterable[Episode], hinter: Hinter) -> Bank:
    """An entry for each distinct hint that the hinter writes for a task. Faults and duplicate episodes are skipped.

    The hinter is shown no secret, and any that it writes nonetheless is hidden.
    """
    by_task: dict[str, dict[str, Episode]] = defaultdict(dict)
    for episode in episodes_without_secrets(list(episodes)):
        if not episode.fault and (episode.steps or episode.feedback or episode.task.family != "log"):
            known = by_task[episode.task.id].setdefault(trajectory_id(episode), episode)
            if episode.merit > known.merit:  # where outcomes vary, the same actions may fail and then succeed
                by_task[episode.task.id][trajectory_id(episode)] = episode
    tries = [list(distinct.values()) for distinct in by_task.values()]
    bank = []
    name = type(hinter).__name__
    for (first, *_), hints in zip(tries, hinter.write(tries), strict=True):
        for text, hint in {hide_secrets(hint.text): hint for hint in hints if hint.text}.items():
            sources = tuple(map(trajectory_id, hint.sources))
            is_judged = any(source.outcome_source == MODEL_LABELLED for source in hint.sources)
            writer = f"{name}, {MODEL_LABELLED}" if is_judged else name
            bank.append(
                Entry(first.task.goal, first.observation, text, first.task.id, sources, writer, hint_kind=hint.kind)
            )
    return bank


def of_kind(bank: Bank, hint_kind: str | None) -> Bank:
    """The entries with that kind of hint, or all of them for None."""
    return [entry for entry in bank if hint_kind in (None, entry.hint_kind)]


def save_bank(path: Path, bank: Bank) -> None:
    """Writes the bank as JSON Lines. Screenshots go in a folder beside the file, named by their content."""
    records = []
    for entry in map(entry_without_secrets, bank):
        name = entry.screenshot and f"{SCREENSHOTS}/{hashlib.sha256(entry.screenshot).hexdigest()[:20]}.png"
        if name and entry.screenshot and not (path.parent / name).exists():
            with atomic(path.parent / name) as draft:
                draft.write_bytes(entry.screenshot)
        records.append({"format": FORMAT, **asdict(entry), "screenshot": name})
    write_jsonl(path, records)


def load_bank(path: Path) -> Bank:
    """Reads mempi's own file, or a user's JSON, table or workbook that has `task` and `hint` columns."""
    bank = read_table(path)
    require(bank, f"{path} holds no hints")
    return bank


def read_table(path: Path, in_folder: bool = False) -> list[Entry]:
    """The entries of a file, as `load_bank` reads them, but it may hold none. `in_folder`: a search found it."""
    records = (read_records_in_folder if in_folder else read_records)(path, (TASK_NAMES, HINT_NAMES))
    return [entry for place, record in records for entry in entries_of(f"{path}, {place}", record, path.parent)]


def entries_of(where: str, record: dict[str, Any], folder: Path, needs_task: bool = True) -> list[Entry]:
    """An entry for each hint in a record. `where` locates it in errors, and its screenshot must be in `folder`."""
    version = record.get("format") or FORMAT
    check_format(where, int(version) if str(version).isdecimal() and len(str(version)) < 10 else version, FORMAT)
    require("messages" not in record or "hint" in record, f"{where} is a conversation, not a hint; give it as logs=")

    def text(name: str, value: object) -> str:
        require(isinstance(value, str | int | float | None), f"{where}: {name} must be text")
        found = "" if value is None else trimmed(str(value))
        is_required = name == "hint" or (name == "task" and needs_task)
        require(found or not is_required, f"{where}: there is no {name}")
        return found

    task, hints = (next((record[name] for name in names if name in record), None) for names in (TASK_NAMES, HINT_NAMES))
    sources = record.get("trajectories")
    shot = text("screenshot", record.get("screenshot"))
    shared: dict[str, Any] = {
        "task": text("task", task),
        **{name: text(name, record.get(name)) for name in ("observation", "task_id", "hinter", "hint_kind")},
        "trajectories": tuple(map(str, sources)) if isinstance(sources, list) else (),
        "screenshot": _screenshot(where, folder, shot) if shot else None,
    }
    entries = [Entry(hint=text("hint", hint), **shared) for hint in (hints if isinstance(hints, list) else [hints])]
    return [
        entry_without_secrets(entry)
        for entry in entries
        if fits(where, task=entry.task, observation=entry.observation, hint=entry.hint)
    ]


def trimmed(text: str) -> str:
    """The text as a bank's file gives it back."""
    return encodable(text.replace("\r\n", "\n")).strip()


def fits(where: str, **fields: str) -> bool:
    """Whether a bank takes these texts. If one is too long, a warning says that what is at `where` is left out."""
    for name, text in fields.items():
        if len(text) > MAX_FIELD_CHARS:
            log.warning("%s is left out: its %s is over %s characters", where, name, f"{MAX_FIELD_CHARS:,}")
            return False
    return True


def _screenshot(where: str, folder: Path, name: str) -> bytes:
    path = folder / name
    try:
        require(path.resolve().is_relative_to(folder.resolve()), f"the screenshot must be in {folder}")
        return image_bytes(path)
    except MempiError as error:
        raise MempiError(f"{where}: {error}") from error
    except (OSError, ValueError) as error:  # such as an image's own data in place of its path
        raise MempiError(f"{where}: the screenshot must be the path of a readable file, not {name!r:.40}") from error
