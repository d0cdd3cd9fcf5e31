"""Keeping validation and test tasks out of a bank."""

from pathlib import Path

from mempi.bank.bank import load_bank
from mempi.errors import require
from mempi.rollout.scheduler import Scheduler
from mempi.rollout.subset import every_task
from mempi.types import Bank


def load_checked_bank(path: Path, scheduler: Scheduler) -> Bank:
    """Loads a bank, and refuses one that holds a validation or test task.

    Tasks are matched by id, or by text where the id is not one of the suite's.
    """
    bank = load_bank(path)
    known = set(every_task(scheduler.suite, "all"))
    unnamed = {(entry.task, entry.observation) for entry in bank if entry.task_id not in known}
    for split in ("validation", "test"):
        held_out = set(every_task(scheduler.suite, split))
        leaked = [entry.task_id for entry in bank if entry.task_id in held_out]
        for context in scheduler.contexts(scheduler.suite.task_ids(split)) if unnamed else ():
            goal = context.task.goal.strip()
            leaked += [context.task.id] if {(goal, context.observation.strip()), (goal, "")} & unnamed else []
        require(
            not leaked,
            f"{path} holds hints for {split} tasks, such as {min(leaked, default=None)}; use training tasks only",
        )
    return bank
