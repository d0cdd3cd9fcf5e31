"""A checkpoint is a guide folder plus the trainer's state. The newest few and the best are kept.

Its tensors are whole, so any strategy and any number of ranks can go on from it. Randomness is a function of the seed
and the step, so it needs no saving.
"""

import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from mempi.bank.bank import read_table, save_bank
from mempi.errors import MempiError, require
from mempi.guide.guide import Guide
from mempi.guide.storage import SETTINGS, check_finite, read_settings
from mempi.runtime.migrate import migrated_progress, migrated_trainer_tensors
from mempi.runtime.migrate_episodes import IN_FLIGHT
from mempi.runtime.run_folder import HINDSIGHT
from mempi.types import Bank, Entry
from mempi.utils.files import NewerFormatError, atomic, checksum, clear_drafts, read_json, write_json, write_tensors

log = logging.getLogger(__name__)

FORMAT = 1
STATE = "trainer.json"
TENSORS = "trainer.safetensors"
DISCOVERIES = "discoveries.json"  # only an earlier release's checkpoints have it


@dataclass
class TrainerProgress:
    """How far Stage 2 has come, and its best step on validation so far."""

    step: int = 0
    best_step: int = 0
    best_reward: float = 0.0
    validated_step: int = -1
    best_outcome: list[float] = field(default_factory=list)  # its success and score; empty where the reward alone ranks
    being_validated: list[int] = field(default_factory=list)  # the steps whose validation is still in the pipeline
    budget_ended_at: int | None = None  # the last step that the budget could pay for, once that is known
    caps: list[float | None] = field(default_factory=list)  # that budget
    # The default learner's. By step, the decision head's trials, while that step is being validated.
    trials: dict[str, list[Any]] = field(default_factory=dict)
    # By task, the episode's key and the hint's length share in the validation with the highest reward so far.
    leader: dict[str, Any] = field(default_factory=dict)


class Checkpoints:
    """A run's `checkpoints` folder."""

    def __init__(self, folder: Path, keep: int = 2) -> None:
        self._folder = folder
        self._keep = keep

    def path(self, step: int) -> Path:
        """Of that step's checkpoint."""
        return self._folder / f"step-{step:06d}"

    @staticmethod
    def export(checkpoint: Path, target: Path) -> None:
        """Copies the guide without the trainer's state."""
        check_finite(checkpoint)
        with atomic(target) as draft:
            ignore = shutil.ignore_patterns(STATE, TENSORS, HINDSIGHT, IN_FLIGHT, DISCOVERIES, "README.md")
            shutil.copytree(checkpoint, draft, ignore=ignore, copy_function=shutil.copyfile)

    def latest(self) -> TrainerProgress | None:
        """Of the newest sound checkpoint. Damaged ones are moved aside."""
        clear_drafts(self._folder)
        for folder in self.saved():
            if progress := self._sound(folder):
                if progress.best_step != progress.step and not self._sound(self.path(progress.best_step)):
                    progress.best_step = progress.step
                    progress.best_reward = float("-inf")
                    progress.best_outcome = [float("-inf")] * len(progress.best_outcome)
                return progress
        return None

    def saved(self) -> list[Path]:
        """The newest first."""
        return sorted(self._folder.glob("step-" + "[0-9]" * 6), reverse=True)

    def save(
        self,
        progress: TrainerProgress,
        guide: Guide,
        tensors: Mapping[str, Tensor],
        values: Mapping[str, Mapping[str, Any]],
        hindsight: Bank | None = None,
    ) -> None:
        """`values` has, for each plug-in, the part of its state that is not tensors. Older checkpoints are dropped."""
        with atomic(self.path(progress.step)) as draft:
            guide.save_pretrained(draft)
            write_tensors(draft / TENSORS, tensors)
            if hindsight is not None:
                save_bank(draft / HINDSIGHT, hindsight)
            sums = {path.name: checksum(path, sync=True) for path in sorted(draft.iterdir()) if path.is_file()}
            write_json(draft / STATE, {"format": FORMAT, **asdict(progress), **values, "sha256": sums})
        newest = self.saved()[: self._keep]
        for folder in set(self.saved()) - {*newest, *self.best(newest), *self._being_validated(newest)}:
            shutil.rmtree(folder)

    def set_threshold(self, step: int, threshold: float) -> bool:
        """Gives a saved guide the threshold that its validation found later. False if that checkpoint is damaged."""
        folder = self.path(step)
        if not self._sound(folder):
            return False
        with atomic(folder) as draft:
            shutil.copytree(folder, draft, copy_function=shutil.copyfile)
            write_json(draft / SETTINGS, {**read_json(draft / SETTINGS), "threshold": threshold})
            state = read_json(draft / STATE)
            state["sha256"] = {name: checksum(draft / name, sync=True) for name in state["sha256"]}
            write_json(draft / STATE, state)
        return True

    def best(self, folders: Sequence[Path]) -> Iterator[Path]:
        """The best checkpoint as each of these records it, if it can be read."""
        for folder in folders:
            with suppress(MempiError):
                yield self.path(read_progress(folder).best_step)

    def load(self, step: int) -> tuple[dict[str, Tensor], dict[str, Any], float]:
        """The tensors that `save` was given, a record that has its values, and the guide's threshold."""
        folder = self.path(step)
        record = read_json(folder / STATE, FORMAT)
        return migrated_trainer_tensors(load_file(folder / TENSORS)), record, read_settings(folder).threshold

    def load_hindsight(self, step: int) -> list[Entry] | None:
        """The hints from hindsight up to that step. None if its run wrote none."""
        path = self.path(step) / HINDSIGHT
        if not path.exists():
            return None
        return read_table(path) if path.stat().st_size else []

    def _being_validated(self, folders: Sequence[Path]) -> Iterator[Path]:
        for folder in folders:
            with suppress(MempiError):
                yield from map(self.path, read_progress(folder).being_validated)

    def _sound(self, folder: Path) -> TrainerProgress | None:
        try:
            verify(folder)
            return read_progress(folder)
        except NewerFormatError:
            raise
        except MempiError as error:
            log.warning("%s; going on without it", error)
            if folder.exists():
                aside = folder.with_name(f"damaged-{folder.name}")
                shutil.rmtree(aside, ignore_errors=True)
                folder.rename(aside)
            return None


def guide_in(path: Path) -> Path:
    """A guide or a checkpoint as it is. A run's folder stands for its export, else its best so far, else Stage 1's."""
    if not (path / SETTINGS).exists():
        checkpoints = Checkpoints(path / "checkpoints")
        candidates = [path / "guide", *checkpoints.best(checkpoints.saved()), path / "distilled"]
        path = next((each for each in candidates if each.is_dir()), path)
    if (path / STATE).exists():
        verify(path)
    return path


def read_progress(folder: Path) -> TrainerProgress:
    """What a checkpoint records."""
    record = migrated_progress(read_json(folder / STATE, FORMAT))
    require(all(each.name in record for each in fields(TrainerProgress)), f"{folder / STATE} lacks a field")
    return TrainerProgress(**{each.name: record[each.name] for each in fields(TrainerProgress)})


def verify(folder: Path) -> None:
    """Raises if a file of the checkpoint is damaged."""
    try:
        for name, expected in read_json(folder / STATE, FORMAT).get("sha256", {}).items():
            require(checksum(folder / Path(name).name) == expected, f"{folder} is damaged: {name} has changed")
        with safe_open(folder / TENSORS, "pt"):  # all that can be checked where there are no sums
            pass
    except (OSError, SafetensorError) as error:
        raise MempiError(f"{folder} is damaged: {error}") from error
