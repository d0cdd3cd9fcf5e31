"""A checkpoint is a guide folder plus the trainer's state. The newest few and the best are kept.

Its tensors are whole, so any strategy and any number of ranks can go on from it. Randomness is a function of the seed
and the step, so it needs no saving.
"""

import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from mempi.errors import MempiError, require
from mempi.guide.guide import Guide
from mempi.guide.storage import read_settings
from mempi.utils.files import NewerFormatError, atomic, checksum, read_json, write_json, write_tensors

log = logging.getLogger(__name__)

FORMAT = 1
STATE = "trainer.json"
TENSORS = "trainer.safetensors"


@dataclass
class Position:
    step: int = 0
    best_step: int = 0
    best_reward: float = 0.0
    validated_step: int = -1


class Checkpoints:
    def __init__(self, folder: Path, keep: int = 2) -> None:
        self._folder = folder
        self._keep = keep

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step:06d}"

    @staticmethod
    def export(checkpoint: Path, target: Path) -> None:
        """Copies the guide without the trainer's state."""
        with atomic(target) as draft:
            ignore = shutil.ignore_patterns(STATE, TENSORS, "README.md")
            shutil.copytree(checkpoint, draft, ignore=ignore, copy_function=shutil.copyfile)

    def position(self) -> Position | None:
        """Of the newest sound checkpoint. Damaged ones are moved aside."""
        for draft in self._folder.glob(".step-*"):  # of a run that was killed as it saved
            name, *_, role = draft.name[1:].split(".")
            if role == "old" and not (self._folder / name).exists():
                draft.rename(self._folder / name)
            else:
                shutil.rmtree(draft)
        for folder in self.saved():
            if position := self._sound(folder):
                if position.best_step != position.step and not self._sound(self.path(position.best_step)):
                    position.best_step = position.step
                    position.best_reward = float("-inf")
                return position
        return None

    def saved(self) -> list[Path]:
        """The newest first."""
        return sorted(self._folder.glob("step-*"), reverse=True)

    def save(self, position: Position, guide: Guide, tensors: Mapping[str, Tensor]) -> None:
        with atomic(self.path(position.step)) as draft:
            guide.save_pretrained(draft)
            write_tensors(draft / TENSORS, tensors)
            sums = {path.name: checksum(path, sync=True) for path in sorted(draft.iterdir()) if path.is_file()}
            write_json(draft / STATE, {"format": FORMAT, **asdict(position), "sha256": sums})
        newest = self.saved()[: self._keep]
        best = set(self.best(newest))
        for folder in set(self.saved()) - {*newest, *best}:
            shutil.rmtree(folder)

    def best(self, folders: Sequence[Path]) -> Iterator[Path]:
        """The best checkpoint as each of these records it, if it can be read."""
        for folder in folders:
            with suppress(MempiError):
                yield self.path(read_position(folder).best_step)

    def load(self, step: int) -> tuple[dict[str, Tensor], float]:
        """The tensors and the threshold."""
        return load_file(self.path(step) / TENSORS), read_settings(self.path(step)).threshold

    def _sound(self, folder: Path) -> Position | None:
        try:
            verify(folder)
            return read_position(folder)
        except NewerFormatError:
            raise
        except MempiError as error:
            log.warning("%s; going on without it", error)
            if folder.exists():
                aside = folder.with_name(f"damaged-{folder.name}")
                shutil.rmtree(aside, ignore_errors=True)
                folder.rename(aside)
            return None


def read_position(folder: Path) -> Position:
    record = read_json(folder / STATE, FORMAT)
    require(all(each.name in record for each in fields(Position)), f"{folder / STATE} lacks a field")
    return Position(**{each.name: record[each.name] for each in fields(Position)})


def verify(folder: Path) -> None:
    try:
        for name, expected in read_json(folder / STATE, FORMAT).get("sha256", {}).items():
            require(checksum(folder / Path(name).name) == expected, f"{folder} is damaged: {name} has changed")
        with safe_open(folder / TENSORS, "pt"):  # all that can be checked where there are no sums
            pass
    except (OSError, SafetensorError) as error:
        raise MempiError(f"{folder} is damaged: {error}") from error
