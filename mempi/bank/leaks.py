"""Keeping validation and test tasks out of a bank."""

import logging
from collections.abc import Collection, Iterator
from pathlib import Path

from mempi.bank.bank import load_bank
from mempi.bank.readers.logs import OF_FILE, Experience
from mempi.errors import require
from mempi.rollout.scheduler import Scheduler
from mempi.rollout.subset import every_task
from mempi.types import Bank

log = logging.getLogger(__name__)

HELD_OUT = ("validation", "test")

Named = tuple[str, str, str]  # a task's id, goal and observation


def load_checked_bank(path: Path, scheduler: Scheduler, logs: str | None = None) -> Bank:
    """Loads a bank, and refuses one that holds a validation or test task. `logs` is where it was made from."""
    bank = load_bank(path)
    tasks = {(entry.task_id, entry.task, entry.observation) for entry in bank}
    advice = "use training tasks only" + (", or leave the others out with collect.held_out=drop" if logs else "")
    for split in HELD_OUT:
        leaked = [held_out_id for _, held_out_id in _leaks(tasks, split, scheduler)]
        require(
            not leaked, f"{logs or path} holds hints for {split} tasks, such as {min(leaked, default=None)}; {advice}"
        )
    return bank


def without_held_out(found: Experience, scheduler: Scheduler) -> Experience:
    """What the logs hold, without the episodes and hints of validation and test tasks."""
    of_episodes = [(each.task.id, each.task.goal, each.observation) for each in found.episodes]
    of_hints = [(each.task_id, each.task, each.observation) for each in found.hints]
    leaked = {task for split in HELD_OUT for task, _ in _leaks({*of_episodes, *of_hints}, split, scheduler)}
    leaked_ids = {task_id for task_id, _, _ in leaked}  # tries at one task may word it differently
    kept = Experience(
        [episode for episode in found.episodes if episode.task.id not in leaked_ids],
        [hint for hint, task in zip(found.hints, of_hints, strict=True) if task not in leaked],
    )
    require(kept.episodes or kept.hints, "the logs hold only validation and test tasks; give logs of training tasks")
    log.info(
        "dropped %d episodes and %d written hints of validation and test tasks",
        len(found.episodes) - len(kept.episodes),
        len(found.hints) - len(kept.hints),
    )
    return kept


def _leaks(tasks: Collection[Named], split: str, scheduler: Scheduler) -> Iterator[tuple[Named, str]]:
    """The tasks in the split, with their ids there. They match by id, or by text if the id is not the suite's."""
    known = set(every_task(scheduler.suite, "all"))
    held_out = set(every_task(scheduler.suite, split))
    unnamed = [task for task in tasks if task[0] not in known]
    yield from ((task, task[0]) for task in tasks if task[0] in held_out)
    yield from ((task, name) for task in unnamed if (name := task[0].rpartition(OF_FILE)[0]) in held_out)
    by_text = {}
    for context in scheduler.contexts(scheduler.suite.task_ids(split)) if unnamed else ():
        for observation in (context.observation.strip(), ""):
            by_text[context.task.goal.strip(), observation] = context.task.id
    yield from ((task, by_text[task[1:]]) for task in unnamed if task[1:] in by_text)
