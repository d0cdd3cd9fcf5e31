"""The tasks on which an export's decision is fitted, and the others on which it is checked."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from mempi.bank.bank import load_bank
from mempi.episodes.records import COMPARISON
from mempi.runtime.run_episodes import read_episodes
from mempi.runtime.run_folder import BANK, CONFIG
from mempi.runtime.training_record import TRAJECTORIES
from mempi.utils.files import json_object
from mempi.utils.seeding import digest
from mempi_eval.episodes import EPISODES

TaskText = tuple[str, str]  # a task's goal, and its first observation

MAX_FITTED = 512
MAX_CHECKED = 256
HELD_OUT_EVERY = 3


@dataclass(frozen=True)
class ExportTasks:
    """No task is in both lists. `origin` says, for the model card, what the checked ones are."""

    fitted: list[TaskText]
    checked: list[TaskText]
    origin: str


def find_tasks(run: Path | None, bank: Path | None) -> ExportTasks:
    """The run's training and validation tasks, and its test tasks, or else a third of the former.

    The tasks of `bank` join the former.
    """
    banks = [path for path in (bank, run / BANK if run and (run / BANK).is_file() else None) if path]
    training = [(entry.task, entry.observation) for path in banks for entry in load_bank(path)]
    tested: list[TaskText] = []
    if run:
        training += [*_played_in(run / TRAJECTORIES), *_played_before_comparison(run)]
        tested += _played_in(run / EPISODES)
    training = _shuffled(training)
    unseen = _shuffled(set(tested) - set(training))
    if training and unseen:
        return ExportTasks(training[:MAX_FITTED], unseen[:MAX_CHECKED], "the tasks of its run's comparison")
    pool = training or unseen
    fitted = [task for number, task in enumerate(pool, 1) if number % HELD_OUT_EVERY]
    held_out = pool[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]
    origin = "training tasks that were held out from the fold"
    return ExportTasks(fitted[:MAX_FITTED], held_out[:MAX_CHECKED], origin)


def _played_before_comparison(run: Path) -> Iterator[TaskText]:
    rows = read_episodes(run, borrowed=True) if (run / CONFIG).is_file() else []
    one_for_each_task = {row.task_id: row for row in rows if row.purpose != COMPARISON and not row.fault_kind}
    for row in one_for_each_task.values():
        episode = row.episode
        yield episode.task.goal, episode.observation


def _played_in(episodes: Path) -> Iterator[TaskText]:
    if not episodes.is_file():
        return
    with episodes.open("rb") as file:
        for record in filter(None, map(json_object, file)):
            task = record.get("task")
            if isinstance(task, dict) and task.get("goal"):
                yield task["goal"], record.get("observation", "")


def _shuffled(tasks: Iterable[TaskText]) -> list[TaskText]:
    """Each task once, in an order that is the same every time."""
    return sorted(set(tasks), key=digest)
