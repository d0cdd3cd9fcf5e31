"""Rank 0's view of a run's folder: it makes the bank and the two guides, unless they are already there."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mempi.bank.bank import load_bank, save_bank
from mempi.bank.corrupting import corrupt
from mempi.bank.leaks import open_bank
from mempi.errors import require
from mempi.rollout.scheduler import Scheduler
from mempi.runtime.distributed.sharded_rollout import across_ranks
from mempi.runtime.metrics import METRICS, MetricsLog, Tracker
from mempi.runtime.run_folder import BANK
from mempi.types import Bank, Hinter, StepCallback
from mempi.utils.files import copy
from mempi_configs.schema import TrainConfig
from mempi_train.engines.process_group import ProcessGroup
from mempi_train.rl.checkpoints import Checkpoints
from mempi_train.stages.collect import TRAJECTORIES, collect
from mempi_train.stages.distill import distill
from mempi_train.stages.reinforce import reinforce, starting_guide

log = logging.getLogger(__name__)


@dataclass
class TrainingRun:
    """Each method first makes what it builds on."""

    config: TrainConfig
    folder: Path
    scheduler: Scheduler  # plays on this rank alone
    hinter: Hinter
    sources: Mapping[str, str]  # fingerprints of the user's code and tasks
    process_group: ProcessGroup
    tracker: Tracker
    callbacks: Sequence[StepCallback]

    def adopt_bank(self, bank: Bank) -> None:
        """Makes it the run's bank. One that differs from the bank that the run began with is refused."""
        path = self.folder / BANK
        bank = corrupt(bank, self.config.corrupt_bank, self.config.seed)
        require(
            not path.exists() or load_bank(path) == bank,
            f"{self.config.bank or self.config.logs} has changed since the run in {self.folder} began; "
            "choose another output_dir",
        )
        save_bank(path, bank)

    @cached_property
    def bank(self) -> Bank:
        """Collected when it is first needed, if none was adopted."""
        if not (self.folder / BANK).exists():
            stage = collect(
                self.config, across_ranks(self.scheduler, self.process_group.world), self.hinter, self.sources
            )
            copy(stage / TRAJECTORIES, self.folder / TRAJECTORIES)
            self.adopt_bank(load_bank(stage / BANK))
        return open_bank(self.folder / BANK, self.scheduler)

    def make_distilled(self) -> None:
        """Stage 1, into `distilled/`."""
        config = self.config
        distilled = self.folder / "distilled"
        if distilled.exists():
            return
        if config.guide.checkpoint:
            Checkpoints.export(Path(config.guide.checkpoint), distilled)
        elif config.distill.enabled:
            stage = distill(config, self.bank, self.folder / BANK, self.process_group, self.tracker, self.callbacks)
            copy(stage / METRICS, self.folder / METRICS)
            copy(stage / "guide", distilled)

    def make_guide(self) -> None:
        """Stage 2, whose best checkpoint is exported to `guide/`."""
        config = self.config
        folder = self.folder
        if (folder / "guide").exists():
            log.info("the guide is already trained")
            return
        self.make_distilled()
        if not config.algo.steps:
            starting_guide(config.guide, config.seed, folder).save_pretrained(folder / "guide")
            return
        # A user's checkpoint comes with no bank unless they give one, and none is collected just for SFT replay.
        wanted = not config.guide.checkpoint and (config.distill.enabled or config.algo.imitation_weight)
        use_bank = bool((wanted or config.bank or config.logs) and self.bank)
        log.info("Stage 2: %d steps", config.algo.steps)
        self.process_group.world.dispatch("reinforce", folder=str(folder.absolute()), use_bank=use_bank)
        metrics = MetricsLog(folder / METRICS, self.tracker, self.callbacks)
        best = reinforce(config, self.scheduler, folder, use_bank, metrics, self.process_group)
        log.info("exporting %s, the best on validation", best.name)
        Checkpoints.export(best, folder / "guide")

    def end_training(self) -> None:
        """Has every rank leave the process group."""
        self.process_group.world.dispatch("end_training")
        self.process_group.close()
