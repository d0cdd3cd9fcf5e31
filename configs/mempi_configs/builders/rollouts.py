"""Turns `env` and `agent` into a scheduler: on the Gymnasium loop, or on a rollout that plays whole episodes."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from copy import copy
from dataclasses import asdict
from typing import Any, cast

from mempi.errors import require
from mempi.rollout.base import Rollout
from mempi.rollout.gym.loop import GymRollout
from mempi.rollout.scheduler import Scheduler
from mempi.rollout.subset import Subset
from mempi.rollout.suite import BaseSuite
from mempi.types import Agent
from mempi.utils.held_data import playing
from mempi.utils.spending import SpendingMeter
from mempi_configs.builders.clusters import open_cluster
from mempi_configs.builders.suites import HOSTING, open_suite, require_tasks
from mempi_configs.plugins import bind, build, is_instance, is_own_loop, takes, takes_by_name, target_of
from mempi_configs.schema import Plugin, RolloutConfig, RunConfig

MORE_TASKS = "; give more tasks, or say which split each belongs to"


def check_own_loop(config: RunConfig, given: Collection[str]) -> None:
    """Refuses the options that only the Gymnasium loop can honour. `given` has the keys that the user set."""
    require(
        "rollout.timeout" not in given or config.rollout.timeout in (None, RolloutConfig.timeout),
        "rollout.timeout limits an agent's turns, and your agent runs its own loop; env.timeout limits its episodes",
    )
    collect = getattr(config, "collect", None)
    needs_turns = {
        "agent": any(key.split(".")[0] == "agent" for key in given),
        "eval_agent": getattr(config, "eval_agent", None),
        "mix": config.mix,
        "rollout.max_steps": config.rollout.max_steps and "rollout.max_steps" in given,
        "rollout.ask_every": config.rollout.ask_every,
        "rollout.ask_after_error": config.rollout.ask_after_error,
        "collect.source=reference": collect and collect.source == "reference",
    }
    refused = [option for option, is_set in needs_turns.items() if is_set]
    require(
        not refused,
        f"{', '.join(refused)}: this needs mempi to run the agent's turns, and your agent runs its own loop. "
        "Leave it out, or use a Gymnasium environment",
    )


@contextmanager
def open_scheduler(
    config: RunConfig, splits: Sequence[str], meter: SpendingMeter, ranks: int = 1
) -> Iterator[Scheduler]:
    """`splits` are those that will be played, and `ranks` says how many processes play them."""
    opened = _own_loop(config, splits, meter) if is_own_loop(config.env) else _gym_loop(config, splits, meter, ranks)
    with playing(), opened as rollout:
        yield _scheduler(config, rollout, meter)


def with_agent(config: RunConfig, scheduler: Scheduler, label: str, meter: SpendingMeter) -> Scheduler:
    """A scheduler on the same environments, for the agent under the config key `label`."""
    assert isinstance(scheduler.rollout, GymRollout)
    agent = _agent(label, getattr(config, label), scheduler.suite, meter)
    return _scheduler(config, scheduler.rollout.with_agent(agent), meter)


def _scheduler(config: RunConfig, rollout: Rollout, meter: SpendingMeter) -> Scheduler:
    return Scheduler(rollout, config.seed, config.rollout.retries, config.rollout.max_fault_share, meter)


@contextmanager
def _own_loop(config: RunConfig, splits: Sequence[str], meter: SpendingMeter) -> Iterator[Rollout]:
    passed = is_instance(config.env)
    target = target_of("env", config.env)
    node = {
        key: value for key, value in config.env.items() if key not in HOSTING or (not passed and takes(target, key))
    }
    require(
        config.rollout.executor != "ray" or (not passed and takes_by_name(target, "cluster")),
        "rollout.executor=ray plays a function, a command or a Gymnasium environment; a Rollout of your own decides "
        "where it plays, so leave the option out",
    )
    with open_cluster(config.rollout) as cluster, ExitStack() as stack:
        on_ray = {"cluster": cluster} if cluster else {}
        whole = build("env", node, run_seed=config.seed, meter=meter, **on_ray)
        if not passed:
            stack.callback(whole.close)
        rollout = copy(whole)  # the caller's own object keeps all its tasks
        rollout.suite = cast(BaseSuite, Subset(whole.suite, asdict(config.max_tasks)))
        require_tasks(rollout.suite, splits, MORE_TASKS)
        yield rollout


@contextmanager
def _gym_loop(config: RunConfig, splits: Sequence[str], meter: SpendingMeter, ranks: int) -> Iterator[Rollout]:
    if not is_instance(config.agent):
        bind("agent", config.agent, meter=meter)  # a mistyped option is found before any task is screened
    options = config.rollout
    with open_suite(config, splits, ranks, meter) as suite:
        rollout = GymRollout(
            suite,
            _agent("agent", config.agent, suite, meter),
            config.seed,
            options.batch_size,
            options.max_steps,
            options.ask_every,
            options.ask_after_error,
            options.timeout,
        )
        with closing(rollout):
            yield rollout


def _agent(label: str, node: Plugin, suite: Any, meter: SpendingMeter) -> Agent:
    agent = build(label, node, suite=suite, meter=meter)
    require(hasattr(agent, "act"), f"{node['_target_']} is not an agent: it has no act method")
    return cast(Agent, agent)
