"""Stage 0: turn trajectories, played now or read from logs, into a bank."""

import logging
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

from mempi.agents.checks import ReferenceAgent
from mempi.agents.endpoint import EndpointError
from mempi.bank.bank import Bank, Hinter, build_bank, save_bank, trajectory_id
from mempi.bank.collect import explore
from mempi.bank.logs import read_logs
from mempi.errors import MempiError, require
from mempi.rollout.gym.live_episode import Request
from mempi.rollout.mixture import route
from mempi.rollout.scheduler import Runner
from mempi.runtime.stage_cache import shared_stage
from mempi.types import Episode
from mempi.utils.files import write_jsonl
from mempi.utils.seeding import digest
from mempi_configs.schema import TrainConfig
from mempi_eval.identity import identity
from mempi_eval.results import FORMAT
from mempi_eval.run_folder import BANK

log = logging.getLogger(__name__)

TRAJECTORIES = "trajectories.jsonl"
SHAPED_BY = ("env", "mix", "agent", "hinter", "collect", "rollout", "seed")
STAGE_TWO_ONLY = re.compile(r"(env|mix\.[^.]+)\.weight")


def collect(config: TrainConfig, runner: Runner, hinter: Hinter) -> Path:
    """The folder with the bank and the trajectories behind it."""
    tasks = runner.suite.task_ids("train")
    options = identity({key: asdict(config)[key] for key in SHAPED_BY})
    options = {key: value for key, value in options.items() if not STAGE_TWO_ONLY.fullmatch(key)}
    inputs = [options, tasks, config.guide.prompt.screenshot]

    def make(folder: Path) -> None:
        log.info("collecting trajectories on %d training tasks", len(tasks))
        with runner.journaled(Path(config.stage_dir, f".episodes-{digest(inputs)[:12]}")):
            episodes = _play(config, runner, tasks)
            bank = _hints(episodes, hinter)
        if episodes and all(episode.fault for episode in episodes):
            raise MempiError(f"all {len(episodes)} episodes were faults; the last: {episodes[-1].feedback}")
        require(bank, f"{len(episodes)} episodes gave no hints; raise collect.tries, or use hinter=llm or logs=")
        if config.guide.prompt.screenshot:
            shots = {start.task.id: start.screenshot for start in runner.contexts([entry.task_id for entry in bank])}
            bank = [replace(entry, screenshot=shots.get(entry.task_id)) for entry in bank]
        _save(folder, episodes, bank)

    return shared_stage(config.stage_dir, "bank", inputs, make)


def import_logs(config: TrainConfig, hinter: Hinter) -> Path:
    found = read_logs(Path(config.logs or ""), config.collect.success_reward, config.collect.unlabelled)

    def make(folder: Path) -> None:
        bank = [*found.hints, *_hints(found.episodes, hinter)]
        require(
            bank,
            f"no episode in {config.logs} succeeded, so there is nothing to quote; hinter=llm learns from failures",
        )
        _save(folder, found.episodes, bank)

    return shared_stage(config.stage_dir, "bank", [asdict(found), identity(config.hinter)], make)


def _play(config: TrainConfig, runner: Runner, tasks: Sequence[str]) -> list[Episode]:
    settings = config.collect

    def replayed(task_id: str) -> bool:
        part, _ = route(runner.suite, task_id)
        source = settings.source or part.collect_source
        return source == "reference" or (source == "auto" and hasattr(part, "solution"))

    episodes = explore(runner, [t for t in tasks if not replayed(t)], settings.tries, settings.temperature, config.seed)
    if requests := [Request(task_id) for task_id in tasks if replayed(task_id)]:
        limits = asdict(replace(config.rollout, max_steps=None))  # the agent's step limit must not cut a solution
        with closing(Runner(runner.suite, ReferenceAgent(runner.suite), config.seed, **limits)) as solver:
            episodes += solver.play(requests, "playing solutions")
    return episodes


def _hints(episodes: Sequence[Episode], hinter: Hinter) -> Bank:
    try:
        return build_bank(episodes, hinter)
    except EndpointError as error:
        raise MempiError(f"the hinter's endpoint failed; the episodes are saved. {error}") from error


def _save(folder: Path, episodes: Sequence[Episode], bank: Bank) -> None:
    write_jsonl(folder / TRAJECTORIES, ({"format": FORMAT, "id": trajectory_id(e), **asdict(e)} for e in episodes))
    save_bank(folder / BANK, bank)
    solved = len({episode.task.id for episode in episodes if episode.success})
    log.info("bank: %d hints from %d episodes; %d tasks solved", len(bank), len(episodes), solved)
