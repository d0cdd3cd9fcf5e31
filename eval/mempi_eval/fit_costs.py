"""What a memory cost to fit: the episodes that it played itself, and those behind its bank and its guide."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from mempi.episodes.cost import Cost, total
from mempi.memory.base import BaseMemory
from mempi.runtime.run_folder import FORMAT, RESULTS
from mempi.runtime.training_record import EXPORTED, STAGE_ONE, TrainingRecord
from mempi.utils.files import read_json
from mempi_eval.evaluator import needs_bank

FIELDS = ("total_fit_episodes", "total_fit_tokens", "fit_parts")

Parts = dict[str, Cost | None]  # by the piece of work; None for one of which there is no record


@dataclass
class FitCosts:
    """`bank_run` is the training run that the comparison's bank comes from, if any."""

    bank_run: Path | None
    validation_tasks: int

    def __post_init__(self) -> None:
        self._record = cache(TrainingRecord.read)
        self._costs: dict[Path, dict[str, Cost]] = {}

    def inherited(self, memory: BaseMemory) -> Parts:
        """The work that was done for the memory before its own fitting began."""
        parts: Parts = {}
        if needs_bank(memory):
            record = self._record(self.bank_run)
            parts["bank"] = self._bank(record) if record else None
        if memory.starts_from:
            of_guide = self._guide(memory.starts_from)
            same_bank = self.bank_run and self.bank_run.resolve() == memory.starts_from.resolve().parent
            if "bank" in parts and "bank" in of_guide and not same_bank:
                of_guide["guide's bank"] = of_guide.pop("bank")
            parts |= of_guide
        return parts

    def _guide(self, guide: Path) -> Parts:
        record = self._record(guide.resolve().parent)
        if not record or guide.resolve().name not in (STAGE_ONE, EXPORTED):
            return {"guide": None}
        parts: Parts = {"guide": None} if record.config["guide"]["checkpoint"] else {}
        if record.trains_on_bank:
            parts["bank"] = self._bank(record)
        parts["stage 1"] = self._costs_of(record)["stage 1"]
        if guide.resolve().name == EXPORTED:
            parts["stage 2"] = self._costs_of(record)["stage 2"]
        return parts

    def _bank(self, record: TrainingRecord) -> Cost | None:
        """None for hints from a file, which may have cost anything."""
        cost = self._costs_of(record)["bank"]
        is_given = record.config.get("bank") or record.config.get("logs")
        return None if is_given and not cost.episodes else cost

    def _costs_of(self, record: TrainingRecord) -> dict[str, Cost]:
        if record.folder not in self._costs:
            self._costs[record.folder] = record.costs(self.validation_tasks)
        return self._costs[record.folder]


def cost_fields(inherited: Parts, facts: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of a memory's row. `facts` has what its own fitting cost, if it has any."""
    parts = {**inherited, "own": Cost(facts.get("fit_episodes", 0), facts.get("fit_tokens", 0))}
    whole = total(part for part in parts.values() if part)
    uncounted = whole.episodes and not whole.tokens  # an agent need not count its tokens
    return {
        "total_fit_episodes": whole.episodes,
        "total_fit_tokens": None if uncounted else whole.tokens,
        "fit_parts": {name: part and asdict(part) for name, part in parts.items() if part != Cost()},
    }


def stored_cost_fields(saved: Path) -> dict[str, Any]:
    """The same for a memory that is loaded from `saved`, as the comparison that fitted it recorded them."""
    path = saved.parents[1] / RESULTS
    for row in read_json(path, FORMAT)["results"] if path.is_file() else ():
        if row["memory"] == saved.name and all(field in row for field in FIELDS):
            return {field: row[field] for field in FIELDS}
    return {"total_fit_episodes": None, "total_fit_tokens": None, "fit_parts": {}}
