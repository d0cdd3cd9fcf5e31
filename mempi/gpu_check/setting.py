"""What the checks share: the sizes, the device, and one random model, which is made when it is first needed."""

import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from mempi.errors import require
from mempi.gpu_check.machine import measure_ceilings
from mempi.gpu_check.random_guide import random_guide, save_random_model
from mempi.gpu_check.table import MISSED, OK, Result
from mempi.guide.backbone import Lora
from mempi.guide.guide import Guide
from mempi.guide.prompt import PromptFormat
from mempi.models.freeing import free_memory
from mempi.models.gpus import gpu_bytes
from mempi.models.loading import pick_device, pick_dtype
from mempi.sizing.floors import Ceilings, Floors
from mempi.sizing.peak_memory import GIB, Batch, Model, with_overhead
from mempi.sizing.shapes import QWEN_7B, Shape

PAPER_SHAPE = Shape(*QWEN_7B.main_sizes)
LORA = Lora(64, 64)  # as in the paper's experiments
FEW_HINTS = 3  # the paper's group, without its abstention
MANY_HINTS = 8
KEPT_CHECKPOINT_BYTES = 4 * 16  # for each trained weight: a run's checkpoints, with Adam's state


@dataclass(frozen=True)
class Sizes:
    """The model and the work. The defaults are the paper's, for which the targets are set."""

    shape: Shape = PAPER_SHAPE
    tasks: int = 16
    short_prompt: int = 512
    long_prompt: int = 4096
    hint_tokens: int = 96
    # Attention kernels work in tiles, so some of these are not a multiple of any.
    scored_prompts: tuple[int, ...] = (16, 192, 1001, 4096, 16384)

    def batch(self, prompt_tokens: int, hints: int) -> Batch:
        """A step's prompts and hints."""
        return Batch(self.tasks, prompt_tokens, hints, self.hint_tokens)

    @property
    def largest_batch(self) -> Batch:
        """The step that the targets are for."""
        return self.batch(self.long_prompt, MANY_HINTS)


@dataclass
class Setting:
    """One run of the checks. `device` and `dtype` are names, as in a config."""

    sizes: Sizes
    device: str
    dtype: str
    scratch: Path

    @property
    def place(self) -> torch.device:
        """The device itself."""
        return pick_device(self.device)

    @property
    def precision(self) -> torch.dtype:
        """The dtype itself."""
        return pick_dtype(self.dtype, self.place)

    @property
    def model(self) -> Model:
        """The model's sizes, for estimates."""
        return Model.with_lora(self.sizes.shape, LORA, self.precision.itemsize)

    @cached_property
    def model_folder(self) -> Path:
        """The random model on disk."""
        size = self.model.weight_bytes + KEPT_CHECKPOINT_BYTES * self.model.trained
        require(
            shutil.disk_usage(self.scratch).free > size,
            f"the checks need {size / GIB:.0f} GiB in {self.scratch.parent}; set TMPDIR to a larger folder",
        )
        save_random_model(self.sizes.shape, self.scratch / "model", self.device, self.dtype)
        return self.scratch / "model"

    @cached_property
    def guide(self) -> Guide:
        """A guide on that model, which stays on the device until `free_device`."""
        prompt = PromptFormat("{task}", False, self.sizes.long_prompt, self.sizes.hint_tokens)
        return random_guide(self.model_folder, prompt, LORA, self.device, self.dtype)

    def free_device(self) -> None:
        """Drops the guide, so that another, or another process, can have the card."""
        vars(self).pop("guide", None)
        free_memory()

    @cached_property
    def ceilings(self) -> Ceilings:
        """The device's measured bandwidth and rate of arithmetic."""
        return measure_ceilings(self.place, self.precision)

    def floors(self, batch: Batch) -> Floors:
        """The least times for that batch on this device."""
        return Floors(self.model, batch, self.ceilings)

    def fits(self, tensor_bytes: float) -> bool:
        """Whether the card holds tensors of that size. Off CUDA, anything is taken to fit."""
        card_bytes = gpu_bytes(self.place)
        return card_bytes is None or with_overhead(tensor_bytes) <= card_bytes

    def with_target(self, result: Result, target: str, is_met: bool) -> Result:
        """Adds a target to a passed check. Targets hold on CUDA, at the default sizes."""
        if result.status != OK or self.place.type != "cuda" or self.sizes != Sizes():
            return result
        return Result(OK if is_met else MISSED, f"{result.figures}; target on an H100: {target}")
