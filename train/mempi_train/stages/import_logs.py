"""Before Stage 1: turn the episodes in a user's logs into a bank."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple
from pathlib import Path

from mempi.bank.judging import judged
from mempi.bank.leaks import without_held_out
from mempi.errors import MempiError, require
from mempi.formats.logs.log_fields import FieldMapping
from mempi.formats.logs.log_outcomes import AUTO
from mempi.formats.logs.logs import Experience, read_logs
from mempi.llm.connection import EndpointError
from mempi.rollout.episode_json import episode_record
from mempi.rollout.scheduler import Scheduler
from mempi.runtime.stage_cache import shared_stage
from mempi.types import Episode, Hinter
from mempi.utils.seeding import digest
from mempi.utils.spending import SpendingMeter
from mempi_configs.keys import bank_key, identity
from mempi_configs.plugins import Passed, build
from mempi_configs.schema import CollectConfig, TrainConfig
from mempi_train.stages.collect_diagnosis import explain_empty_log_bank
from mempi_train.stages.hint_writing import save_stage, spends_from_cap, write_hints

log = logging.getLogger(__name__)


def logged_experience(config: TrainConfig) -> Experience:
    """What `config.logs` holds, read as `config.collect` says."""
    options = config.collect
    # The reader trusts these two only if the user has set them.
    success_reward = options.success_reward if _is_set(config, "success_reward") else None
    unlabelled = options.unlabelled if _is_set(config, "unlabelled") else AUTO
    mapping = FieldMapping(options.preset, asdict(options.fields), options.read_as)
    logs = config.logs.value if isinstance(config.logs, Passed) else Path(config.logs or "")
    return read_logs(logs, success_reward, None if options.judge else unlabelled, mapping, options.task_pattern)


def _is_set(config: TrainConfig, option: str) -> bool:
    return config.gives(f"collect.{option}") or getattr(config.collect, option) != getattr(CollectConfig, option)


def import_logs(
    config: TrainConfig, scheduler: Scheduler, hinter: Hinter, sources: Mapping[str, str], meter: SpendingMeter
) -> Path:
    """Returns the shared stage's folder, with the bank of `config.logs` and the trajectories behind it."""
    options = config.collect
    logged = logged_experience(config)
    log.info("%s: %s", config.logs, logged.summary())
    if options.held_out == "drop":
        logged = without_held_out(logged, scheduler)
    material: list[object] = [list(map(asdict, logged.hints)), list(map(episode_record, logged.episodes))]
    if spends_from_cap(hinter):
        material.append(astuple(config.spending))

    def replies_file(name: str, model: object) -> Path:
        """Replies are keyed by their requests, so one file serves whatever is corrected in the logs."""
        return Path(config.stage_dir, f".{name}-{digest(identity({name: model}), config.logs)[:12]}")

    def make(folder: Path) -> None:
        with meter.journal.kept_in(replies_file("labels", options.judge), keep=True):
            episodes = _labelled(logged.episodes, options, meter)
        with meter.journal.kept_in(replies_file("hints", config.hinter), keep=True):
            bank = [*logged.hints, *write_hints(episodes, hinter, scheduler.ledger.budget)]
        if not bank:
            replies_file("hints", config.hinter).unlink(missing_ok=True)
        require(bank or config.explores, explain_empty_log_bank(episodes, hinter, config.logs or ""))
        save_stage(folder, episodes, bank)

    return shared_stage(config.stage_dir, "bank", bank_key(config, sources, logged=material), make)


def _labelled(episodes: Sequence[Episode], options: CollectConfig, meter: SpendingMeter) -> Sequence[Episode]:
    if not options.judge:
        return episodes
    judge = build("collect.judge", options.judge, meter=meter)
    require(hasattr(judge, "complete"), "collect.judge must be a language model: +endpoint@collect.judge=openai")
    try:
        return judged(episodes, judge, options.success_reward)
    except EndpointError as error:
        raise MempiError(f"the judge's endpoint failed; all that was paid for is saved. {error}") from error
