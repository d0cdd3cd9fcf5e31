"""How long a run's episodes will take, and whether that fits the job's allocation."""

import math
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from hydra.core.hydra_config import HydraConfig

from mempi_configs.schema import TrainConfig
from mempi_train.cost_estimates import USUAL_STEPS, step_limit

HOUR = 3600
REPLY_SECONDS = 2.0  # an 80-token reply at 40 tokens a second
PAUSE_SECONDS = {"webarena": 1.0, "workarena": 1.0}  # after each action, as their tasks ask


@dataclass(frozen=True)
class Pace:
    """What a dry run has found out about the environment."""

    suite: str
    start_seconds: float  # to start a task in a worker that is already running
    reset_seconds: float = 0.0  # to restore all the sites
    workers: int | None = None  # on each rank; None if the episodes are played in the main process


class Allocation(NamedTuple):
    """The time that the job has, and what says so."""

    seconds: float
    source: str


def wall_time_lines(config: TrainConfig, episodes: int, pace: Pace | None, players: int) -> Iterator[str]:
    """The estimate for `episodes` on `players` ranks, and a warning if it is more than the allocation."""
    has_endpoint = "base_url" in config.agent
    if pace is None:
        yield "wall time: unknown until the tasks can be started"
        return
    if not (has_endpoint or pace.reset_seconds or pace.suite in PAUSE_SECONDS):
        yield "wall time: it depends on this agent's speed, which pilot=true measures"
        return
    most = step_limit(config)
    usual = min(USUAL_STEPS, most)
    seconds, bottleneck = _playing_time(config, episodes, usual, pace, players)
    longest = f", or {duration(_playing_time(config, episodes, most, pace, players)[0])} at {most}" * (most > usual)
    reply = f"a reply is taken to need {REPLY_SECONDS:g} s" if has_endpoint else "the agent's own time is left out"
    reset = f", and a full reset {pace.reset_seconds:.0f} s" if pace.reset_seconds else ""
    yield (
        f"wall time: about {duration(seconds)} at {usual} steps an episode{longest}, without training; "
        f"limited by {bottleneck}. A task's start took {pace.start_seconds:.1f} s{reset}; {reply}"
    )
    if (given := allocation(config)) and seconds > given.seconds:
        yield (
            f"warning: the job cannot finish in its allocation of {duration(given.seconds)} ({given.source}): it needs "
            f"{math.ceil(seconds / given.seconds):,} of them. Raise {bottleneck}, lower algo.steps, compare fewer "
            "memories, or run the same command again each time that it stops"
        )


def allocation(config: TrainConfig) -> Allocation | None:
    """From `dry_run_hours`, or else submitit's options, or else the SLURM job that this process is in."""
    if config.dry_run_hours:
        return Allocation(config.dry_run_hours * HOUR, "dry_run_hours")
    launcher = HydraConfig.get().launcher if HydraConfig.initialized() else {}
    if minutes := launcher.get("timeout_min"):
        requeues = launcher.get("max_num_timeout") or 0
        return Allocation(60 * minutes * (requeues + 1), f"hydra.launcher.timeout_min, with {requeues} requeues")
    if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdecimal():
        return Allocation(max(int(end) - time.time(), 1), "what is left of this SLURM job")
    return None


def duration(seconds: float) -> str:
    """In the largest unit of which there are at least two."""
    for unit, size in (("days", 24 * HOUR), ("hours", HOUR), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}" if seconds >= 10 * size else f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s"


def _playing_time(config: TrainConfig, episodes: int, steps: int, pace: Pace, players: int) -> tuple[float, str]:
    """The seconds if the scarcest resource is never idle, and the option that gives more of it."""
    agent = config.agent
    reply = REPLY_SECONDS if "base_url" in agent else 0.0
    action = config.env.get("settle_seconds", 0) + PAUSE_SECONDS.get(pace.suite, 0)
    playing = pace.start_seconds + steps * (reply + action)
    seconds_an_episode = {}
    if pace.workers:
        needs_replicas = config.env.get("replicas") or (pace.reset_seconds and "replicas" in config.env)
        option = "the number of env.replicas" if needs_replicas else "env.workers"
        seconds_an_episode[option] = (playing + pace.reset_seconds) / pace.workers
    seconds_an_episode["rollout.batch_size"] = playing / config.rollout.batch_size
    if concurrency := agent.get("concurrency"):
        seconds_an_episode["agent.concurrency"] = steps * reply / concurrency
    if rate := agent.get("requests_per_minute"):
        seconds_an_episode["agent.requests_per_minute"] = 60 * steps / rate
    bottleneck = max(seconds_an_episode, key=seconds_an_episode.__getitem__)
    return episodes * seconds_an_episode[bottleneck] / players, bottleneck
