"""Starting a training run: rank 0 builds and checks everything before anything is paid for, and the others wait."""

import logging
from dataclasses import asdict
from functools import partial
from pathlib import Path

from mempi.bank.bank import load_bank
from mempi.bank.leaks import load_checked_bank
from mempi.errors import require, require_extra
from mempi.rollout.scheduler import Scheduler
from mempi.runtime.distributed.launch import run_on_ranks
from mempi.runtime.distributed.sharded_rollout import across_ranks, play_shard
from mempi.runtime.distributed.world import World
from mempi.runtime.live_view import LiveView
from mempi.runtime.metrics import NoMetrics
from mempi.runtime.run_folder import STAGES, TRAINING_FILES, USAGE, lock_folder
from mempi.runtime.time_report import timekeeping
from mempi.utils.spending import SpendingMeter
from mempi_configs.builders.ledgers import open_ledgers
from mempi_configs.builders.rollouts import open_scheduler, with_agent
from mempi_configs.devices import check_gpus, device_choices, log_devices
from mempi_configs.fingerprints import sources_of, unnamed_sources
from mempi_configs.fresh import without_caches
from mempi_configs.keys import world_key
from mempi_configs.plugins import build, build_callable
from mempi_configs.run_names import folder_for
from mempi_configs.schema import TrainConfig
from mempi_eval.memories import MemorySet, build_memories
from mempi_train.engines.process_group import ProcessGroup
from mempi_train.extending import point_to_shorter_run
from mempi_train.pipeline import run_stages, stages_of
from mempi_train.planning.planner import Planner
from mempi_train.planning.shares import compared_names, needs_collection
from mempi_train.preflight import (
    check_default_env,
    check_endpoints,
    check_goals_fit,
    check_guide_loads,
    check_training,
    warn_of_idle_ranks,
)
from mempi_train.rl.allowance import StageTwoPlan
from mempi_train.rl.hint_warnings import HintWarnings
from mempi_train.run_artifacts import RunArtifacts
from mempi_train.stages.collect import explored_tasks
from mempi_train.stages.distill import distill_on_rank
from mempi_train.stages.distill_search import Recipe
from mempi_train.stages.reinforce import reinforce
from mempi_train.stored_work import Admission, StoredWork, is_of_comparison

log = logging.getLogger(__name__)


def run_training(config: TrainConfig) -> Path:
    """Does whatever the run's folder does not already hold, and returns that folder."""
    if config.distributed.strategy != "ddp":
        require_extra("deepspeed", "deepspeed")
    check_gpus(config)
    return Path(run_on_ranks(config.distributed, partial(_main, config), partial(_worker, config)))


def _main(config: TrainConfig, world: World) -> str:
    """Rank 0 builds and checks everything before any episode is paid for, then runs the stages."""
    meter = SpendingMeter(**asdict(config.spending))
    with timekeeping(), open_scheduler(config, _splits(config), meter, world.rollout_ranks) as scheduler:
        world.meter = meter
        check_training(config)
        warn_of_idle_ranks(config, world.size)
        sources = sources_of(config, scheduler.suite)
        folder = folder_for(config, scheduler.suite.name, _in_folder_name(config, sources))
        stored = StoredWork(config, folder, sources)
        if not stored.shares_stages:
            config, scheduler = _afresh(config, folder, scheduler, meter)
        world.dispatch("open", is_fresh=not stored.shares_stages)  # only now, so that the tasks are screened once
        if config.fresh or not (folder / "guide").exists():
            check_goals_fit(config, scheduler)
        hinter = build("hinter", config.hinter, meter=meter)
        require(hasattr(hinter, "write"), f"{config.hinter['_target_']} is not a hinter: it has no write method")
        callbacks = [build_callable(f"callbacks.{name}", node) for name, node in config.callbacks.items()]
        eval_agent = "eval_agent" if config.eval_agent else "agent"
        schedulers = _schedulers(config, scheduler, meter)
        eval_scheduler = across_ranks(schedulers[eval_agent], world, eval_agent)
        own_bank = load_checked_bank(Path(config.bank), scheduler) if config.bank else None
        memories = build_memories(config, compared_names(config), folder, eval_scheduler.rollout, meter, sources)
        memories.notes += check_default_env(config, scheduler, own_bank, folder)
        tracker = build("logger", config.logger, sweep_job=config.sweep_job)
        log_devices(device_choices(config), world.size)

        with lock_folder(folder, TRAINING_FILES):
            log.info("run folder: %s", folder)
            admission = stored.admit(scheduler.suite)
            point_to_shorter_run(config, folder)
            meter.keep_in(folder / USAGE)
            worlds = [(schedulers[agent], world_key(config, admission.sources, agent)) for agent in schedulers]
            open_ledgers(folder, worlds, admission.tasks, meter, world)
            planner = _planner(config, folder, across_ranks(scheduler, world), memories)
            _plan(config, planner, stored, admission)

            process_group = ProcessGroup(world, config.distributed)
            view = LiveView(stages_of(config), meter)
            callbacks += [view, HintWarnings()]
            run = RunArtifacts(
                config,
                folder,
                scheduler,
                hinter,
                admission.sources,
                admission.tasks,
                stored,
                planner,
                process_group,
                tracker,
                callbacks,
            )
            check_guide_loads(run)
            check_endpoints(run, stored, meter)
            with tracker.tracking(folder, asdict(config), "train"), view:
                if config.logs and not stored.keeps_earlier_bank():
                    run.import_logs(meter)
                if own_bank:
                    run.take_hints(own_bank)
                product = run_stages(run, eval_scheduler, memories, meter, view)
            stored.note_finished()
    print(product)
    return str(folder)


def _planner(config: TrainConfig, folder: Path, scheduler: Scheduler, memories: MemorySet) -> Planner:
    collects = needs_collection(config, memories.memories) and bool(explored_tasks(config, scheduler.suite))
    return Planner(config, folder, scheduler, memories.memories, collects)


def _plan(config: TrainConfig, planner: Planner, stored: StoredWork, admission: Admission) -> None:
    """Decides what the command does with its folder and its budget, and writes that down."""
    if config.pilot:
        stored.record(admission, stored.plan, "go on")
        return
    has_more_steps = admission.has_more_steps and not config.stop_after
    comparison_changes = [key for key in admission.changed_options if is_of_comparison(key)]
    plan, action = planner.decide(stored.plan, admission.added_tasks, has_more_steps, comparison_changes)
    stored.record(admission, plan, action)


def _worker(config: TrainConfig, world: World) -> None:
    """Every other rank does the jobs that rank 0 dispatches."""
    jobs = world.jobs()
    _, opening = next(jobs)
    if opening["is_fresh"]:
        config = without_caches(config)
    world.meter = meter = SpendingMeter(**asdict(config.spending))
    process_group = ProcessGroup(world, config.distributed)
    with open_scheduler(config, _splits(config), meter, world.rollout_ranks) as scheduler:
        schedulers = _schedulers(config, scheduler, meter)
        for name, job in jobs:
            match name:
                case "play":
                    play_shard(world, schedulers[job["agent"]], job)
                case "distill":
                    bank = load_bank(Path(job["bank"]))
                    recipe = Recipe(**job["recipe"])
                    distill_on_rank(config, bank, recipe, process_group, Path(job["scratch"]), NoMetrics())
                case "reinforce":
                    folder = Path(job["folder"])
                    open_ledgers(folder, [(scheduler, job["world_key"])], job["tasks"], meter, world)
                    reinforce(config, scheduler, folder, StageTwoPlan(**job["plan"]), NoMetrics(), process_group)
                case "end_training":
                    process_group.close()


def _afresh(
    config: TrainConfig, folder: Path, scheduler: Scheduler, meter: SpendingMeter
) -> tuple[TrainConfig, Scheduler]:
    """The config and the scheduler of a run that takes nothing from the stages and caches that other runs share."""
    unshared = without_caches(config)
    unshared.stage_dir = str(folder / STAGES)
    if unshared.agent != config.agent and scheduler.rollout.has_turns:
        scheduler = with_agent(unshared, scheduler, "agent", meter)
    return unshared, scheduler


def _in_folder_name(config: TrainConfig, sources: dict[str, str]) -> dict[str, str]:
    unnamed = unnamed_sources(config, sources)
    return {key: each for key, each in unnamed.items() if not is_of_comparison(key)}


def _splits(config: TrainConfig) -> list[str]:
    return ["train", "validation", config.split]


def _schedulers(config: TrainConfig, scheduler: Scheduler, meter: SpendingMeter) -> dict[str, Scheduler]:
    """By the config key of their agent."""
    final = {"eval_agent": with_agent(config, scheduler, "eval_agent", meter)} if config.eval_agent else {}
    return {"agent": scheduler, **final}
