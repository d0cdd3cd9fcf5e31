"""Turns a config into a runner and a checked bank."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path

from mempi.bank.bank import Bank, load_bank
from mempi.errors import require
from mempi.rollout.scheduler import Runner
from mempi.utils.spending import Meter
from mempi_configs.plugins import bind, build
from mempi_configs.schema import RunConfig
from mempi_eval.suites import every_task, open_suite


@contextmanager
def open_runner(config: RunConfig, splits: Sequence[str], meter: Meter, ranks: int = 1) -> Iterator[Runner]:
    bind("agent", config.agent, meter=meter)  # a mistyped option is found before any task is screened
    with open_suite(config, splits, ranks, meter) as suite:
        agent = build("agent", config.agent, suite=suite, meter=meter)
        require(hasattr(agent, "act"), f"{config.agent['_target_']} is not an agent: it has no act method")
        with closing(Runner(suite, agent, config.seed, **asdict(config.rollout))) as runner:
            yield runner


def open_bank(path: Path, runner: Runner) -> Bank:
    """Refuses a bank that holds a held-out task: by its id, or by its text where the id is not one of the suite's."""
    bank = load_bank(path)
    known = set(every_task(runner.suite, "all"))
    unnamed = {(entry.task, entry.observation) for entry in bank if entry.task_id not in known}
    for split in ("validation", "test"):
        held_out = set(every_task(runner.suite, split))
        leaked = [entry.task_id for entry in bank if entry.task_id in held_out]
        for context in runner.contexts(runner.suite.task_ids(split)) if unnamed else ():
            goal = context.task.goal.strip()
            leaked += [context.task.id] if {(goal, context.observation.strip()), (goal, "")} & unnamed else []
        require(
            not leaked,
            f"{path} holds hints for {split} tasks, such as {min(leaked, default=None)}; use training tasks only",
        )
    return bank
