"""Everything that changes in Stage 2, and how all the ranks save and restore it."""

import json
import logging
from dataclasses import asdict, dataclass, field

import torch
from torch import Tensor

from mempi.errors import MempiError
from mempi.objective.score_scale import ScoreScales
from mempi.utils.timing import timed
from mempi_train.algorithms.base import Algorithm
from mempi_train.engines.ddp import DdpEngine
from mempi_train.rl.abstain_estimates import AbstainEstimates
from mempi_train.rl.checkpoints import Checkpoints, TrainerProgress
from mempi_train.rl.curriculum import Curriculum
from mempi_train.rl.discoveries import Discoveries
from mempi_train.rl.in_flight import Batch

log = logging.getLogger(__name__)

OWN = "algorithm/"
SCALE = "score_scale/"


@dataclass
class TrainerState:
    """All ranks call `save` and `restore` together."""

    checkpoints: Checkpoints
    engine: DdpEngine  # has the guide and its optimiser
    algorithm: Algorithm
    curriculum: Curriculum
    abstain_estimates: AbstainEstimates
    score_scales: ScoreScales
    discoveries: Discoveries
    progress: TrainerProgress = field(default_factory=TrainerProgress)
    in_flight: list[Batch] = field(default_factory=list)  # empty unless Stage 2 is a pipeline

    @timed("checkpoints")
    def save(self) -> None:
        """Writes a checkpoint of the current step."""
        world = self.engine.world
        own = self.algorithm.state_dict()
        values = {name: value for name, value in own.items() if not isinstance(value, Tensor)}
        try:
            json.dumps(values)
        except (TypeError, ValueError) as error:
            raise MempiError(f"an algorithm's state_dict may hold only tensors and JSON values: {error}") from error
        tensors = {
            **{OWN + name: own[name].detach().clone().contiguous() for name in own if name not in values},
            **{f"fit/{name}": fit.rows for name, fit in self.algorithm.fits.items()},
            **{SCALE + name: torch.tensor(its, dtype=torch.float64) for name, its in self.score_scales.state().items()},
            **self.engine.state(),
            "failure_rates": self.curriculum.failure_rates,
            "abstain_sums": self.abstain_estimates.sums,
        }
        with self.engine.gathered_weights():
            if world.is_main:
                discoveries = self.discoveries.state()
                self.checkpoints.save(self.progress, self.engine.guide, tensors, values, self.in_flight, discoveries)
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
        self.in_flight = self.checkpoints.load_in_flight(self.progress.step)
        if discoveries := self.checkpoints.load_discoveries(self.progress.step):
            self.discoveries.load(discoveries)
        if "decision" in self.algorithm.fits and "fit/decision" not in tensors:
            del self.algorithm.fits["decision"]  # a PPO run of an earlier release goes on by policy gradient
            self.algorithm.decision_is_fitted = False
        for name, fit in self.algorithm.fits.items():
            fit.rows = tensors[f"fit/{name}"]
            fit.refit()
        own = {name.removeprefix(OWN): tensor for name, tensor in tensors.items() if name.startswith(OWN)}
        self.algorithm.load_state_dict({**values, **own})
        self.engine.load(tensors)
        scales = {name: tensor.tolist() for name, tensor in tensors.items() if name.startswith(SCALE)}
        if scales or self.progress.validated_step >= 0:
            self.score_scales.load({name.removeprefix(SCALE): values for name, values in scales.items()})
        self.curriculum.failure_rates.copy_(tensors["failure_rates"])
        self.abstain_estimates.sums.copy_(tensors.get("abstain_sums", self.abstain_estimates.sums))
