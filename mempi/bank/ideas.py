"""Hints without a task. The user does not know where they work, so each is a candidate for every task."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from mempi.bank.bank import HINT_NAMES, TASK_NAMES, entries_of
from mempi.errors import require
from mempi.formats.tables.rows import NoHeaderError, Records
from mempi.formats.tables.tables import read_records
from mempi.types import Bank, Context, Entry

log = logging.getLogger(__name__)

IDEA = "idea"  # the kind of such a hint, once it has been dealt to a task
MAX_IDEAS = 200  # the critic weighs every one on every task
TASKS_FOR_AN_IDEA = 8  # in Stage 1
BOOKKEEPING = {"", "id", "format", "hinter", "hint_kind"}  # columns that cannot be a task under another name


class GivenHints(NamedTuple):
    """A bank apart from how its ideas were dealt, which changes with the training tasks."""

    with_tasks: Bank
    ideas: set[str]


def as_given(bank: Bank) -> GivenHints:
    """Takes the ideas back from the tasks that they were dealt to."""
    with_tasks = [entry for entry in bank if entry.hint_kind != IDEA]
    return GivenHints(with_tasks, {entry.hint for entry in bank if entry.hint_kind == IDEA})


def load_given_bank(path: Path) -> Bank:
    """The user's `bank=`. Unlike in `load_bank`, an entry's task may be empty."""
    bank: list[Entry] = []
    for place, record in _records(path):
        where = f"{path}, {place}"
        others = sorted(record.keys() - {*HINT_NAMES, *BOOKKEEPING})
        is_a_conversation = "messages" in record  # which `entries_of` explains
        require(
            not others or record.keys() & set(TASK_NAMES) or is_a_conversation,
            f"{where}: there is no task. Name its column task. For hints that may suit any task, "
            f"leave the task empty, or take away the other columns ({', '.join(others[:5])})",
        )
        bank += entries_of(where, record, path.parent, needs_task=False)
    require(bank, f"{path} holds no hints")
    ideas = {entry.hint for entry in bank if not entry.task}
    require(len(ideas) <= MAX_IDEAS, f"{path} has {len(ideas):,} hints without a task; the limit is {MAX_IDEAS}")
    return bank


def _records(path: Path) -> Records:
    try:
        return read_records(path, (TASK_NAMES, HINT_NAMES))
    except NoHeaderError as without_both:
        try:
            return read_records(path, (HINT_NAMES,))
        except NoHeaderError:
            raise without_both from None


def with_ideas_dealt(bank: Bank, training_tasks: Callable[[int], Sequence[Context]]) -> Bank:
    """The bank, with its hints without a task dealt out in turn to the training tasks.

    So Stage 1 learns to write every one of them, and the baselines have the same ones to choose from.
    `training_tasks` opens up to that many of them.
    """
    ideas = list({entry.hint: entry for entry in bank if not entry.task}.values())
    if not ideas:
        return bank
    log.info("%d hints have no task, and are candidates for every task", len(ideas))
    starts = training_tasks(TASKS_FOR_AN_IDEA * len(ideas))
    require(starts, "hints without a task need training tasks, and none could be opened")
    pairs = islice(zip(cycle(starts), cycle(ideas)), max(len(starts), len(ideas)))
    dealt = [
        replace(
            idea,
            task=start.task.goal,
            observation=start.observation,
            task_id=start.task.id,
            screenshot=start.screenshot,
            hint_kind=IDEA,
        )
        for start, idea in pairs
    ]
    return [*(entry for entry in bank if entry.task), *dealt]
