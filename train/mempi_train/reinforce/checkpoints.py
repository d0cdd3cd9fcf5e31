"""A checkpoint is a guide folder plus the trainer's state. The newest and the best are kept.

Randomness is a function of the seed and the step, so it needs no saving.
"""

import shutil
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from mempi.files import atomic, read_json, write_json
from mempi.guide.storage import read_settings
from mempi.pretrained import loading
from mempi_train.reinforce.algorithms import Algorithm
from mempi_train.reinforce.curriculum import Curriculum
from mempi_train.reinforce.update import Updater

FORMAT = 1
STATE, TENSORS = "trainer.json", "trainer.safetensors"


@dataclass
class Position:
    step: int
    best_step: int
    best_reward: float
    validated_step: int


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, step: int) -> Path:
        return self._folder / f"step-{step:06d}"

    @staticmethod
    def export(checkpoint: Path, target: Path) -> None:
        """Copies the guide without the trainer's state."""
        with atomic(target) as draft:
            shutil.copytree(
                checkpoint, draft, ignore=shutil.ignore_patterns(STATE, TENSORS), copy_function=shutil.copyfile
            )

    def position(self) -> Position | None:
        saved = sorted(self._folder.glob(f"step-*/{STATE}"))
        if not saved:
            return None
        record = read_json(saved[-1], FORMAT)
        return Position(record["step"], record["best_step"], record["best_reward"], record["validated_step"])

    def save(self, position: Position, updater: Updater, algorithm: Algorithm, curriculum: Curriculum) -> None:
        guide = updater.guide
        tensors = {f"fit/{name}": fit.rows for name, fit in algorithm.fits.items()}
        tensors |= _in_place(updater, curriculum)
        for index, moments in updater.optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{index}/{name}": tensor for name, tensor in moments.items()}
        with atomic(self.path(position.step)) as draft:
            guide.save_pretrained(draft)
            save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, draft / TENSORS)
            write_json(draft / STATE, {"format": FORMAT, **asdict(position)})
        kept = {self.path(position.step), self.path(position.best_step)}
        for folder in set(self._folder.glob("step-*")) - kept:
            shutil.rmtree(folder)

    @torch.no_grad()
    def restore(self, step: int, updater: Updater, algorithm: Algorithm, curriculum: Curriculum) -> None:
        with loading(str(self.path(step))):
            tensors = load_file(self.path(step) / TENSORS)
        updater.guide.threshold = read_settings(self.path(step)).threshold
        for name, fit in algorithm.fits.items():
            fit.rows = tensors[f"fit/{name}"]
            fit.refit()
        for name, tensor in _in_place(updater, curriculum).items():
            tensor.copy_(tensors[name])
        state: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            if key.startswith("optimizer/"):
                _, index, name = key.split("/")
                state[int(index)][name] = tensor
        updater.optimizer.load_state_dict({**updater.optimizer.state_dict(), "state": dict(state)})


def _in_place(updater: Updater, curriculum: Curriculum) -> dict[str, torch.Tensor]:
    """The tensors that are restored by copying into them."""
    weights = {f"backbone/{name}": weight for name, weight in updater.guide.trainable_weights().items()}
    return {**weights, **updater.guide.head.state_dict(prefix="head/"), "failure_rates": curriculum.failure_rates}
