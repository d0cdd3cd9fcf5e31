"""A training run from start to finish, on rank 0 and on the other ranks: collect, distil, reinforce, compare."""

import logging
from dataclasses import asdict
from functools import partial
from pathlib import Path

from mempi.bank.bank import load_bank
from mempi.bank.leaks import open_bank
from mempi.errors import require, require_extra
from mempi.rollout.scheduler import Scheduler
from mempi.runtime.distributed.launch import run_on_ranks
from mempi.runtime.distributed.sharded_rollout import across_ranks, play_shard
from mempi.runtime.distributed.world import World
from mempi.runtime.metrics import METRICS, NoMetrics, log_artifacts
from mempi.runtime.run_folder import BANK, FORMAT, RESULTS, USAGE, claim, pin_sources, record_run
from mempi.runtime.time_report import report_time, timekeeping
from mempi.utils.files import read_json
from mempi.utils.spending import Meter
from mempi_configs.builders.rollouts import open_scheduler, with_agent
from mempi_configs.plugins import build, build_callable
from mempi_configs.run_names import folder_for
from mempi_configs.schema import TrainConfig
from mempi_configs.sources import sources_of
from mempi_eval.comparison import compare, discard_drafts
from mempi_eval.memories import MemorySet, build_memories
from mempi_eval.report.publish import publish
from mempi_train.engines.process_group import ProcessGroup
from mempi_train.model_card import write_card
from mempi_train.preflight import check_goals_fit, check_training
from mempi_train.stages.collect import import_logs
from mempi_train.stages.distill import train_guide
from mempi_train.stages.reinforce import reinforce
from mempi_train.training_run import TrainingRun

log = logging.getLogger(__name__)

# These may change in a finished run's folder, and only the comparison is made again.
COMPARISON_KEYS = ("memories", "memory", "split", "tokenizer", "eval_agent", "compare", "llm", "memory_models")


def run_training(config: TrainConfig) -> Path:
    """Does whatever the run's folder does not already hold, and returns that folder."""
    if config.distributed.strategy != "ddp":
        require_extra("deepspeed", "deepspeed")
    return Path(run_on_ranks(config.distributed, partial(_main, config), partial(_worker, config)))


def _main(config: TrainConfig, world: World) -> str:
    meter = Meter(**asdict(config.spending))
    with timekeeping(), open_scheduler(config, _splits(config), meter, world.rollout_ranks) as scheduler:
        world.meter = meter
        world.dispatch("open")  # only now, so that the tasks are screened once

        # Everything is built and checked before any episode is paid for.
        check_training(config)
        check_goals_fit(config, scheduler)
        sources = sources_of(config, scheduler.suite)
        folder = folder_for(config, scheduler.suite.name, {k: v for k, v in sources.items() if _shapes_training(k)})
        hinter = build("hinter", config.hinter, meter=meter)
        require(hasattr(hinter, "write"), f"{config.hinter['_target_']} is not a hinter: it has no write method")
        callbacks = [build_callable(f"callbacks.{name}", node) for name, node in config.callbacks.items()]
        final_agent = "eval_agent" if config.eval_agent else "agent"
        final_scheduler = across_ranks(_schedulers(config, scheduler, meter)[final_agent], world, final_agent)
        own_bank = open_bank(Path(config.bank), scheduler) if config.bank else None
        has_stage_one = config.distill.enabled or config.guide.checkpoint
        names = [name for name in config.compared if name != "distilled" or has_stage_one]
        memories = build_memories(config, names, folder, final_scheduler.rollout, meter, sources)
        tracker = build("logger", config.logger)

        options = asdict(config)
        with claim(folder, options, COMPARISON_KEYS) as changed, tracker.tracking(folder, options, "train"):
            log.info("run folder: %s", folder)
            pinned = pin_sources(folder, {k: v for k, v in sources.items() if _shapes_training(k)}, config.keep_work)
            meter.keep_in(folder / USAGE)
            process_group = ProcessGroup(world, config.distributed)
            run = TrainingRun(config, folder, scheduler, hinter, pinned, process_group, tracker, callbacks)
            if own_bank or config.logs:
                run.adopt_bank(own_bank or open_bank(import_logs(config, hinter, pinned) / BANK, scheduler))
            if changed or not all(map(_shapes_training, sources)):  # a memory passed from Python may have any state
                (folder / RESULTS).unlink(missing_ok=True)
            record_run(folder, options)
            if config.stop_after:
                print(_first_stages(run))
                return str(folder)
            run.make_guide()
            run.end_training()
            if names:
                _compare(run, final_scheduler, memories, meter)
            write_card(folder / "guide", folder / "guide")
            log_artifacts(tracker, folder / BANK, folder / "guide")
            report_time(folder, tracker)
    print(f"guide: {folder / 'guide'}")
    return str(folder)


def _worker(config: TrainConfig, world: World) -> None:
    jobs = world.jobs()
    next(jobs)  # "open"
    world.meter = meter = Meter(**asdict(config.spending))
    process_group = ProcessGroup(world, config.distributed)
    with open_scheduler(config, _splits(config), meter, world.rollout_ranks) as scheduler:
        schedulers = _schedulers(config, scheduler, meter)
        for name, job in jobs:
            match name:
                case "play":
                    play_shard(world, schedulers[job["agent"]].rollout, job["requests"])
                case "distill":
                    train_guide(config, load_bank(Path(job["bank"])), process_group, Path(job["scratch"]), NoMetrics())
                case "reinforce":
                    reinforce(config, scheduler, Path(job["folder"]), job["use_bank"], NoMetrics(), process_group)
                case "end_training":
                    process_group.close()


def _splits(config: TrainConfig) -> list[str]:
    return ["train", "validation", config.split]


def _shapes_training(key: str) -> bool:
    return key.split(".")[0] not in COMPARISON_KEYS


def _schedulers(config: TrainConfig, scheduler: Scheduler, meter: Meter) -> dict[str, Scheduler]:
    """By the config key of their agent."""
    final = {"eval_agent": with_agent(config, scheduler, "eval_agent", meter)} if config.eval_agent else {}
    return {"agent": scheduler, **final}


def _first_stages(run: TrainingRun) -> str:
    if run.config.stop_after == "bank":
        return f"bank of {len(run.bank)} hints: {run.folder / BANK}"
    require(run.config.distill.enabled, "stop_after=distill needs distill.enabled=true")
    run.make_distilled()
    run.end_training()
    return f"Stage 1 guide: {run.folder / 'distilled'}"


def _compare(run: TrainingRun, scheduler: Scheduler, memories: MemorySet, meter: Meter) -> None:
    config = run.config
    folder = run.folder
    if not (folder / RESULTS).exists():
        compare(scheduler, memories, config.split, lambda: run.bank, config.tokenizer, folder, meter, config.compare)
        discard_drafts(folder)
    publish(read_json(folder / RESULTS, FORMAT), folder, run.tracker, folder / METRICS)
