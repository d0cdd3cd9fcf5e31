"""`dry_run=true`, which makes every check, loads no weights and estimates the cost and the time."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from mempi.agents.checks import IdleAgent
from mempi.bank.ideas import load_given_bank
from mempi.errors import MempiError, require, require_extra
from mempi.llm.connection import EndpointError
from mempi.models.gpus import usable_gpus
from mempi.rollout.base import Rollout
from mempi.rollout.gym.loop import gym_scheduler
from mempi.rollout.mixture import route
from mempi.rollout.scheduler import Scheduler
from mempi.runtime.run_folder import TRAINING_FILES, run_files
from mempi.types import SPLITS, Context
from mempi.utils.spending import SpendingMeter
from mempi_configs.builders.rollouts import open_scheduler
from mempi_configs.builders.suites import open_suite
from mempi_configs.endpoints import check_endpoint, endpoints_in
from mempi_configs.plugins import bind, build, is_instance, is_own_loop
from mempi_configs.schema import TrainConfig
from mempi_eval.memories import build_memories
from mempi_train import cost_estimates
from mempi_train.log_preview import preview_lines
from mempi_train.planning.shares import (
    compared_names,
    is_of_use,
    least_useful,
    needs_collection,
    needs_of,
    share,
    too_small,
)
from mempi_train.preflight import SAMPLED_TASKS, check_training
from mempi_train.stages.collect import explored_tasks
from mempi_train.stages.import_logs import logged_experience
from mempi_train.wall_time import Pace, wall_time_lines


def dry_run(config: TrainConfig) -> None:
    """Prints each check and the estimates, and raises if a check failed."""
    found: dict[str, Any] = {}
    failed = []
    for name, check in _checks(config, found):
        try:
            print(f"ok       {name}{f': {said}' if (said := check()) else ''}", flush=True)
        except (EndpointError, MempiError, OSError) as error:
            print(f"missing  {name}: {error}", flush=True)
            failed.append(name)
    counts = cost_estimates.episode_counts(config, found.get("tasks"))
    use = cost_estimates.episode_use(config, found.get("start_chars", 0))
    print("\n".join(cost_estimates.lines(config, counts, found.get("budgeted"), use)))
    episodes = found.get("budgeted", sum(counts.values()))
    print("\n".join(wall_time_lines(config, episodes, found.get("pace"), _players(config))))
    require(not failed, f"not ready: {', '.join(failed)}")


def _checks(config: TrainConfig, found: dict[str, Any]) -> Iterator[tuple[str, Callable[[], object]]]:
    def built(label: str, node: dict[str, Any]) -> None:
        if (
            not is_instance(node) and "suite" in bind(label, node, suite=None).keywords
        ):  # it can be built only with its suite
            return
        found[label] = build(label, node, meter=SpendingMeter())

    def memories() -> str:
        stand_in = Rollout()
        stand_in.has_turns = not is_own_loop(config.env)
        stand_in.language_model = getattr(found.get("agent"), "language_model", None)
        found["memories"] = build_memories(config, compared_names(config), Path(), stand_in, SpendingMeter()).memories
        return ", ".join(found["memories"])

    yield "tasks and their environment", lambda: _open_tasks(config, found)
    if config.output_dir:
        yield "output_dir", lambda: run_files(Path(config.output_dir or "")).refuse_clashes(TRAINING_FILES)
    yield "guide", lambda: check_training(config)
    if config.distributed.strategy != "ddp":
        yield "DeepSpeed", lambda: require_extra("deepspeed", "deepspeed")
    if config.bank:
        yield "bank", lambda: f"{len(load_given_bank(Path(config.bank or '')))} hints"
    for label in ("agent", "eval_agent", "hinter", "llm", "logger"):
        if node := getattr(config, label):
            yield label, lambda label=label, node=node: built(label, node)  # type: ignore[misc]
    if config.logs:
        yield "logs", lambda: _preview_logs(config, found.get("hinter"))
    endpoints = {(node["base_url"], node["model"]): (label, node) for label, node in endpoints_in(asdict(config))}
    for (url, model), (label, node) in endpoints.items():
        yield f"endpoint {model} at {url.rpartition('@')[2]}", partial(check_endpoint, label, node)
    yield "memories", memories
    use = cost_estimates.episode_use(config, found.get("start_chars", 0))
    episodes = cost_estimates.episodes_within_caps(config, use)
    if episodes is not None and {"tasks", "memories"} <= found.keys():
        yield "budget", lambda: _plan(config, episodes, found)


def _plan(config: TrainConfig, episodes: int, found: dict[str, Any]) -> str:
    """The plan that a run in an empty folder would make."""
    collects = found["explores"] and needs_collection(config, found["memories"])
    needs = needs_of(config, found["tasks"], found["memories"], collects)
    if not is_of_use(config, needs, episodes):
        raise too_small(config, episodes, least_useful(config, needs), needs.comparison)
    shares = share(config, needs, episodes)
    found["budgeted"] = shares.total
    return f"{episodes:,} episodes: {shares.describe()}"


def _preview_logs(config: TrainConfig, hinter: Any) -> str:
    logged = logged_experience(config)
    return "\n".join([logged.summary(), *preview_lines(logged.episodes, hinter, bool(config.collect.judge))])


def _open_tasks(config: TrainConfig, found: dict[str, Any]) -> str:
    with _without_agent(config) as scheduler:
        found["tasks"] = {split: len(scheduler.suite.task_ids(split)) for split in SPLITS}
        found["explores"] = bool(explored_tasks(config, scheduler.suite))
        starts, found["pace"] = _timed_starts(config, scheduler)
    found["start_chars"] = max(len(start.task.goal) + len(start.observation) for start in starts)
    return "{train} to train on, {validation} for validation, {test} for test".format(**found["tasks"])


def _timed_starts(config: TrainConfig, scheduler: Scheduler) -> tuple[list[Context], Pace]:
    """Starts a few tasks one after another, so that the first alone waits for a worker and for a reset of the sites."""
    tasks = scheduler.suite.task_ids("train")[:SAMPLED_TASKS]
    suite, _ = route(scheduler.suite, tasks[0])
    starts: list[Context] = []
    seconds = []
    reset = 0.0
    for task_id in tasks:
        began = time.monotonic()
        opened = scheduler.contexts([task_id])
        starts += opened
        seconds += [time.monotonic() - began] * len(opened)
        if hasattr(suite, "time_full_reset"):
            reset = suite.time_full_reset()
    require(starts, "no task could be started")
    if config.env.get("reset_command") and not config.env.get("replicas"):
        reset = seconds[0] - min(seconds)
    return starts, Pace(suite.name, min(seconds), reset, getattr(suite, "workers", None))


def _players(config: TrainConfig) -> int:
    """How many ranks will play episodes."""
    options = config.distributed
    ranks = (options.num_processes or usable_gpus() or 1) * options.num_nodes
    return min(options.players or ranks, ranks)


@contextmanager
def _without_agent(config: TrainConfig) -> Iterator[Scheduler]:
    """A scheduler that can open tasks, with no model loaded and no task screened."""
    splits = ["train", "validation", config.split]
    if is_own_loop(config.env):
        with open_scheduler(config, splits, SpendingMeter()) as scheduler:
            yield scheduler
        return
    unscreened = replace(
        config, env={**config.env, "screen": False}, mix={k: {**v, "screen": False} for k, v in config.mix.items()}
    )
    with (
        open_suite(unscreened, splits, _players(config)) as suite,
        closing(gym_scheduler(suite, IdleAgent(), retries=0)) as scheduler,
    ):
        yield scheduler
