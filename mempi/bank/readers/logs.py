"""A user's existing logs as episodes, with any hints that they already hold."""

import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mempi.bank.bank import HINT_NAMES, entries_of, fits, read_table
from mempi.bank.readers import workbooks
from mempi.bank.readers.chats import read_chat
from mempi.bank.readers.tables import parse_records, read_text, suffix_of
from mempi.bank.readers.transcripts import read_transcripts, verdict_of
from mempi.errors import MempiError, first_line, require
from mempi.types import Entry, Episode, Step, Task
from mempi.utils.progress import Progress
from mempi.utils.seeding import digest

log = logging.getLogger(__name__)

TABLE_SUFFIXES = (".csv", ".tsv", *workbooks.SUFFIXES)
SUFFIXES = (".json", ".jsonl", ".txt", ".log", *TABLE_SUFFIXES)
MESSAGE_NAMES = ("messages", "traj", "trajectory", "conversation")
REWARD_NAMES = ("reward", "score", "success", "is_success")


@dataclass
class Experience:
    """What was found in the logs: episodes for a hinter to read, and hints that were already written."""

    episodes: list[Episode] = field(default_factory=list)
    hints: list[Entry] = field(default_factory=list)


def read_logs(path: Path, success_reward: float = 1.0, unlabelled: str = "success") -> Experience:
    """The episodes and hints in a log file, or in a folder of them.

    An episode succeeded if its reward reaches `success_reward`. `unlabelled` is the outcome of one that states none.
    """
    require(path.exists(), f"there is no file or folder {path}")
    files = (
        [path] if path.is_file() else sorted(f for f in path.rglob("[!.]*") if suffix_of(f) in SUFFIXES and f.is_file())
    )
    reader = _Reader(success_reward, unlabelled == "success")
    progress = Progress("reading logs", len(files))
    for file in files:
        before = reader.count
        reader.read(file, in_folder=path.is_dir())
        if reader.count == before and path.is_dir() and suffix_of(file) not in workbooks.SUFFIXES:
            log.warning("%s holds no episodes or hints", file)
        progress.advance()
    require(reader.count, f"{path} holds no episodes or hints; expected chat messages, ReAct text or a table of hints")
    if reader.guessed:
        log.warning("%d episodes state no outcome, and count as %s (collect.unlabelled)", reader.guessed, unlabelled)
    return reader.found


class _Reader:
    def __init__(self, success_reward: float, presumed: bool) -> None:
        self._success_reward = success_reward
        self._presumed = presumed
        self.found = Experience()
        self.guessed = 0

    @property
    def count(self) -> int:
        return len(self.found.episodes) + len(self.found.hints)

    def read(self, path: Path, in_folder: bool) -> None:
        if suffix_of(path) in TABLE_SUFFIXES:
            self.found.hints += read_table(path, in_folder)
            return
        text = read_text(path)
        if suffix_of(path) in (".json", ".jsonl") or re.match(r"\s*(\{|\[\s*[\[{])", text):
            for where, record in _conversations(path, text):
                try:
                    self._record(where, record, path.parent)
                except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
                    cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
                    raise MempiError(f"{where}: not a conversation with a reward ({cause})") from error
        else:
            self._transcripts(str(path), text, None)

    def _record(self, where: str, record: dict[str, Any], folder: Path) -> None:
        messages = next((record[name] for name in MESSAGE_NAMES if isinstance(record.get(name), list)), None)
        reward = _reward(
            next((record[name] for name in REWARD_NAMES if record.get(name) is not None), None), self._success_reward
        )
        if messages is not None:
            goal, steps = read_chat(messages)
            goal = record["task"] if isinstance(record.get("task"), str) else goal
            require(goal.strip(), f"{where}: it has no user message, so no task")
            if fits(where, task=goal):
                self._add(record.get("task_id"), goal, "", steps, reward)
        elif any(name in record for name in HINT_NAMES):
            self.found.hints += entries_of(where, record, folder)
        else:
            texts = {name: text for name, text in record.items() if isinstance(text, str)}
            held = [self._transcripts(f"{where}, field {name!r}", text, reward) for name, text in texts.items()]
            require(any(held), f"{where}: it has no messages, hint or ReAct text")

    def _transcripts(self, where: str, text: str, reward: float | None) -> bool:
        """Takes the episodes and lessons in ReAct text, and says whether it held any."""
        held = False
        for found in read_transcripts(text.replace("\r\n", "\n")):
            steps = [Step(action, "\n".join(lines), admissible=bool(action)) for action, lines in found.moves]
            lesson = " ".join(found.lesson).strip()
            stated = reward if found.success is None else found.success * self._success_reward
            if not (found.goal and (steps or lesson)):
                continue
            held = True
            if not fits(f"{where}, line {found.line}", task=found.goal, observation=found.start, reflection=lesson):
                continue
            if steps:
                self._add(None, found.goal, found.start, steps, stated, lesson or None)
            if lesson:
                self.found.hints.append(Entry(found.goal, found.start, lesson, hinter="log"))
        return held

    def _add(
        self,
        task_id: object,
        goal: str,
        start: str,
        steps: Sequence[Step],
        reward: float | None,
        lesson: str | None = None,
    ) -> None:
        self.guessed += reward is None
        success = self._presumed if reward is None else reward >= self._success_reward
        score = float(success) if reward is None else reward
        # A bare number is no suite's name for a task, and must not be taken for one.
        name = digest(goal, start)[:12] if task_id is None else str(task_id)
        task = Task(f"log-{name}" if task_id is None or name.isdecimal() else name, goal.strip(), "log")
        scored = (*steps[:-1], *(replace(last, reward=score) for last in steps[-1:]))
        self.found.episodes.append(
            Episode(task, start, scored, "success" if success else "failure", score, feedback=lesson)
        )


def _conversations(path: Path, text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """A file that is a bare list of messages is one conversation."""
    records: list[tuple[str, Mapping[str, Any]]] = list(parse_records(path, text, required=None))
    if records and all("role" in record for _, record in records):
        records = [("item 1", {"messages": [record for _, record in records]})]
    return ((f"{path}, {place}", dict(record)) for place, record in records)


def _reward(value: Any, of_success: float) -> float | None:
    if isinstance(value, str | bool) and (verdict := verdict_of(str(value).strip())) is not None:
        return verdict * of_success
    if value is not None and not math.isfinite(float(value)):
        raise ValueError(f"the reward is {value}")
    return None if value is None else float(value)
