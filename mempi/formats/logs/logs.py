"""A user's existing logs as episodes, with any hints that they already hold."""

import json
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mempi.bank.bank import HINT_NAMES, entries_of, fits, read_table
from mempi.errors import MempiError, first_line, require
from mempi.formats.logs import eval_archives
from mempi.formats.logs.left_out import WAY_OUT, LeftOut, MisreadingError
from mempi.formats.logs.log_episodes import Conversation, conversations_in, require_calls_of_results
from mempi.formats.logs.log_fields import FieldMapping
from mempi.formats.logs.log_outcomes import AUTO, PRESUMED, OutcomeReader, with_outcome
from mempi.formats.logs.log_records import NotALogError, Record, RecordReader
from mempi.formats.logs.log_requests import without_earlier_requests
from mempi.formats.logs.log_shapes import prompt_in
from mempi.formats.logs.log_tasks import labels_among, require_distinct_tasks
from mempi.formats.logs.outcomes import StatedOutcome, lacks_verdict, stated_outcome
from mempi.formats.logs.transcripts import read_transcripts
from mempi.formats.messages.chat import as_chat, json_bytes
from mempi.formats.tables import workbooks
from mempi.formats.tables.rows import NoHeaderError
from mempi.formats.tables.tables import json_values, keyed, read_text, suffix_of
from mempi.types import Entry, Episode, Messages, Step, Task
from mempi.utils.progress import Progress
from mempi.utils.seeding import digest

log = logging.getLogger(__name__)

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".traj")
TABLE_SUFFIXES = (".csv", ".tsv", *workbooks.SUFFIXES)
SUFFIXES = (*JSON_SUFFIXES, eval_archives.SUFFIX, ".txt", ".log", *TABLE_SUFFIXES)
FROM_PYTHON = "the logs"  # what messages call records that come from no file
NUMBERED = "log-"  # before an id that is a bare number, or that mempi made up
OF_FILE = "@"  # joins a task's id and its file's name, where another file has another task of that id


@dataclass
class Experience:
    """What was found in the logs: episodes for a hinter to read, and hints that were already written."""

    episodes: list[Episode] = field(default_factory=list)
    hints: list[Entry] = field(default_factory=list)
    left_out: int = 0  # records that were bad, or had no verdict

    def summary(self) -> str:
        """The numbers of episodes, tasks, outcomes, steps and hints, in one line."""
        episodes = self.episodes
        stated = Counter(episode.outcome for episode in episodes if not episode.outcome_source)
        counts = {
            "episodes": len(episodes),
            "tasks": len({episode.task.id for episode in episodes}),
            "successes": stated["success"],
            "failures": stated["failure"],
            "without an outcome": len(episodes) - stated.total(),
            "steps": sum(len(episode.steps) for episode in episodes),
            "written hints": len(self.hints),
        }
        if self.left_out:
            counts["records left out"] = self.left_out
        return ", ".join(f"{name}: {count}" for name, count in counts.items())


def read_logs(
    logs: Path | Iterable[Any],
    success_reward: float | None = None,
    unlabelled: str | None = AUTO,
    mapping: FieldMapping | None = None,
    task_pattern: str | None = None,
) -> Experience:
    """The episodes and hints in a log file, in a folder of them, or in records such as a file would hold.

    Args:
        success_reward: An episode that does not say whether it succeeded did so if its reward reaches this.
            None: 1, and logs whose scale does not end there are refused.
        unlabelled: The outcome of an episode that states none: success, failure or `AUTO`. None: a judge will label it.
        mapping: Where a record keeps its parts.
        task_pattern: Finds the groups `task` and `observation` in the user's request. None: all of it is the task.
    """
    reader = _Reader(OutcomeReader(success_reward), mapping or FieldMapping(), _compiled(task_pattern))
    if isinstance(logs, Path):
        _read_path(logs, reader)
    else:
        reader.read_records(logs)
    experience = reader.finish(unlabelled)
    name = logs if isinstance(logs, Path) else "logs="
    require(
        experience.episodes or experience.hints,
        f"{name} holds no episodes or hints; expected chat messages, ReAct text or a table of hints",
    )
    return experience


def _read_path(path: Path, reader: "_Reader") -> None:
    require(path.exists(), f"there is no file or folder {path}")
    files = list(_files_in(path)) if path.is_dir() else [path]
    progress = Progress("reading logs", len(files))
    for file in files:
        try:
            reader.read_file(file, path)
        except (NoHeaderError, NotALogError) as error:
            if not path.is_dir():
                raise
            log.warning("skipped: %s", error)
        progress.advance()


def _files_in(folder: Path) -> Iterator[Path]:
    """Those that may be logs. Hidden files and folders are passed over, and any other file is named."""
    for parent, folders, names in os.walk(folder, onerror=lambda error: log.warning("skipped: %s", error)):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files = [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
        logs = [file for file in files if suffix_of(file) in SUFFIXES and file.is_file()]
        yield from logs
        if others := sorted({file.name for file in files} - {file.name for file in logs}):
            log.warning("skipped in %s, as not JSON, text or a table by name: %s", parent, ", ".join(others))
        if links := [name for name in folders if Path(parent, name).is_symlink()]:
            log.warning("skipped in %s, as links to folders: %s", parent, ", ".join(links))


def _compiled(task_pattern: str | None) -> re.Pattern[str] | None:
    if task_pattern is None:
        return None
    try:
        pattern = re.compile(task_pattern)
    except re.error as error:
        raise MempiError(f"collect.task_pattern is not a regular expression: {error}") from error
    require("task" in pattern.groupindex, "collect.task_pattern needs a group (?P<task>…)")
    return pattern


@dataclass(frozen=True)
class _Logged:
    """An episode, before those with no outcome have been given one."""

    episode: Episode
    file: str
    outcome: StatedOutcome | None
    record: Record | None  # the one that would state its outcome


class _Reader:
    def __init__(self, outcomes: OutcomeReader, mapping: FieldMapping, task_pattern: re.Pattern[str] | None) -> None:
        self._outcomes = outcomes
        self._mapping = mapping
        self._task_pattern = task_pattern
        self._left_out = LeftOut()
        self._file = FROM_PYTHON  # the one being read
        self._conversations: list[Conversation] = []
        self._logged: list[_Logged] = []
        self._hints: list[Entry] = []

    @property
    def _count(self) -> int:
        return len(self._conversations) + len(self._logged) + len(self._hints)

    def read_file(self, path: Path, root: Path) -> None:
        before = self._count
        self._file = path.relative_to(root).as_posix()
        suffix = suffix_of(path)
        if suffix in TABLE_SUFFIXES:
            self._hints += read_table(path, in_folder=root.is_dir())
        elif suffix == eval_archives.SUFFIX:
            self._read_values(str(path), self._samples_in(path), path.parent)
        elif _is_json(path, text := read_text(path)):
            values = json_values(path, text, self._left_out.add)
            self._read_values(str(path), ((f"line {line}", value) for line, value in values), path.parent)
        else:
            self._read_transcripts(str(path), text, None)
        if self._count == before and root.is_dir() and suffix not in workbooks.SUFFIXES:
            log.warning("skipped: %s holds no episodes or hints", path)

    def read_records(self, records: Iterable[Any]) -> None:
        self._read_values(FROM_PYTHON, self._as_json(records), Path())

    def finish(self, unlabelled: str | None) -> Experience:
        """All that was read. It raises if that would be a misreading, or if every record was left out."""
        self._add_conversations()
        has_verdicts = any(logged.outcome and not logged.outcome.is_from_ending for logged in self._logged)
        kept = []
        for logged in self._logged:
            record = None if logged.outcome else logged.record
            if record and unlabelled == AUTO and lacks_verdict(record.whole, record.reward, has_verdicts):
                self._left_out.add(f"{record.where}: its grader gave no verdict")
                continue
            if record:
                self._outcomes.note_likely_fields(record)
            kept.append(logged)
        if self._left_out.causes and not (kept or self._hints):
            raise MempiError(self._left_out.causes[0])
        self._outcomes.require_known_scale()
        episodes = self._outcomes.presumed(_with_tasks_apart(kept), unlabelled, has_verdicts)
        self._left_out.warn()
        if idle := sum(not episode.steps for episode in episodes):
            log.warning("%d episodes have no steps: nothing of the assistant's follows the user's request", idle)
        return Experience(episodes, self._hints, len(self._left_out.causes))

    def _samples_in(self, path: Path) -> Iterator[tuple[str, Any]]:
        for name, text in eval_archives.sample_texts(path):
            for _, sample in json_values(f"{path}, {name}", text, self._left_out.add):
                if isinstance(sample, dict):
                    sample.pop("events", None)  # they repeat the messages many times over
                yield name, sample

    def _as_json(self, records: Iterable[Any]) -> Iterator[tuple[str, Any]]:
        for number, record in enumerate(records, 1):
            try:
                value = json.loads(json_bytes(record))
            except (RecursionError, ValueError) as error:
                self._left_out.add(f"{FROM_PYTHON}, record {number}: {first_line(error)}")
                continue
            yield f"record {number}", value

    def _read_values(self, source: str, values: Iterable[tuple[str, Any]], folder: Path) -> None:
        records = list(RecordReader(self._mapping, self._left_out).records(source, values))
        formless = [record for record in records if not self._read_record(record, folder)]
        causes = [
            f"{record.where}: it has no messages, hint or ReAct text. If one of its fields "
            f"({', '.join(keyed(record.whole)):.200}) leads to them, name it as collect.fields.messages, "
            f"or as collect.fields.records if it lists episodes. {WAY_OUT}"
            for record in formless
        ]
        if formless and len(formless) == len(records):
            raise NotALogError(causes[0])
        for cause in causes:
            self._left_out.add(cause)

    def _read_record(self, record: Record, folder: Path) -> bool:
        """Takes what the record holds, and says whether it is of a known form."""
        if record.messages is None:
            whole = keyed(record.whole)
            if any(name in whole for name in HINT_NAMES):
                with self._left_out.if_bad(record.where):
                    self._hints += entries_of(record.where, whole, folder)
                return True
            texts = {f"{record.where}, field {name!r}": text for name, text in whole.items() if isinstance(text, str)}
            has_transcripts = [self._read_transcripts(where, text, record) for where, text in texts.items()]
            if any(has_transcripts):
                return True
            if not (record.reply and (prompt := prompt_in(whole))):
                return False
            record = replace(record, messages=[{"role": "user", "content": prompt}])
        with self._left_out.if_bad(record.where):
            conversations = list(conversations_in(record, self._file, self._mapping.read_as))
            conversations[-1].outcome = self._outcomes.of(record)
            self._conversations += conversations
        return True

    def _add_conversations(self) -> None:
        conversations = without_earlier_requests(self._conversations)
        if merged := len(self._conversations) - len(conversations):
            log.info("%d records are earlier requests of conversations that other records continue", merged)
        labels = set() if "task" in self._mapping.given else labels_among(conversations)
        if self._task_pattern is None:
            require_distinct_tasks(conversations, labels, self._mapping.given)
        for conversation in conversations:
            require_calls_of_results(conversation)
            self._add_conversation(conversation, conversation.stated_task in labels)
        if not (self._hints or any(logged.episode.steps for logged in self._logged)):
            _require_replies([conversation for conversation in conversations if conversation.request])

    def _add_conversation(self, conversation: Conversation, has_label: bool) -> None:
        record = conversation.record
        goal, start = conversation.stated_task, ""
        if conversation.request and (has_label or not goal):
            goal, start = self._task_in(conversation.request, record.where)
        if not goal:
            advice = "collect.fields.task can say where that is"
            self._left_out.add(f"{record.where}: it has no user message, so no task; {advice}")
        elif fits(record.where, task=goal, observation=start):
            turns = [replace(turn, images=()) if turn.images else turn for turn in conversation.messages]
            chat = as_chat(turns)  # no hinter reads images
            steps = conversation.dialogue.steps
            stating = record if conversation.is_last else None
            self._add(stating, conversation.file, goal, start, steps, conversation.outcome, messages=chat)

    def _task_in(self, request: str, where: str) -> tuple[str, str]:
        """The goal and the first observation."""
        if self._task_pattern is None:
            return request, ""
        match = self._task_pattern.search(request)
        groups = {name: text.strip() for name, text in match.groupdict("").items()} if match else {}
        require(groups.get("task"), f"{where}: collect.task_pattern finds no task in {request!r:.80}")
        return groups["task"], groups.get("observation", "")

    def _read_transcripts(self, where: str, text: str, record: Record | None) -> bool:
        """Takes the episodes and lessons in ReAct text, and says whether it held any."""
        held = False
        for transcript in read_transcripts(text.replace("\r\n", "\n")):
            goal, start = transcript.goal, transcript.start
            steps = [Step(action, "\n".join(lines), admissible=bool(action)) for action, lines in transcript.moves]
            lesson = " ".join(transcript.lesson).strip()
            if not (goal and (steps or lesson)):
                continue
            held = True
            if not fits(f"{where}, line {transcript.line}", task=goal, observation=start, reflection=lesson):
                continue
            if steps:
                with self._left_out.if_bad(where):
                    outcome = stated_outcome(transcript.success, None, None, self._outcomes.success_reward)
                    outcome = outcome or (self._outcomes.of(record) if record else None)
                    stating = replace(record, task_id=None) if record else None
                    self._add(stating, self._file, goal, start, steps, outcome, lesson or None)
            if lesson:
                self._hints.append(Entry(goal, start, lesson, hinter="log"))
        return held

    def _add(
        self,
        record: Record | None,
        file: str,
        goal: str,
        start: str,
        steps: Sequence[Step],
        outcome: StatedOutcome | None,
        lesson: str | None = None,
        messages: Messages = (),
    ) -> None:
        task = Task(_task_name(record.task_id if record else None, goal, start), goal.strip(), "log")
        source = "" if outcome else PRESUMED
        episode = Episode(
            task, start, tuple(steps), "failure", feedback=lesson, messages=messages, outcome_source=source
        )
        episode = with_outcome(episode, outcome or StatedOutcome(False, 0.0))
        self._logged.append(_Logged(episode, file, outcome, record))


def _is_json(path: Path, text: str) -> bool:
    return suffix_of(path) in JSON_SUFFIXES or bool(re.match(r"\s*(\{|\[\s*[\[{])", text))


def _require_replies(conversations: Sequence[Conversation]) -> None:
    """One run may end before its first reply. If all do, the replies are somewhere else."""
    if conversations and not any(conversation.dialogue.steps for conversation in conversations):
        record = conversations[0].record
        raise MisreadingError(
            f"{record.where}: nothing of the assistant's follows the user's request, here or in any other record. If "
            f"one of its fields ({', '.join(keyed(record.whole)):.200}) has the reply, add it with "
            f"collect.fields.messages. {WAY_OUT}"
        )


def _task_name(task_id: object, goal: str, start: str) -> str:
    if task_id in (None, ""):
        return f"{NUMBERED}{digest(goal, start)[:12]}"
    if isinstance(task_id, float) and task_id.is_integer():  # as pandas writes a column that has gaps
        task_id = int(task_id)
    # A bare number is no suite's name for a task, and must not be taken for one.
    return f"{NUMBERED}{task_id}" if str(task_id).isdecimal() else str(task_id)


def _with_tasks_apart(all_logged: Sequence[_Logged]) -> list[Episode]:
    """Files often number their tasks alike, so an id names one task in two files only if they share its text."""
    goals_in_file = defaultdict[tuple[str, str], set[str]](set)
    for logged in all_logged:
        goals_in_file[logged.file, logged.episode.task.id].add(logged.episode.task.goal)
    goals_by_id = defaultdict[str, dict[str, set[str]]](dict)  # by the id in the logs, then by mempi's
    new_ids = {}
    for (file, task_id), goals in goals_in_file.items():
        known = goals_by_id[task_id]
        unused_id = f"{task_id}{OF_FILE}{file}" if known else task_id
        new_ids[file, task_id] = next((name for name, others in known.items() if goals & others), unused_id)
        known.setdefault(new_ids[file, task_id], set()).update(goals)
    return [
        replace(logged.episode, task=replace(logged.episode.task, id=new_ids[logged.file, logged.episode.task.id]))
        for logged in all_logged
    ]
