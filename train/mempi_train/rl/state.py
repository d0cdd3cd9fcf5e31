"""Everything that changes in Stage 2, and how all the ranks save and restore it.

The hints that are being played are not part of it. They are in the episode table.
"""

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from mempi.errors import MempiError
from mempi.objective.score_scale import ScoreScales
from mempi.utils.timing import timed
from mempi_train.algorithms.base import Algorithm
from mempi_train.engines.ddp import DdpEngine
from mempi_train.rl.checkpoints import Checkpoints, TrainerProgress
from mempi_train.rl.hindsight import Hindsight
from mempi_train.rl.task_sampler import TaskSampler

log = logging.getLogger(__name__)


@dataclass
class TrainerState:
    """All ranks call `save` and `restore` together."""

    checkpoints: Checkpoints
    engine: DdpEngine  # has the guide and its optimiser
    algorithm: Algorithm
    task_sampler: TaskSampler
    score_scales: ScoreScales
    hindsight: Hindsight | None  # rank 0 alone has it
    progress: TrainerProgress = field(default_factory=TrainerProgress)

    @timed("checkpoints")
    def save(self) -> None:
        """Writes a checkpoint of the current step."""
        world = self.engine.world
        tensors = self.engine.state()
        for name, fit in self.algorithm.fits.items():
            tensors[f"fit/{name}"] = fit.rows
        for suite, scale in self.score_scales.state().items():
            tensors[f"score_scale/{suite}"] = torch.tensor(scale, dtype=torch.float64)
        values = {}
        for plugin_name, plugin in self._plugins.items():
            plugin_tensors, values[plugin_name] = _split(plugin.state_dict(), plugin_name)
            tensors |= plugin_tensors
        with self.engine.gathered_weights():
            if world.is_main:
                hints = self.hindsight.entries if self.hindsight else None
                self.checkpoints.save(self.progress, self.engine.guide, tensors, values, hints)
            world.barrier()

    def restore(self) -> None:
        """Goes back to the newest sound checkpoint, if there is one."""
        world = self.engine.world
        latest = self.checkpoints.latest() if world.is_main else None
        saved = world.all_gather(latest and asdict(latest))[0]
        if not saved:
            return
        self.progress = TrainerProgress(**saved)
        log.info("resuming after step %d", self.progress.step)
        tensors, values, self.engine.guide.threshold = self.checkpoints.load(self.progress.step)
        if self.hindsight and (hints := self.checkpoints.load_hindsight(self.progress.step)) is not None:
            self.hindsight.entries = hints
            self.hindsight.step = self.progress.step
        if "decision" in self.algorithm.fits and "fit/decision" not in tensors:
            del self.algorithm.fits["decision"]  # a PPO run of an earlier release goes on by policy gradient
            self.algorithm.decision_is_fitted = False
        for name, fit in self.algorithm.fits.items():
            fit.rows = tensors[f"fit/{name}"]
            fit.refit()
        for plugin_name, plugin in self._plugins.items():
            plugin.load_state_dict({**values.get(plugin_name, {}), **_under(plugin_name, tensors)})
        self.engine.load(tensors)
        scales = {suite: scale.tolist() for suite, scale in _under("score_scale", tensors).items()}
        if scales or self.progress.validated_step >= 0:
            self.score_scales.load(scales)

    @property
    def _plugins(self) -> dict[str, Algorithm | TaskSampler]:
        return {"algorithm": self.algorithm, "task_sampler": self.task_sampler}


def _split(state: Mapping[str, Any], plugin_name: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A plug-in's tensors, under its name, and its other values."""
    values = {name: value for name, value in state.items() if not isinstance(value, Tensor)}
    try:
        json.dumps(values)
    except (TypeError, ValueError) as error:
        owner = plugin_name.replace("_", " ")
        raise MempiError(f"the {owner}'s state_dict may hold only tensors and JSON values: {error}") from error
    tensors = {name: value.detach().clone().contiguous() for name, value in state.items() if name not in values}
    return {f"{plugin_name}/{name}": tensor for name, tensor in tensors.items()}, values


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.partition("/")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}/")}
