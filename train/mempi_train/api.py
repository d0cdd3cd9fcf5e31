"""`train`: a training run from Python. The `mempi-train` command calls it too."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mempi import (
    Agent,
    GroupAdvantage,
    Hinter,
    Memory,
    Reward,
    Rollout,
    RolloutFunction,
    StepCallback,
    Suite,
    TokenAdvantage,
)
from mempi.errors import require
from mempi.runtime.process import borrowed_process
from mempi.runtime.run_folder import CONFIG
from mempi_configs.arguments import config_of_call
from mempi_configs.schema import TrainConfig
from mempi_eval.api import EvaluationResult

if TYPE_CHECKING:
    from mempi import Guide
    from mempi_train.algorithms.base import Algorithm
    from mempi_train.rl.proposers import Proposer
    from mempi_train.rl.task_sampler import TaskSampler


@dataclass
class TrainingResult(EvaluationResult):
    """A finished run. Its exported guide is in `folder / "guide"`."""

    device: str = "auto"
    dtype: str = "auto"

    @cached_property
    def guide(self) -> "Guide":
        """The exported guide, loaded on first use. With `stop_after=distill` it is Stage 1's."""
        from mempi import Guide

        found = [self.folder / name for name in ("guide", "distilled") if (self.folder / name).is_dir()]
        require(found, f"the run in {self.folder} has trained no guide")
        return Guide.from_pretrained(found[0], self.device, self.dtype)


def train(
    run: RolloutFunction | None = None,
    tasks: Any = None,
    *,
    output_dir: str | Path | None = None,
    overrides: Sequence[str] = (),
    config: TrainConfig | None = None,
    logs: str | Path | Iterable[Any] | None = None,
    env: Suite | Rollout | None = None,
    agent: Agent | None = None,
    hinter: Hinter | None = None,
    reward: Reward | None = None,
    advantage: GroupAdvantage | TokenAdvantage | None = None,
    algorithm: "Algorithm | None" = None,
    task_sampler: "TaskSampler | None" = None,
    proposers: "Mapping[str, Proposer] | None" = None,
    memories: Mapping[str, Memory] | None = None,
    callbacks: Sequence[StepCallback] = (),
) -> TrainingResult:
    """Collects a bank, runs both stages, exports the guide, and compares it with the baselines on the test tasks.

    Args:
        run: Your agent, as `run(task, hint)`, sync or async. Without it, `env` and `agent` play.
        tasks: For `run`: a list, which is split by a hash of each id; a mapping from `train`, `validation` and `test`
            to lists; or a file. An item is a `Task`, a mapping with its fields, or a string, which is a goal.
        output_dir: Where everything is written. An interrupted run goes on from what is there.
        overrides: The command line's options, such as `["algo.steps=50"]`. They win over `config`.
        config: The same options, typed.
        logs: Past episodes to build the bank from: a file, a folder, or records such as a file would hold.
        env: A suite for the Gymnasium loop, or a rollout of your own.
        agent: The agent in the Gymnasium loop.
        hinter: Writes the bank's hints from the collected episodes.
        reward: What a branch earns in Stage 2.
        advantage: How the algorithm compares rewards.
        algorithm: Stage 2's branches, advantages, loss and saved state.
        task_sampler: Draws each of Stage 2's steps its tasks.
        proposers: By name. Each may add hints to a group after it has been played.
        memories: Your own, by name. They are compared beside the default ones, unless `overrides` lists the memories.
        callbacks: Each is called as `callback(stage, step, metrics)` after every step.
    """
    plugins = {
        "env": env,
        "agent": agent,
        "hinter": hinter,
        "algo.reward": reward,
        "algo.advantage": advantage,
        "algo": algorithm,
        "algo.task_sampler": task_sampler,
        **{f"algo.proposers.{name}": proposer for name, proposer in (proposers or {}).items()},
        **{f"callbacks.passed_{number}": callback for number, callback in enumerate(callbacks)},
    }
    with borrowed_process():
        checked = config_of_call("train", run, tasks, output_dir, overrides, config, memories, plugins, logs)
        # Slow to import, so only once the config has been checked.
        if (start := checked.guide.checkpoint) and Path(start, CONFIG).is_file():
            from mempi_train.rl.checkpoints import guide_in

            checked = copy(checked)
            checked.guide = replace(checked.guide, checkpoint=str(guide_in(Path(start))))
        if checked.dry_run:
            from mempi_train.dry_run import dry_run

            dry_run(checked)
            return TrainingResult(Path(checked.output_dir or "outputs").absolute())
        from mempi_train.launching import run_training

        return TrainingResult(run_training(checked).absolute(), checked.guide.device, checked.guide.dtype)
