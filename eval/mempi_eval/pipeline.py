"""An evaluation run from start to finish, on rank 0 and on the other ranks."""

import logging
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

from mempi.bank.corrupting import corrupt
from mempi.bank.leaks import load_checked_bank
from mempi.errors import MempiError, require
from mempi.rollout.scheduler import Scheduler
from mempi.runtime.distributed.launch import run_on_ranks
from mempi.runtime.distributed.sharded_rollout import across_ranks, play_shard
from mempi.runtime.distributed.world import World
from mempi.runtime.live_view import LiveView
from mempi.runtime.metrics import METRICS, Tracker, log_artifacts
from mempi.runtime.run_folder import (
    BANK,
    EVALUATION_FILES,
    FORMAT,
    MERGE_FILES,
    SOURCES,
    STAGES,
    UNFINISHED,
    USAGE,
    keep_table,
    lock_folder,
    record_run,
    refuse_other_settings,
)
from mempi.runtime.time_report import report_time, timekeeping
from mempi.types import Bank
from mempi.utils.files import write_json
from mempi.utils.spending import SpendingMeter
from mempi_configs.builders.ledgers import open_ledgers, task_keys
from mempi_configs.builders.rollouts import open_scheduler
from mempi_configs.devices import check_gpus, device_choices, log_devices
from mempi_configs.endpoints import check_endpoint, endpoints_in
from mempi_configs.fingerprints import sources_of, unnamed_sources
from mempi_configs.fresh import without_caches
from mempi_configs.keys import changed_options
from mempi_configs.plugins import build
from mempi_configs.run_names import folder_for
from mempi_configs.schema import EvalConfig
from mempi_eval.comparison import compare, failed_memories
from mempi_eval.episode_needs import episodes_to_test
from mempi_eval.measurement import Measurement
from mempi_eval.memories import MemorySet, build_memories
from mempi_eval.merging import find_runs, merge_runs
from mempi_eval.report.publish import publish
from mempi_eval.run_world import in_runs_world, world_notes
from mempi_eval.seen_tasks import refuse_seen_tasks

log = logging.getLogger(__name__)


def run_evaluation(config: EvalConfig) -> Path:
    """Compares the memories, and returns the run's folder."""
    config = in_runs_world(config)
    if config.fresh:
        config = without_caches(config)
    check_gpus(config)
    return Path(run_on_ranks(config.distributed, partial(_main, config), partial(_worker, config)))


def run_merge(config: EvalConfig) -> Path:
    """Puts finished runs in one table, and returns its folder."""
    tracker: Tracker = build("logger", config.logger)
    folder = folder_for(config, "merged")
    runs = find_runs(config.merge, folder)
    options = asdict(config)
    with _taking_over(folder, options, MERGE_FILES), tracker.tracking(folder, options, "merge"):
        results = merge_runs(runs, folder, config.compare.baselines)
        record_run(folder, options)
        publish(results, folder, tracker)
    return folder


def _main(config: EvalConfig, world: World) -> str:
    run = Path(config.run) if config.run else None
    require(run is None or run.is_dir(), f"run={run} is not a folder")
    bank_file = Path(config.bank) if config.bank else run / BANK if run else None
    meter = SpendingMeter(**asdict(config.spending))
    tracker = build("logger", config.logger, sweep_job=config.sweep_job)
    with timekeeping(), open_scheduler(config, [config.split], meter, world.rollout_ranks) as local:
        world.meter = meter
        world.dispatch("open")  # only now, so that the tasks are screened once
        scheduler = across_ranks(local, world)

        @cache
        def bank() -> Bank:
            if not bank_file:
                raise MempiError("a bank is needed: give bank=<a file of hints>, or run=<a training run's folder>")
            return corrupt(load_checked_bank(bank_file, scheduler), config.corrupt_bank, config.seed)

        sources = sources_of(config, scheduler.suite)
        folder = folder_for(config, f"eval-{scheduler.suite.name}", unnamed_sources(config, sources))
        if config.fresh:
            config = copy(config)
            config.stage_dir = str(folder / UNFINISHED / STAGES)
        memories = build_memories(config, config.compared, run, scheduler.rollout, meter, sources)
        refuse_seen_tasks(config, memories, scheduler)
        memories.notes += world_notes(config, sources)
        log_devices(device_choices(config), world.size)
        options = asdict(config)
        with _taking_over(folder, options, EVALUATION_FILES), tracker.tracking(folder, options, "comparison"):
            meter.keep_in(folder / USAGE)
            measurement = Measurement(folder, config, sources)
            if measurement.is_new:
                shutil.rmtree(folder / UNFINISHED, ignore_errors=True)
            open_ledgers(folder, [(local, measurement.world_key)], task_keys(local.suite, sources), meter, world)
            _check_budget(config, scheduler, memories)
            measurement.begin()
            _check_endpoints(config, meter)
            with LiveView(["comparing"], meter):
                rules = config.compare
                results = compare(scheduler, memories, config.split, bank, config.tokenizer, folder, meter, rules)
            record_run(folder, options)
            write_json(folder / SOURCES, {"format": FORMAT, "sources": sources})
            publish(results, folder, tracker, run / METRICS if run else None)
            log_artifacts(tracker, bank_file, run / "guide" if run else None)
            if not failed_memories(folder):
                measurement.finish()
                shutil.rmtree(folder / UNFINISHED, ignore_errors=True)
            report_time(folder, tracker)
    return str(folder)


@contextmanager
def _taking_over(folder: Path, options: dict[str, Any], writes: Collection[str]) -> Iterator[None]:
    """An earlier evaluation's table is kept in `earlier/`. A training run has other keys, and is refused."""
    with lock_folder(folder, writes):
        foreign = [key for key in changed_options(folder, options) if key.split(".")[0] not in options]
        refuse_other_settings(folder, foreign)
        keep_table(folder)
        yield


def _check_budget(config: EvalConfig, scheduler: Scheduler, memories: MemorySet) -> None:
    """Refuses a budget of episodes that cannot pay for the test tasks of the memories that are new to the folder."""
    cap = config.spending.max_episodes
    tasks = len(scheduler.suite.task_ids(config.split))
    new_memories = memories.memories.keys() - scheduler.table.memories_compared()
    needed = scheduler.table.size + sum(episodes_to_test(config.compare, name, tasks) for name in new_memories)
    require(
        cap is None or needed <= cap,
        f"spending.max_episodes={cap} is too small for this comparison. Give at least {needed}, "
        f"or fewer memories, or a lower max_tasks.{config.split}",
    )


def _check_endpoints(config: EvalConfig, meter: SpendingMeter) -> None:
    """All but the agent's, which is the first to be asked anyway."""
    memory = {name: config.memory[name] for name in config.compared}
    for label, node in endpoints_in({"llm": config.llm, "env": config.env, "mix": config.mix, "memory": memory}):
        check_endpoint(label, node, meter)


def _worker(config: EvalConfig, world: World) -> None:
    jobs = world.jobs()
    next(jobs)  # "open"
    world.meter = meter = SpendingMeter(**asdict(config.spending))
    with open_scheduler(config, [config.split], meter, world.rollout_ranks) as scheduler:
        for _, job in jobs:
            play_shard(world, scheduler, job)
