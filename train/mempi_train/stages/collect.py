"""Before Stage 1: turn trajectories, played now or read from logs, into a bank."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

from mempi.agents.checks import ReferenceAgent
from mempi.bank.bank import build_bank, save_bank, trajectory_id
from mempi.bank.exploration import explore
from mempi.bank.judging import judged
from mempi.bank.leaks import without_held_out
from mempi.bank.readers.log_fields import FieldMapping
from mempi.bank.readers.logs import AUTO, Experience, read_logs
from mempi.bank.secrets import episodes_without_secrets
from mempi.errors import MempiError, require
from mempi.llm.connection import EndpointError
from mempi.models.freeing import release
from mempi.rollout.episode_json import episode_record
from mempi.rollout.gym.loop import gym_scheduler
from mempi.rollout.mixture import route
from mempi.rollout.scheduler import Scheduler
from mempi.runtime.run_folder import BANK, FORMAT
from mempi.runtime.stage_cache import shared_stage, stage_folder, taking_turns
from mempi.types import Bank, Episode, Hinter, Request
from mempi.utils.files import write_jsonl
from mempi.utils.hooks import provides
from mempi.utils.seeding import digest
from mempi.utils.spending import SpendingMeter
from mempi_configs.keys import bank_key, identity
from mempi_configs.plugins import build
from mempi_configs.schema import CollectConfig, TrainConfig
from mempi_train.stages.collect_diagnosis import (
    advice_to_go_on,
    explain_empty_bank,
    explain_empty_log_bank,
    hinter_cannot_read,
)

log = logging.getLogger(__name__)

TRAJECTORIES = "trajectories.jsonl"
WORLD = ("env", "mix", "agent", "rollout", "seed")
STAGE_TWO_ONLY = re.compile(r"(env|mix\.[^.]+)\.weight")


def is_collected(config: TrainConfig, scheduler: Scheduler, sources: Mapping[str, str]) -> bool:
    """Whether `collect` would find its bank in `stage_dir`."""
    return stage_folder(config.stage_dir, "bank", _bank_inputs(config, scheduler, sources)).exists()


def collect(config: TrainConfig, scheduler: Scheduler, hinter: Hinter, sources: Mapping[str, str]) -> Path:
    """Plays the training tasks. Returns the shared stage's folder, with the bank and the trajectories behind it."""
    tasks = scheduler.suite.task_ids("train")
    screenshots = config.guide.prompt.screenshot
    inputs = _bank_inputs(config, scheduler, sources)

    def make(folder: Path) -> None:
        log.info("collecting trajectories on %d training tasks", len(tasks))
        episodes, bank = play_and_reflect(config, scheduler, tasks, hinter, sources)
        if not bank:
            _hints_journal(config, sources).unlink(missing_ok=True)
            raise MempiError(explain_empty_bank(episodes, hinter))
        if screenshots:
            starts = scheduler.contexts([entry.task_id for entry in bank])
            shots = {start.task.id: start.screenshot for start in starts}
            bank = [replace(entry, screenshot=shots.get(entry.task_id)) for entry in bank]
        _save(folder, episodes, bank)

    stage = shared_stage(config.stage_dir, "bank", inputs, make)
    _hints_journal(config, sources).unlink(missing_ok=True)
    return stage


def play_and_reflect(
    config: TrainConfig, scheduler: Scheduler, tasks: Sequence[str], hinter: Hinter, sources: Mapping[str, str]
) -> tuple[list[Episode], Bank]:
    """The episodes of these tasks, and their hints. A run with another hinter, more tries or more tasks reuses them."""
    played = _played(config, sources)
    with taking_turns(Path(f"{played}-lock"), "collecting episodes"), scheduler.journaled(played, keep=True):
        episodes = _play(config, scheduler, tasks, hinter)
    with scheduler.journaled(_hints_journal(config, sources), keep=True):
        return episodes, _hints(episodes, hinter)


def logged_experience(config: TrainConfig) -> Experience:
    """What `config.logs` holds, read as `config.collect` says."""
    options = config.collect
    # The reader trusts these two only if the user has set them.
    success_reward = options.success_reward if _is_set(config, "success_reward") else None
    unlabelled = options.unlabelled if _is_set(config, "unlabelled") else AUTO
    mapping = FieldMapping(options.preset, asdict(options.fields))
    logs = Path(config.logs or "")
    return read_logs(logs, success_reward, None if options.judge else unlabelled, mapping, options.task_pattern)


def _is_set(config: TrainConfig, option: str) -> bool:
    return config.gives(f"collect.{option}") or getattr(config.collect, option) != getattr(CollectConfig, option)


def import_logs(
    config: TrainConfig, scheduler: Scheduler, hinter: Hinter, sources: Mapping[str, str], meter: SpendingMeter
) -> Path:
    """As `collect`, from the episodes in `config.logs`."""
    options = config.collect
    found = logged_experience(config)
    log.info("%s: %s", config.logs, found.summary())
    if options.held_out == "drop":
        found = without_held_out(found, scheduler)
    content = [list(map(asdict, found.hints)), list(map(episode_record, found.episodes))]
    writer = identity(config.hinter) | _under(sources, ["hinter"])
    labeller = [identity(options.judge), _under(sources, ["collect"]), options.success_reward] if options.judge else []

    def make(folder: Path) -> None:
        # Replies are keyed by their requests, so one journal serves whatever is corrected in the logs.
        with meter.journal.kept_in(Path(config.stage_dir, f".labels-{digest(labeller, config.logs)[:12]}"), keep=True):
            episodes = _labelled(found.episodes, options, meter)
        with meter.journal.kept_in(Path(config.stage_dir, f".hints-{digest(writer, config.logs)[:12]}")):
            bank = [*found.hints, *_hints(episodes, hinter)]
        require(bank, explain_empty_log_bank(episodes, hinter, config.logs or ""))
        _save(folder, episodes, bank)

    return shared_stage(config.stage_dir, "bank", bank_key(config, sources, logged=content), make)


def world_key(config: TrainConfig, sources: Mapping[str, str]) -> str:
    """A hash of all that shapes the episode for a given request."""
    options = _options(config, WORLD, sources)
    return digest({key: value for key, value in options.items() if not key.startswith("rollout.ask_")})[:12]


def _played(config: TrainConfig, sources: Mapping[str, str]) -> Path:
    return Path(config.stage_dir, f".episodes-{world_key(config, sources)}")


def _hints_journal(config: TrainConfig, sources: Mapping[str, str]) -> Path:
    return Path(config.stage_dir, f".hints-{digest(_options(config, (*WORLD, 'hinter'), sources))[:12]}")


def _bank_inputs(config: TrainConfig, scheduler: Scheduler, sources: Mapping[str, str]) -> str:
    return bank_key(config, sources, scheduler.suite.task_ids("train"))


def _options(config: TrainConfig, groups: Sequence[str], sources: Mapping[str, str]) -> dict[str, object]:
    whole = asdict(config)
    options = identity({key: whole[key] for key in groups})
    options = {key: value for key, value in options.items() if not STAGE_TWO_ONLY.fullmatch(key)}
    return options | _under(sources, groups)


def _under(sources: Mapping[str, str], groups: Sequence[str]) -> dict[str, str]:
    return {f"{key}.source": value for key, value in sources.items() if key.split(".")[0] in groups}


def _play(config: TrainConfig, scheduler: Scheduler, tasks: Sequence[str], hinter: Hinter) -> list[Episode]:
    options = config.collect
    suite = scheduler.suite

    def has_reference(task_id: str) -> bool:
        part, _ = route(suite, task_id)
        source = options.source or part.collect_source
        return source == "reference" or (source == "auto" and provides(part, "solution"))

    episodes = []
    tries = []
    explored = [task_id for task_id in tasks if not has_reference(task_id)]
    for one_try in explore(scheduler, explored, options.tries, options.temperature, config.seed):
        episodes += one_try
        tries.append(one_try)
        if hinter_cannot_read(episodes, hinter):
            break
    if advice := advice_to_go_on(tries):
        log.info("%s", advice)
    if requests := [Request(task_id) for task_id in tasks if has_reference(task_id)]:
        # Not the agent's step limit, which must not cut a solution.
        limits = {name: getattr(config.rollout, name) for name in ("batch_size", "retries", "max_fault_share")}
        with closing(gym_scheduler(suite, ReferenceAgent(suite), config.seed, **limits)) as solver:
            episodes += solver.play(requests, "playing solutions")
    return episodes


def _labelled(episodes: Sequence[Episode], options: CollectConfig, meter: SpendingMeter) -> Sequence[Episode]:
    if not options.judge:
        return episodes
    judge = build("collect.judge", options.judge, meter=meter)
    require(hasattr(judge, "complete"), "collect.judge must be a language model: +endpoint@collect.judge=openai")
    try:
        return judged(episodes, judge, options.success_reward)
    except EndpointError as error:
        raise MempiError(f"the judge's endpoint failed; all that was paid for is saved. {error}") from error


def _hints(episodes: Sequence[Episode], hinter: Hinter) -> Bank:
    try:
        return build_bank(episodes, hinter)
    except EndpointError as error:
        raise MempiError(f"the hinter's endpoint failed; all that was paid for is saved. {error}") from error
    finally:
        release(getattr(hinter, "model", None))  # the guide is loaded next


def _save(folder: Path, episodes: Sequence[Episode], bank: Bank) -> None:
    episodes = episodes_without_secrets(episodes)
    records = ({"format": FORMAT, "id": trajectory_id(episode), **episode_record(episode)} for episode in episodes)
    write_jsonl(folder / TRAJECTORIES, records)
    save_bank(folder / BANK, bank)
    solved = len({episode.task.id for episode in episodes if episode.success})
    log.info("bank: %d hints from %d episodes; %d tasks solved", len(bank), len(episodes), solved)
