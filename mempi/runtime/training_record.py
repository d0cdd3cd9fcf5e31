"""What a training run's folder records: the episodes that each stage paid for, and the step that was exported."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mempi.bank.bank import of_kind
from mempi.episodes.cost import Cost
from mempi.episodes.records import COLLECTION, SEARCH, STAGE_ONE_SEARCH, STAGE_TWO, TRAINING, TRUNK, VALIDATION
from mempi.episodes.table import EpisodeTable
from mempi.errors import MempiError
from mempi.runtime.metrics import METRICS, MetricsLog
from mempi.runtime.run_episodes import table_of
from mempi.runtime.run_folder import CONFIG, FORMAT, read_config
from mempi.types import Bank
from mempi.utils.files import checksum, read_json

STAGE_ONE = "distilled"
EXPORTED = "guide"
TRAJECTORIES = "trajectories.jsonl"
PARTS = {"bank": [COLLECTION], "stage 1": [STAGE_ONE_SEARCH], "stage 2": list(STAGE_TWO)}


@dataclass(frozen=True)
class TrainingRecord:
    """A training run's folder and its config. The other files are read when asked for, as the run may be under way."""

    folder: Path
    config: Mapping[str, Any]

    @classmethod
    def read(cls, folder: Path | None) -> "TrainingRecord | None":
        """None unless the folder is that of a training run."""
        if folder is None or not (folder / CONFIG).is_file():
            return None
        config = read_config(folder / CONFIG)
        return cls(folder, config) if {"algo", "distill", "guide"} <= config.keys() else None

    @property
    def has_stage_one(self) -> bool:
        """Whether Stage 2 starts from a trained guide."""
        return bool(self.config["distill"]["enabled"] or self.config["guide"]["checkpoint"])

    @property
    def steps(self) -> int:
        """Of Stage 2."""
        return int(self.config["algo"]["steps"])

    @property
    def trains_on_bank(self) -> bool:
        """False where there is no bank, or one was collected for the baselines alone."""
        if self.config.get("bank") or self.config.get("logs"):
            return True
        replays = self.steps and self.config["algo"]["imitation_weight"]
        return bool(self.config["distill"]["enabled"] or replays) and not self.config["guide"]["checkpoint"]

    def costs(self, validation_tasks: int) -> dict[str, Cost]:
        """What the bank, Stage 1's search and Stage 2 have read or played, by the run's table.

        Of a Stage 2 that is unfinished, it is the most that it will play. The size of the validation split serves
        only for that, and for the first release's runs.
        """
        costs = table_of(self.folder, validation_tasks).charges(PARTS)
        if self.steps and not (self.folder / EXPORTED).is_dir():
            algo = self.config["algo"]
            planned = self.steps * algo["tasks_per_step"] * algo["group_size"]
            costs["stage 2"] = Cost(planned + validation_tasks * (self.validations + 2), None, estimated=True)
        return costs

    @property
    def validations(self) -> int:
        """How many of Stage 2's steps are validated, besides step 0."""
        lines = [line for line in MetricsLog(self.folder / METRICS).read() if line["stage"] == "validation"]
        if len(lines) > 1 and (self.folder / EXPORTED).is_dir():  # a budget may have decided how many steps it took
            return len(lines) - 1
        return int(-(-self.steps // self.config["algo"]["validate_every"]))

    def exported_step(self) -> int | None:
        """The step of Stage 2 whose guide was exported, or None if none was, or the folder cannot tell."""
        if not (self.folder / EXPORTED).is_dir():
            return None
        if not self.steps:
            return 0
        states = sorted(self.folder.glob("checkpoints/step-*/trainer.json"))
        with suppress(IndexError, KeyError, MempiError):  # the checkpoints may have been deleted since, or damaged
            return int(read_json(states[-1], FORMAT)["best_step"])
        exported = _weights(self.folder / EXPORTED)
        return 0 if exported and exported == _weights(self.folder / STAGE_ONE) else None


def chosen_lessons(run_folder: Path, bank: Bank) -> Bank:
    """The part of the bank that the run's Stage 1 guide was taught, which is the part that later training replays."""
    for line in MetricsLog(run_folder / METRICS).read():
        if line["stage"] == STAGE_ONE_SEARCH and line["chosen"]:
            return of_kind(bank, line["hint_kind"])
    record = TrainingRecord.read(run_folder)
    return of_kind(bank, record.config["distill"].get("hint_kind") if record else None)


def episodes_paid(table: EpisodeTable, step: int, last_search: int) -> int:
    """What the guide of that step has cost, with its validation. In a pipeline its `last_search` is an earlier step."""
    before_stage_two = table.played([COLLECTION, STAGE_ONE_SEARCH])
    steps = table.played([TRUNK, TRAINING, VALIDATION], range(step + 1))
    return before_stage_two.episodes + steps.episodes + table.played([SEARCH], range(last_search + 1)).episodes


def _weights(guide: Path) -> list[str]:
    """Checksums of the weights that write the hints, which leaves out the decision head."""
    return [checksum(path) for path in sorted(guide.glob("*model*.safetensors"))]
