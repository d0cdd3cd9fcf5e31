"""Refuses to score a guide, or a loaded memory, on tasks that it was trained on."""

from collections.abc import Iterator
from pathlib import Path

from mempi.bank.bank import load_bank
from mempi.bank.task_matching import Described, tasks_in_split
from mempi.episodes.records import COLLECTION, FITTING, SEARCH, TRAINING, TRUNK, VALIDATIONS
from mempi.errors import require
from mempi.rollout.scheduler import Scheduler
from mempi.runtime.run_episodes import read_episodes
from mempi.runtime.run_folder import BANK, CONFIG, read_config
from mempi.runtime.training_record import TRAJECTORIES
from mempi.utils.files import json_object
from mempi.utils.secrets import hide_secrets
from mempi_configs.schema import EvalConfig
from mempi_eval.evaluator import FITTED, LEARNED
from mempi_eval.memories import MemorySet

HELD_OUT = ("validation", "test")
LEARNING = (COLLECTION, TRUNK, TRAINING, SEARCH, FITTING)


def refuse_seen_tasks(config: EvalConfig, compared: MemorySet, scheduler: Scheduler) -> None:
    """Stops before anything is played if a held-out split has a task that a compared memory has learned from.

    That happens when tasks are split anew after training.
    """
    if config.split not in HELD_OUT:
        return
    for folder in _folders_learned_from(config, compared):
        seen = _in_split(set(_tasks_learned_from(folder, config.split)), config.split, scheduler)
        require(
            not seen,
            f"{folder} was trained on {len(seen)} of these {config.split} tasks, such as {min(seen, default=None)}. "
            "Give the tasks with the splits that they had in training, or train again on the new split",
        )


def _folders_learned_from(config: EvalConfig, compared: MemorySet) -> list[Path]:
    """The runs behind the guides, and behind the memories that are loaded."""
    guides = [getattr(memory, "starts_from", None) for memory in compared.memories.values()]
    folders = [guide.parent for guide in guides if guide]
    if config.compare.fitted:
        fitted = Path(config.compare.fitted)
        comparison = fitted.parent if fitted.name in (FITTED, LEARNED) else fitted
        folders.append(comparison)
        if (comparison / CONFIG).is_file() and (run := read_config(comparison / CONFIG).get("run")):
            folders.append(Path(run))
    return [folder for folder in dict.fromkeys(folders) if (folder / CONFIG).is_file()]


def _tasks_learned_from(run: Path, split: str) -> Iterator[Described]:
    """Those of its bank, of its logs or its collection, and of the episodes that it trained or chose a guide on."""
    purposes = {*LEARNING, *(VALIDATIONS if split == "test" else ())}
    rows = [row for row in read_episodes(run, borrowed=True) if row.purpose in purposes and row.split != split]
    for row in {row.task_id: row for row in rows}.values():  # one episode tells a task's text
        played = row.episode
        yield Described(played.task.id, played.task.goal, played.observation)
    if (run / BANK).is_file():
        yield from (Described(entry.task_id, entry.task, entry.observation) for entry in load_bank(run / BANK))
    if (run / TRAJECTORIES).is_file():
        with (run / TRAJECTORIES).open("rb") as lines:
            for episode in filter(None, map(json_object, lines)):
                yield Described(episode["task"]["id"], episode["task"]["goal"], episode.get("observation", ""))


def _in_split(seen: set[Described], split: str, scheduler: Scheduler) -> set[str]:
    """The split's tasks that are among `seen`. An id alone proves nothing, as other tasks may have the same numbers."""
    matches = tasks_in_split(seen, split, scheduler)
    played = set(scheduler.suite.task_ids(split))
    starts = scheduler.contexts(sorted(played.intersection(matches.values())))
    goals = {start.task.id: hide_secrets(start.task.goal).strip() for start in starts}
    return {
        task_id
        for task, task_id in matches.items()
        if task_id in goals and (task.id != task_id or goals[task_id] in hide_secrets(task.goal))
    }
