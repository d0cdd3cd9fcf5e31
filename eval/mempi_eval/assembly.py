"""Turns a config into a runner, memories and a checked bank."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from mempi.bank.bank import Bank, load_bank
from mempi.errors import require
from mempi.rollout.runner import Runner
from mempi.seeding import digest
from mempi.types import Memory, Suite
from mempi_configs.plugins import build
from mempi_configs.schema import RunConfig


class Subset:
    """A suite cut down to a fixed sample of each split."""

    def __init__(self, whole: Suite, limits: dict[str, int | None]) -> None:
        self.whole, self._limits = whole, limits
        self.name, self.deterministic, self.make_env = whole.name, whole.deterministic, whole.make_env

    def task_ids(self, split: str) -> list[str]:
        if split == "all" and any(self._limits.values()):
            return [task_id for part in self._limits for task_id in self.task_ids(part)]
        ids, limit = self.whole.task_ids(split), self._limits.get(split)
        return sorted(ids, key=digest)[:limit] if limit else ids

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)


def make_runner(config: RunConfig, splits: list[str]) -> Runner:
    suite = Subset(build("env", config.env), asdict(config.max_tasks))
    for split in splits:
        require(suite.task_ids(split), f"the {split} split of {suite.name} has no tasks")
    return Runner(suite, build("agent", config.agent, suite=suite), config.seed, **asdict(config.rollout))


def make_memories(config: RunConfig, names: list[str], run: Path | None) -> dict[str, Memory]:
    return {name: build(f"memory.{name}", config.memory[name], run=run, seed=config.seed) for name in names}


def open_bank(path: Path, runner: Runner) -> Bank:
    """Refuses a bank that holds a held-out task: by its id, or by its text where an entry has no id."""
    bank, whole = load_bank(path), getattr(runner.suite, "whole", runner.suite)
    for split in ("validation", "test"):
        held_out = set(whole.task_ids(split))
        leaked = [entry.task_id for entry in bank if entry.task_id in held_out]
        if unnamed := {(entry.task, entry.observation) for entry in bank if not entry.task_id}:
            for context in runner.contexts(runner.suite.task_ids(split)):
                goal = context.task.goal.strip()
                leaked += [context.task.id] if {(goal, context.observation.strip()), (goal, "")} & unnamed else []
        require(
            not leaked,
            f"{path} holds hints for {split} tasks, such as {min(leaked, default=None)}; use training tasks only",
        )
    return bank
