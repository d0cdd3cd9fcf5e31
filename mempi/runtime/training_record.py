"""What a training run's folder records: the episodes that each stage paid for, and the step that was exported."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mempi.bank.bank import of_kind
from mempi.errors import MempiError
from mempi.runtime.metrics import METRICS, MetricsLog
from mempi.runtime.run_folder import CONFIG, FORMAT, read_config
from mempi.types import Bank
from mempi.utils.files import checksum, json_object, read_json

STAGE_ONE = "distilled"
EXPORTED = "guide"
TRAJECTORIES = "trajectories.jsonl"
STAGE_ONE_SEARCH = "distill_search"  # the stage of its lines in metrics.jsonl
STAGE_TWO_LINES = ("reinforce", "validation")


@dataclass(frozen=True)
class Cost:
    """Episodes of the agent, and the tokens that it read and wrote in them."""

    episodes: int = 0
    tokens: int | None = 0  # None: they were not recorded
    estimated: bool = False  # the episodes are worked out from a config, and were not counted


def total(costs: Iterable[Cost]) -> Cost:
    """Their sum. Its tokens are unknown if those of any part are."""
    parts = list(costs)
    tokens = [part.tokens for part in parts if part.tokens is not None]
    return Cost(
        sum(part.episodes for part in parts),
        sum(tokens) if len(tokens) == len(parts) else None,
        any(part.estimated for part in parts),
    )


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

    def collection(self) -> Cost | None:
        """None where the bank was not collected: it came from a file or from logs."""
        path = self.folder / TRAJECTORIES
        if not path.is_file():
            return None
        with path.open("rb") as file:
            records = (json_object(line) for line in file)
            return total(_episode_cost(record) for record in records if record)

    def stage_one(self) -> Cost:
        """What was played to choose among Stage 1 guides."""
        lines = MetricsLog(self.folder / METRICS).read()
        return total(_line_cost(line) for line in lines if line["stage"] not in STAGE_TWO_LINES and "episodes" in line)

    def stage_two(self, validation_tasks: int) -> Cost:
        """Its steps and its validations. `validation_tasks` serves only for those that did not count their episodes."""
        algo = self.config["algo"]
        planned = {"reinforce": algo["tasks_per_step"] * algo["group_size"], "validation": 2 * validation_tasks}
        lines = [line for line in MetricsLog(self.folder / METRICS).read() if line["stage"] in STAGE_TWO_LINES]
        if self.steps and not (lines and (self.folder / EXPORTED).is_dir()):  # of an unfinished run, all it will play
            lines = [{"stage": "reinforce"}] * self.steps + [{"stage": "validation"}] * (self.validations + 1)
        return total(
            _line_cost(line) if "episodes" in line else Cost(planned[line["stage"]], None, estimated=True)
            for line in lines
        )

    @property
    def validations(self) -> int:
        """How many of Stage 2's steps are validated, besides step 0."""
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


def _episode_cost(record: Mapping[str, Any]) -> Cost:
    counts = [step.get("tokens") for step in record.get("steps", ())]
    return Cost(1, None if None in counts else sum(counts) + record.get("reported_tokens", 0))


def _line_cost(line: Mapping[str, Any]) -> Cost:
    tokens = line.get("agent_tokens")
    return Cost(round(line["episodes"]), None if tokens is None else round(tokens))


def _weights(guide: Path) -> list[str]:
    """Checksums of the weights that write the hints, which leaves out the decision head."""
    return [checksum(path) for path in sorted(guide.glob("*model*.safetensors"))]
