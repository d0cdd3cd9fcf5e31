"""From episodes to a bank, for collected ones and logged ones alike."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

from mempi.bank.bank import build_bank, save_bank, trajectory_id
from mempi.bank.secrets import episodes_without_secrets
from mempi.episodes.budget import EpisodeBudget
from mempi.errors import MempiError
from mempi.llm.connection import EndpointError
from mempi.models.freeing import release
from mempi.rollout.episode_json import episode_record
from mempi.runtime.run_folder import BANK, FORMAT
from mempi.runtime.training_record import TRAJECTORIES
from mempi.types import Bank, Entry, Episode, Hinter
from mempi.utils.files import write_jsonl

log = logging.getLogger(__name__)

TASKS_BETWEEN_LOOKS = 4  # at the budget, while a hinter spends from it


def write_hints(episodes: Sequence[Episode], hinter: Hinter, budget: EpisodeBudget) -> Bank:
    """The hinter's bank. One that spends from a capped budget stops before it takes what later work needs."""
    try:
        if not spends_from_cap(hinter):
            return build_bank(episodes, hinter)
        task_ids = list(dict.fromkeys(episode.task.id for episode in episodes))
        bank: list[Entry] = []
        spent_on_the_last = 0.0
        for first in range(0, len(task_ids), TASKS_BETWEEN_LOOKS):
            spare = budget.spare
            if bank and spare <= spent_on_the_last:
                log.warning("the budget lets the hinter read only %d of the %d tasks", first, len(task_ids))
                budget.has_stopped_hinter = True
                break
            some_tasks = task_ids[first : first + TASKS_BETWEEN_LOOKS]
            bank += build_bank([episode for episode in episodes if episode.task.id in some_tasks], hinter)
            spent_on_the_last = spare - budget.spare if math.isfinite(spare) else 0.0
        return bank
    except EndpointError as error:
        raise MempiError(f"the hinter's endpoint failed; all that was paid for is saved. {error}") from error
    finally:
        release(getattr(hinter, "model", None))  # the guide is loaded next


def spends_from_cap(hinter: Hinter) -> bool:
    """Whether its model is an endpoint, in a run that has a cap on tokens or cost."""
    meter = getattr(getattr(hinter, "model", None), "meter", None)
    return bool(meter and meter.is_capped)


def save_stage(folder: Path, episodes: Sequence[Episode], bank: Bank) -> None:
    """Writes the bank, and the trajectories behind it."""
    episodes = episodes_without_secrets(episodes)
    records = ({"format": FORMAT, "id": trajectory_id(episode), **episode_record(episode)} for episode in episodes)
    write_jsonl(folder / TRAJECTORIES, records)
    save_bank(folder / BANK, bank)
    solved = len({episode.task.id for episode in episodes if episode.success})
    log.info("bank: %d hints from %d episodes; %d tasks solved", len(bank), len(episodes), solved)
