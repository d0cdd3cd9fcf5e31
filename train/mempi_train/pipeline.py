"""A training run from start to finish, on rank 0 and on the other ranks: collect, distil, reinforce, compare."""

import logging
import shutil
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path

from mempi.bank.bank import load_bank
from mempi.bank.leaks import load_checked_bank
from mempi.errors import require, require_extra
from mempi.llm.local_model import LocalModel
from mempi.rollout.scheduler import Scheduler
from mempi.runtime.distributed.launch import run_on_ranks
from mempi.runtime.distributed.sharded_rollout import across_ranks, play_shard
from mempi.runtime.distributed.world import World
from mempi.runtime.live_view import LiveView
from mempi.runtime.metrics import METRICS, NoMetrics, log_artifacts
from mempi.runtime.run_folder import BANK, FORMAT, JOURNALS, RESULTS, STAGES, TIMING, TRAINING_FILES, USAGE, lock_folder
from mempi.runtime.time_report import report_time, timekeeping
from mempi.types import Bank
from mempi.utils.files import read_json
from mempi.utils.spending import SpendingMeter
from mempi_configs.builders.rollouts import open_scheduler, with_agent
from mempi_configs.devices import check_gpus, device_choices, log_devices
from mempi_configs.fingerprints import sources_of, unnamed_sources
from mempi_configs.fresh import without_caches
from mempi_configs.plugins import build, build_callable
from mempi_configs.run_names import folder_for
from mempi_configs.schema import TrainConfig
from mempi_eval.comparison import compare, discard_unfinished_work
from mempi_eval.memories import MemorySet, build_memories
from mempi_eval.report.publish import publish
from mempi_eval.tables import print_verdict
from mempi_eval.verdict import verdict_without_comparison
from mempi_train.engines.process_group import ProcessGroup
from mempi_train.extending import point_to_shorter_run
from mempi_train.model_card import write_card
from mempi_train.pilot import run_pilot
from mempi_train.preflight import (
    check_default_env,
    check_endpoints,
    check_goals_fit,
    check_guide_loads,
    check_training,
    warn_of_idle_ranks,
)
from mempi_train.rl.hint_warnings import HintWarnings
from mempi_train.run_artifacts import RunArtifacts
from mempi_train.stages.distill import distill_on_rank
from mempi_train.stages.distill_search import Recipe
from mempi_train.stages.reinforce import reinforce
from mempi_train.stored_work import COMPARISON_KEYS, StoredWork

log = logging.getLogger(__name__)

PIPELINE = ("collecting the bank", "Stage 1: imitation", "Stage 2: reinforcement", "comparing")
COLLECTION, STAGE_ONE, STAGE_TWO, COMPARISON = PIPELINE


def run_training(config: TrainConfig) -> Path:
    """Does whatever the run's folder does not already hold, and returns that folder."""
    if config.distributed.strategy != "ddp":
        require_extra("deepspeed", "deepspeed")
    check_gpus(config)
    return Path(run_on_ranks(config.distributed, partial(_main, config), partial(_worker, config)))


def _run_stages(
    run: RunArtifacts, eval_scheduler: Scheduler, memories: MemorySet, meter: SpendingMeter, view: LiveView
) -> str:
    """The pipeline itself. Returns the line that tells the user where its product is."""
    folder = run.folder
    if run.config.pilot:
        return run_pilot(run, meter)
    if run.config.stop_after == "bank":
        return f"bank of {len(run.collect())} hints: {folder / BANK}"
    was_trained = (folder / "guide").exists()
    was_finished = was_trained and (run.is_compared or not memories.memories) and (folder / TIMING).exists()
    if run.config.stop_after != "distill" and was_trained:
        log.info("the guide is already trained: reusing %s", folder / "guide")
    else:
        bank = run.collect() if run.trains_on_bank else []
        view.begin(STAGE_ONE)
        run.distill(bank)
        if run.config.stop_after == "distill":
            run.end_training()
            return f"Stage 1 guide: {folder / 'distilled'}"
        view.begin(STAGE_TWO)
        run.reinforce()
    run.end_training()
    if memories.memories:
        view.begin(COMPARISON)
        _compare(run, eval_scheduler, memories, meter)
        view.close()
        publish(read_json(folder / RESULTS, FORMAT), folder, run.tracker, folder / METRICS)
    else:
        view.close()
        if (folder / RESULTS).exists():
            log.info("no comparison was asked for; the earlier one stays in %s", folder / RESULTS)
        else:
            print_verdict(verdict_without_comparison(folder))
    shutil.rmtree(folder / JOURNALS, ignore_errors=True)
    write_card(folder / "guide", folder / "guide")
    log_artifacts(run.tracker, folder / BANK, folder / "guide")
    if not was_finished:  # or the times of the real work would be lost
        report_time(folder, run.tracker)
    return f"guide: {folder / 'guide'}"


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
        eval_scheduler = across_ranks(_schedulers(config, scheduler, meter)[eval_agent], world, eval_agent)
        own_bank = load_checked_bank(Path(config.bank), scheduler) if config.bank else None
        has_stage_one = config.distill.enabled or config.guide.checkpoint
        names = [name for name in config.compared if name != "distilled" or has_stage_one]
        memories = build_memories(config, names, folder, eval_scheduler.rollout, meter, sources)
        memories.notes += check_default_env(config, scheduler, own_bank, folder)
        tracker = build("logger", config.logger, sweep_job=config.sweep_job)
        log_devices(device_choices(config), world.size)

        with lock_folder(folder, TRAINING_FILES):
            log.info("run folder: %s", folder)
            pinned = stored.admit()
            point_to_shorter_run(config, folder)
            meter.keep_in(folder / USAGE)
            process_group = ProcessGroup(world, config.distributed)
            view = LiveView(_stages_of(config), meter)
            callbacks += [view, HintWarnings()]
            run = RunArtifacts(config, folder, scheduler, hinter, pinned, process_group, tracker, callbacks)
            check_guide_loads(run)
            check_endpoints(run, stored, meter)
            if not config.pilot:  # which times its episodes
                scheduler.outcomes.keep_in(run.journals / "outcomes-0")
            with tracker.tracking(folder, asdict(config), "train"), view:
                if config.logs and not stored.keeps_earlier_bank():
                    run.import_logs(meter)
                if own_bank:
                    run.adopt_bank(own_bank)
                product = _run_stages(run, eval_scheduler, memories, meter, view)
            stored.note_finished()
    print(product)
    return str(folder)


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
                    journals = Path(job["journals"])
                    reinforce(config, scheduler, folder, job["use_bank"], journals, NoMetrics(), process_group)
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


def _stages_of(config: TrainConfig) -> tuple[str, ...]:
    if config.pilot:
        return ("pilot",)
    return PIPELINE[: {"bank": 1, "distill": 2}.get(config.stop_after or "", len(PIPELINE))]


def _in_folder_name(config: TrainConfig, sources: dict[str, str]) -> dict[str, str]:
    unnamed = unnamed_sources(config, sources)
    return {key: each for key, each in unnamed.items() if key.split(".")[0] not in COMPARISON_KEYS}


def _splits(config: TrainConfig) -> list[str]:
    return ["train", "validation", config.split]


def _schedulers(config: TrainConfig, scheduler: Scheduler, meter: SpendingMeter) -> dict[str, Scheduler]:
    """By the config key of their agent."""
    final = {"eval_agent": with_agent(config, scheduler, "eval_agent", meter)} if config.eval_agent else {}
    return {"agent": scheduler, **final}


def _compare(run: RunArtifacts, scheduler: Scheduler, memories: MemorySet, meter: SpendingMeter) -> None:
    config = run.config
    folder = run.folder

    @cache
    def bank() -> Bank:
        collected = run.collect()
        _free_training_agent(run)  # it may only now have played
        return collected

    if run.is_compared:
        log.info("reusing the comparison in %s", folder / RESULTS)
    else:
        _free_training_agent(run)
        compare(scheduler, memories, config.split, bank, config.tokenizer, folder, meter, config.compare)
        discard_unfinished_work(folder)


def _free_training_agent(run: RunArtifacts) -> None:
    """Its local model is not needed in a comparison that has another agent."""
    model = run.scheduler.rollout.language_model
    if run.config.eval_agent and isinstance(model, LocalModel):
        model.close()
