"""A user's existing logs as episodes, with any hints that they already hold."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mempi.bank.bank import HINT_NAMES, entries_of, fits, read_table
from mempi.bank.readers import workbooks
from mempi.bank.readers.log_fields import FieldMapping
from mempi.bank.readers.log_records import NotALogError, Record, located, log_records
from mempi.bank.readers.outcomes import (
    StatedOutcome,
    likely_outcome_fields,
    shows_failures,
    sign_of_another_scale,
    stated_outcome,
)
from mempi.bank.readers.rows import NoHeaderError
from mempi.bank.readers.tables import keyed, read_text, suffix_of
from mempi.bank.readers.transcripts import read_transcripts
from mempi.conversations import read_dialogue, read_messages
from mempi.conversations.chat import as_chat
from mempi.errors import MempiError, require
from mempi.types import Entry, Episode, Messages, Step, Task
from mempi.utils.progress import Progress
from mempi.utils.seeding import digest

log = logging.getLogger(__name__)

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".traj")
TABLE_SUFFIXES = (".csv", ".tsv", *workbooks.SUFFIXES)
SUFFIXES = (*JSON_SUFFIXES, ".txt", ".log", *TABLE_SUFFIXES)
PRESUMED = "presumed"  # an episode's `outcome_source`
AUTO = "auto"  # for `unlabelled`: a success, unless other episodes state their outcomes
NUMBERED = "log-"  # before an id that is a bare number, or that mempi made up
OF_FILE = "@"  # joins a task's id and its file's name, where another file has another task of that id


@dataclass
class Experience:
    """What was found in the logs: episodes for a hinter to read, and hints that were already written."""

    episodes: list[Episode] = field(default_factory=list)
    hints: list[Entry] = field(default_factory=list)

    def summary(self) -> str:
        """The numbers of episodes, tasks, outcomes, steps and hints, in one line."""
        episodes = self.episodes
        stated = Counter(each.outcome for each in episodes if not each.outcome_source)
        counts = {
            "episodes": len(episodes),
            "tasks": len({each.task.id for each in episodes}),
            "successes": stated["success"],
            "failures": stated["failure"],
            "without an outcome": len(episodes) - stated.total(),
            "steps": sum(len(each.steps) for each in episodes),
            "written hints": len(self.hints),
        }
        return ", ".join(f"{name}: {count}" for name, count in counts.items())


def read_logs(
    path: Path,
    success_reward: float | None = None,
    unlabelled: str | None = AUTO,
    mapping: FieldMapping | None = None,
    task_pattern: str | None = None,
) -> Experience:
    """The episodes and hints in a log file, or in a folder of them.

    Args:
        success_reward: An episode that does not say whether it succeeded did so if its reward reaches this.
            None: 1, and logs whose scale does not end there are refused.
        unlabelled: The outcome of an episode that states none: success, failure or `AUTO`. None: a judge will label it.
        mapping: Where a record keeps its parts.
        task_pattern: Finds the groups `task` and `observation` in the user's request. None: all of it is the task.
    """
    require(path.exists(), f"there is no file or folder {path}")
    reader = _Reader(
        1.0 if success_reward is None else success_reward, mapping or FieldMapping(), _compiled(task_pattern)
    )
    files = list(_files_in(path)) if path.is_dir() else [path]
    progress = Progress("reading logs", len(files))
    for file in files:
        try:
            reader.read(file, path)
        except (NoHeaderError, NotALogError) as error:
            if not path.is_dir():
                raise
            log.warning("skipped: %s", error)
        progress.advance()
    require(reader.count, f"{path} holds no episodes or hints; expected chat messages, ReAct text or a table of hints")
    if success_reward is None:
        reader.require_known_scale()
    reader.presume(unlabelled)
    reader.warn()
    return reader.found


def with_outcome(episode: Episode, outcome: StatedOutcome) -> Episode:
    """The episode with that outcome. Its score is the last step's reward."""
    steps = (*episode.steps[:-1], *(replace(last, reward=outcome.score) for last in episode.steps[-1:]))
    return replace(episode, steps=steps, outcome="success" if outcome.success else "failure", score=outcome.score)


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


class _Reader:
    def __init__(self, success_reward: float, mapping: FieldMapping, task_pattern: re.Pattern[str] | None) -> None:
        self._success_reward = success_reward
        self._other_scale: str | None = None  # the first sign that the scores do not end at 1, with its place
        self._goes_by_numbers = False
        self._mapping = mapping
        self._task_pattern = task_pattern
        self._goals_by_id = defaultdict[str, dict[str, set[str]]](dict)  # by the id in the logs, then by mempi's
        self._likely_fields = defaultdict[str, list[Any]](list)  # the values of what may be an unread outcome
        self.found = Experience()

    @property
    def count(self) -> int:
        return len(self.found.episodes) + len(self.found.hints)

    def read(self, path: Path, root: Path) -> None:
        before = self.count
        first_episode = len(self.found.episodes)
        if suffix_of(path) in TABLE_SUFFIXES:
            self.found.hints += read_table(path, in_folder=root.is_dir())
        else:
            self._text(path, read_text(path))
        self._keep_tasks_apart(first_episode, path.relative_to(root).as_posix())
        if self.count == before and root.is_dir() and suffix_of(path) not in workbooks.SUFFIXES:
            log.warning("skipped: %s holds no episodes or hints", path)

    def require_known_scale(self) -> None:
        """On a scale that goes past 1, a score of 1 may be the worst there is."""
        require(
            not (self._other_scale and self._goes_by_numbers),
            f"{self._other_scale}, so the scale does not end at 1. Say which score counts as a success with "
            "collect.success_reward, or name a field that is true or false as collect.fields.success",
        )

    def presume(self, unlabelled: str | None) -> None:
        """Gives an outcome to the episodes that state none."""
        episodes = self.found.episodes
        count = sum(episode.outcome_source == PRESUMED for episode in episodes)
        if not (count and unlabelled):
            return
        cause = ""
        if unlabelled == AUTO and count < len(episodes):
            unlabelled = "failure"
            cause = ", since others state one"
        elif unlabelled == AUTO:
            self._refuse_unread_failures()
            unlabelled = "success"
        outcome = StatedOutcome(unlabelled == "success", float(unlabelled == "success"))
        self.found.episodes = [
            with_outcome(episode, outcome) if episode.outcome_source == PRESUMED else episode for episode in episodes
        ]
        log.warning(
            "%d episodes state no outcome, and count as %s (collect.unlabelled)%s; "
            "collect.judge has a model label them",
            count,
            unlabelled,
            cause,
        )

    def warn(self) -> None:
        """Of what looks like a misreading."""
        if idle := sum(not episode.steps for episode in self.found.episodes):
            log.warning("%d episodes have no steps: nothing of the assistant's follows the user's request", idle)
        if likely := sorted(self._likely_fields, key=lambda name: -len(self._likely_fields[name]))[:3]:
            log.warning(
                "the outcome may be in %s; if so, give that as collect.fields.reward or collect.fields.success",
                " or ".join(likely),
            )

    def _refuse_unread_failures(self) -> None:
        suspects = [name for name, values in self._likely_fields.items() if shows_failures(values)]
        require(
            not suspects,
            f"the logs state no outcome under a name that mempi knows, and {' or '.join(suspects[:3])} may hold one. "
            "Give it as collect.fields.reward or collect.fields.success. If it is no outcome, "
            "collect.unlabelled=success counts every episode as a success",
        )

    def _text(self, path: Path, text: str) -> None:
        if suffix_of(path) not in JSON_SUFFIXES and not re.match(r"\s*(\{|\[\s*[\[{])", text):
            self._transcripts(str(path), text, None)
            return
        records = list(log_records(path, text, self._mapping))
        unread = [record for record in records if not self._record(record, path.parent)]
        if unread:
            refusal = NotALogError if len(unread) == len(records) else MempiError
            raise refusal(
                f"{unread[0].where}: it has no messages, hint or ReAct text. If one of its fields "
                f"({', '.join(keyed(unread[0].whole)):.200}) leads to them, name it as collect.fields.messages, "
                "or as collect.fields.records if it lists episodes"
            )

    def _record(self, record: Record, folder: Path) -> bool:
        """Takes what the record holds, and says whether it is of a known form."""
        if isinstance(record.messages, list):
            self._conversation(record)
            return True
        whole = keyed(record.whole)
        if any(name in whole for name in HINT_NAMES):
            self.found.hints += entries_of(record.where, whole, folder)
            return True
        texts = {name: text for name, text in whole.items() if isinstance(text, str)}
        held = [self._transcripts(f"{record.where}, field {name!r}", text, record) for name, text in texts.items()]
        return any(held)

    def _conversation(self, record: Record) -> None:
        try:
            messages = read_messages(record.messages)
        except MempiError as error:
            raise MempiError(f"{record.where}: {error}") from error
        goal = record.task.strip() if isinstance(record.task, str) else ""
        start = ""
        dialogue = read_dialogue(messages, goal)
        if dialogue.request and not goal:
            goal, start = self._task_in(dialogue.request.text, record.where)
        if not goal and (record.is_joined or not messages):
            log.warning("the conversation at %s is left out: it has no user message, so no task", record.where)
            return
        require(goal, f"{record.where}: it has no user message, so no task; collect.fields.task can say where that is")
        if fits(record.where, task=goal, observation=start):
            chat = as_chat([replace(message, images=()) for message in messages])  # no hinter reads images
            self._add(record.task_id, goal, start, dialogue.steps, self._outcome(record), messages=chat)

    def _task_in(self, request: str, where: str) -> tuple[str, str]:
        """The goal and the first observation."""
        if self._task_pattern is None:
            return request, ""
        match = self._task_pattern.search(request)
        found = {name: text.strip() for name, text in match.groupdict("").items()} if match else {}
        require(found.get("task"), f"{where}: collect.task_pattern finds no task in {request!r:.80}")
        return found["task"], found.get("observation", "")

    def _outcome(self, record: Record) -> StatedOutcome | None:
        with located(record.where):
            outcome = stated_outcome(record.success, record.reward, record.status, self._success_reward)
        if outcome is None:
            for name, value in likely_outcome_fields(record.whole):
                self._likely_fields[name].append(value)
            return None
        self._goes_by_numbers |= outcome.is_from_number
        if not self._other_scale and (sign := sign_of_another_scale(outcome, record.whole)):
            self._other_scale = f"{record.where}: {sign}"
        return outcome

    def _transcripts(self, where: str, text: str, record: Record | None) -> bool:
        """Takes the episodes and lessons in ReAct text, and says whether it held any."""
        held = False
        for found in read_transcripts(text.replace("\r\n", "\n")):
            steps = [Step(action, "\n".join(lines), admissible=bool(action)) for action, lines in found.moves]
            lesson = " ".join(found.lesson).strip()
            if not (found.goal and (steps or lesson)):
                continue
            held = True
            if not fits(f"{where}, line {found.line}", task=found.goal, observation=found.start, reflection=lesson):
                continue
            outcome = stated_outcome(found.success, None, None, self._success_reward)
            if steps:
                outcome = outcome or (self._outcome(record) if record else None)
                self._add(None, found.goal, found.start, steps, outcome, lesson or None)
            if lesson:
                self.found.hints.append(Entry(found.goal, found.start, lesson, hinter="log"))
        return held

    def _add(
        self,
        task_id: object,
        goal: str,
        start: str,
        steps: Sequence[Step],
        outcome: StatedOutcome | None,
        lesson: str | None = None,
        messages: Messages = (),
    ) -> None:
        if isinstance(task_id, float) and task_id.is_integer():  # as pandas writes a column that has gaps
            task_id = int(task_id)
        # A bare number is no suite's name for a task, and must not be taken for one.
        name = digest(goal, start)[:12] if task_id in (None, "") else str(task_id)
        task = Task(f"{NUMBERED}{name}" if task_id in (None, "") or name.isdecimal() else name, goal.strip(), "log")
        source = "" if outcome else PRESUMED
        episode = Episode(
            task, start, tuple(steps), "failure", feedback=lesson, messages=messages, outcome_source=source
        )
        self.found.episodes.append(with_outcome(episode, outcome or StatedOutcome(False, 0.0)))

    def _keep_tasks_apart(self, first: int, file: str) -> None:
        """Files often number their tasks alike, so an id names one task in two files only if they share its text."""
        episodes = self.found.episodes[first:]
        goals = defaultdict[str, set[str]](set)
        for episode in episodes:
            goals[episode.task.id].add(episode.task.goal)
        ids = {}
        for task_id, its_goals in goals.items():
            known = self._goals_by_id[task_id]
            new_id = f"{task_id}{OF_FILE}{file}" if known else task_id
            ids[task_id] = next((each for each, others in known.items() if its_goals & others), new_id)
            known.setdefault(ids[task_id], set()).update(its_goals)
        self.found.episodes[first:] = [replace(e, task=replace(e.task, id=ids[e.task.id])) for e in episodes]
