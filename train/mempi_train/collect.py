"""Stage 0: play the training tasks and turn the trajectories into a bank."""

import logging
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from mempi.agents.checks import ReferenceAgent
from mempi.bank.bank import build_bank, save_bank, trajectory_id
from mempi.bank.collect import explore
from mempi.errors import require
from mempi.files import write_jsonl
from mempi.rollout.runner import Request, Runner
from mempi_configs.plugins import build
from mempi_configs.schema import TrainConfig
from mempi_eval.results import FORMAT
from mempi_eval.run_folder import BANK, identity
from mempi_train.stages import shared_stage

log = logging.getLogger(__name__)

TRAJECTORIES = "trajectories.jsonl"


def collect(config: TrainConfig, runner: Runner) -> Path:
    """The folder with the bank and the trajectories behind it."""
    tasks, settings = runner.suite.task_ids("train"), config.collect

    def make(folder: Path) -> None:
        log.info("collecting trajectories on %d training tasks", len(tasks))
        if settings.source == "explore":
            episodes = explore(runner, tasks, settings.tries, settings.temperature, config.seed)
        else:
            limits = asdict(config.rollout) | {"max_steps": None}  # the agent's step limit must not cut a solution
            with closing(Runner(runner.suite, ReferenceAgent(runner.suite), config.seed, **limits)) as solver:
                episodes = solver.play([Request(task_id) for task_id in tasks], "playing solutions")
        bank = build_bank(episodes, build("hinter", config.hinter))
        require(bank, f"{len(episodes)} episodes gave no hints; raise collect.tries, or use collect.source=reference")
        write_jsonl(folder / TRAJECTORIES, ({"format": FORMAT, "id": trajectory_id(e), **asdict(e)} for e in episodes))
        save_bank(folder / BANK, bank)
        solved = len({episode.task.id for episode in episodes if episode.success})
        log.info("bank: %d hints from %d episodes; %d tasks solved", len(bank), len(episodes), solved)

    inputs = identity({key: asdict(config)[key] for key in ("env", "agent", "hinter", "collect", "rollout", "seed")})
    return shared_stage(config.stage_dir, "bank", [inputs, tasks], make)
