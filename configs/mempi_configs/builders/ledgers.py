"""Connects a run's schedulers to its folder's episode table and to its budget."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path

from mempi.episodes.budget import EpisodeBudget
from mempi.episodes.keys import Replicates, World
from mempi.episodes.records import COMPARISON, Work
from mempi.episodes.table import EpisodeTable
from mempi.rollout.scheduler import Scheduler
from mempi.rollout.suite import BaseSuite
from mempi.runtime.distributed import world as ranks
from mempi.runtime.migrate_episodes import Migration, has_no_table
from mempi.runtime.run_folder import CONFIG, EPISODE_TABLE, JOURNALS, read_config
from mempi.types import SPLITS, Request
from mempi.utils.files import atomic
from mempi.utils.hooks import provides
from mempi.utils.spending import SpendingMeter

log = logging.getLogger(__name__)


def task_keys(suite: BaseSuite, sources: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """By split and id, what changes when the task does. A suite that cannot tell has one key for all its tasks."""
    whole = sources.get("env.tasks", "")
    key_of = suite.task_fingerprint if provides(suite, "task_fingerprint") else lambda _: whole
    return {split: {task_id: key_of(task_id) for task_id in suite.task_ids(split)} for split in SPLITS[:3]}


def world_of(key: str, tasks: Mapping[str, Mapping[str, str]]) -> World:
    """`tasks` is what `task_keys` gave."""
    return World(key, {task_id: task_key for split in tasks.values() for task_id, task_key in split.items()})


def open_ledgers(
    folder: Path,
    schedulers: list[tuple[Scheduler, str]],
    tasks: Mapping[str, Mapping[str, str]],
    meter: SpendingMeter,
    world: ranks.World,
) -> None:
    """Gives the schedulers, each with its world key, one table and one budget. The first is the one that trains."""
    split_of = {task_id: split for split, task_ids in tasks.items() for task_id in task_ids}
    if has_no_table(folder):
        _migrate(folder, schedulers, tasks, split_of)
    (folder / EPISODE_TABLE).mkdir(exist_ok=True)
    table = EpisodeTable(folder / EPISODE_TABLE, world.rank, split_of)
    budget = EpisodeBudget(meter, table, world.store)
    for scheduler, world_key in schedulers:
        scheduler.ledger.keep_in(table, world_of(world_key, tasks), budget)


def _migrate(
    folder: Path,
    schedulers: list[tuple[Scheduler, str]],
    tasks: Mapping[str, Mapping[str, str]],
    split_of: Mapping[str, str],
) -> None:
    """Gives a run of an earlier release its table, under the keys by which this run will look for episodes."""

    def key_of(work: Work, request: Request, asking: int) -> str:
        scheduler, world_key = schedulers[-1] if work.purpose == COMPARISON else schedulers[0]
        return Replicates(world_of(world_key, tasks), work).key(request, scheduler.rollout, asking=asking)

    with atomic(folder / EPISODE_TABLE) as draft:
        table = EpisodeTable(draft, split_of=split_of)
        if "algo" in read_config(folder / CONFIG):
            log.info(
                "an earlier release began the run in %s; what is left of it goes on under today's algorithm", folder
            )
            Migration(folder, table, len(tasks["validation"]), schedulers[0][1], key_of).run()
        else:  # an evaluation may have had another agent, so its episodes are kept but never reused
            Migration(folder, table).run()
    shutil.rmtree(folder / JOURNALS, ignore_errors=True)
