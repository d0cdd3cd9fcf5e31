"""Tells which of a suite's tasks a logged episode or a bank's entry is about, by its id and by its text."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from mempi.formats.logs.logs import NUMBERED, OF_FILE
from mempi.rollout.scheduler import Scheduler
from mempi.rollout.subset import every_task
from mempi.types import Context
from mempi.utils.secrets import hide_secrets

MIN_QUOTED_WORDS = 4  # a shorter goal stands in other requests by chance
_WORD = re.compile(r"\w+|[^\w\s]")


class Described(NamedTuple):
    """A task as a log or a bank has it."""

    id: str
    goal: str
    observation: str


def tasks_in_split(tasks: Collection[Described], split: str, scheduler: Scheduler) -> dict[Described, str]:
    """Those of the tasks that belong to the split, each with its id there."""
    in_split = set(every_task(scheduler.suite, split))
    twins = getattr(scheduler.suite, "twins", {})
    suite_ids = _suite_ids(tasks, scheduler)
    originals = {task: twins.get(suite_id, suite_id) for task, suite_id in suite_ids.items()}
    matches = {task: original for task, original in originals.items() if original in in_split}
    for task in tasks:
        for stated_id in in_split.intersection([task.id, task.id.rpartition(OF_FILE)[0]]):
            matches[task] = stated_id
    unnamed = [task for task in tasks if task not in suite_ids and task not in matches]
    return matches | _matched_by_text(unnamed, split, scheduler) if unnamed else matches


def _suite_ids(tasks: Collection[Described], scheduler: Scheduler) -> dict[Described, str]:
    """The tasks whose id is the suite's. Any file may number its rows, so a number counts only with the task's goal."""
    known = set(every_task(scheduler.suite, "all"))
    suite_ids = {}
    numbered = {}
    for task in tasks:
        number = task.id.partition(OF_FILE)[0].removeprefix(NUMBERED)
        is_costly_to_open = task.id in known and scheduler.rollout.has_turns
        if number.isdecimal() and number in known and not is_costly_to_open:
            numbered[task] = number
        elif task.id in known:
            suite_ids[task] = task.id
    goals = {start.task.id: _spaced(start.task.goal) for start in scheduler.contexts(sorted(set(numbered.values())))}
    for task, number in numbered.items():
        if number in goals and goals[number] in _spaced(f"{task.goal}\n{task.observation}"):
            suite_ids[task] = number
    return suite_ids


def _matched_by_text(tasks: Sequence[Described], split: str, scheduler: Scheduler) -> dict[Described, str]:
    """Those that have the very text of one of the split's tasks, or quote it within a longer prompt."""
    starts = scheduler.contexts(scheduler.suite.task_ids(split))
    by_text = {
        (_spaced(start.task.goal), _spaced(observation)): start.task.id
        for start in starts
        for observation in (start.observation, "")
    }
    texts = {task: (_spaced(task.goal), _spaced(task.observation)) for task in tasks}
    matches = {task: by_text[text] for task, text in texts.items() if text in by_text}
    quoting = _longest_quotes([task for task in tasks if task not in matches], starts)
    if quoting:  # a held-out goal may be a mere part of the training task that the prompt quotes
        training = _longest_quotes(quoting, scheduler.contexts(every_task(scheduler.suite, "train")))
        for task, (length, task_id) in quoting.items():
            if task not in training or training[task][0] < length:
                matches[task] = task_id
    return matches


def _longest_quotes(tasks: Iterable[Described], starts: Sequence[Context]) -> dict[Described, tuple[int, str]]:
    """For each task whose text holds the goal and the observation of a start: the longest such, by length and id."""
    by_opening = defaultdict[tuple[str, ...], list[tuple[str, str, str]]](list)
    for start in starts:
        goal = _spaced(start.task.goal)
        by_opening[tuple(goal.split()[:MIN_QUOTED_WORDS])].append((goal, _spaced(start.observation), start.task.id))
    longest = {}
    for task in tasks:
        text = _spaced(f"{task.goal}\n{task.observation}")
        words = text.split()
        openings = set(zip(*(words[skipped:] for skipped in range(MIN_QUOTED_WORDS)), strict=False))
        quotes = [
            (len(goal) + len(observation), task_id)
            for opening in openings & by_opening.keys()
            for goal, observation, task_id in by_opening[opening]
            if goal in text and observation in text
        ]
        if quotes:
            longest[task] = max(quotes)
    return longest


def _spaced(text: str) -> str:
    """The text as a bank holds it, with one space around each word and mark, so that `in` finds only whole words."""
    return " ".join(["", *_WORD.findall(hide_secrets(text)), ""])
