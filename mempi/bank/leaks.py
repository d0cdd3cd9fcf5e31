"""Keeping validation and test tasks out of a bank."""

import logging
from pathlib import Path

from mempi.bank.ideas import load_given_bank, with_ideas_dealt
from mempi.bank.secrets import start_without_secrets
from mempi.bank.task_matching import Described, tasks_in_split
from mempi.errors import require
from mempi.formats.logs.logs import Experience
from mempi.rollout.scheduler import Scheduler
from mempi.types import Bank, Context
from mempi.utils.seeding import digest

log = logging.getLogger(__name__)

HELD_OUT = ("validation", "test")


def load_checked_bank(path: Path, scheduler: Scheduler, logs: str | None = None) -> Bank:
    """Loads a bank, and refuses one that holds a validation or test task. `logs` is where it was made from."""
    bank = load_given_bank(path)
    tasks = {Described(entry.task_id, entry.task, entry.observation) for entry in bank if entry.task}
    advice = "use training tasks only" + (", or leave the others out with collect.held_out=drop" if logs else "")
    for split in HELD_OUT:
        leaked = tasks_in_split(tasks, split, scheduler).values()
        require(
            not leaked, f"{logs or path} holds hints for {split} tasks, such as {min(leaked, default=None)}; {advice}"
        )

    def training_tasks(count: int) -> list[Context]:
        task_ids = sorted(scheduler.suite.task_ids("train"), key=digest)[:count]
        return list(map(start_without_secrets, scheduler.contexts(task_ids)))

    return with_ideas_dealt(bank, training_tasks)


def without_held_out(found: Experience, scheduler: Scheduler) -> Experience:
    """What the logs hold, without the episodes and hints of validation and test tasks."""
    of_episodes = [Described(episode.task.id, episode.task.goal, episode.observation) for episode in found.episodes]
    of_hints = [Described(entry.task_id, entry.task, entry.observation) for entry in found.hints]
    leaked = {task for split in HELD_OUT for task in tasks_in_split({*of_episodes, *of_hints}, split, scheduler)}
    leaked_ids = {task.id for task in leaked}  # tries at one task may word it differently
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
