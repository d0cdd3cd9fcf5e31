"""What training leaves in a run's folder: the bank and the two guides. Rank 0 makes each unless it is there."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mempi.bank.bank import load_bank, save_bank
from mempi.bank.corrupting import corrupt
from mempi.bank.leaks import load_checked_bank
from mempi.errors import require
from mempi.guide.storage import check_finite, copy_guide
from mempi.models.freeing import free_memory
from mempi.rollout.scheduler import Scheduler
from mempi.runtime.distributed.sharded_rollout import across_ranks
from mempi.runtime.metrics import METRICS, MetricsLog, Tracker
from mempi.runtime.run_folder import BANK, FORMAT, JOURNALS, RESULTS
from mempi.runtime.training_record import STAGE_ONE_SEARCH
from mempi.types import Bank, Hinter, StepCallback
from mempi.utils.files import copy, read_json
from mempi.utils.seeding import digest
from mempi.utils.spending import SpendingMeter
from mempi_configs.schema import TrainConfig
from mempi_train.engines.process_group import ProcessGroup
from mempi_train.rl.checkpoints import Checkpoints
from mempi_train.stages.bank_limits import fitted_prompt, teachable
from mempi_train.stages.collect import TRAJECTORIES, collect, import_logs, world_key
from mempi_train.stages.distill import distill, prompt_and_tokenizer
from mempi_train.stages.distill_search import Recipe, given_recipe, search, validate_stage_one
from mempi_train.stages.reinforce import reinforce, starting_guide
from mempi_train.stored_work import START_AFRESH

log = logging.getLogger(__name__)


@dataclass
class RunArtifacts:
    """A method for each stage."""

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
            f"{self.config.bank or self.config.logs} has changed since the run in {self.folder} began. {START_AFRESH}",
        )
        save_bank(path, bank)

    @property
    def journals(self) -> Path:
        """For episodes that are paid for and in no finished stage. Another agent or environment has another folder."""
        asking = [self.config.rollout.ask_every, self.config.rollout.ask_after_error]
        return self.folder / JOURNALS / digest(world_key(self.config, self.sources), asking)[:12]

    @property
    def is_compared(self) -> bool:
        """Whether the table is there, with a row for every memory."""
        path = self.folder / RESULTS
        return path.exists() and not read_json(path, FORMAT).get("failed")

    @property
    def trains_on_bank(self) -> bool:
        """A user's checkpoint comes with no bank unless they give one, and none is collected just for SFT replay."""
        config = self.config
        wanted = config.distill.enabled or (config.algo.steps and config.algo.imitation_weight)
        return bool(config.bank or config.logs or (wanted and not config.guide.checkpoint))

    def collect(self) -> Bank:
        """The run's bank, which is collected into `bank.jsonl` if it has none yet."""
        if not (self.folder / BANK).exists():
            scheduler = across_ranks(self.scheduler, self.process_group.world)
            stage = collect(self.config, scheduler, self.hinter, self.sources)
            copy(stage / TRAJECTORIES, self.folder / TRAJECTORIES)
            self.adopt_bank(load_bank(stage / BANK))
        return load_checked_bank(self.folder / BANK, self.scheduler)

    def import_logs(self, meter: SpendingMeter) -> None:
        """Makes the run's bank from `config.logs`."""
        stage = import_logs(self.config, self.scheduler, self.hinter, self.sources, meter)
        self.adopt_bank(load_checked_bank(stage / BANK, self.scheduler, self.config.logs))
        copy(stage / TRAJECTORIES, self.folder / TRAJECTORIES)

    def distill(self, bank: Bank) -> None:
        """Stage 1, into `distilled/`."""
        config = self.config
        distilled = self.folder / "distilled"
        if distilled.exists():
            log.info("Stage 1: reusing %s", distilled)
            return
        if config.guide.checkpoint and not (config.distill.enabled and (config.bank or config.logs)):
            log.info("no Stage 1: starting from %s as it is", config.guide.checkpoint)
            check_finite(Path(config.guide.checkpoint))
            copy_guide(Path(config.guide.checkpoint), distilled)
        elif config.distill.enabled:
            given = given_recipe(config.distill, bank)
            recipe, tried = self._search(bank, given) if config.distill.search else (given, [])
            stage = distill(config, bank, self.folder / BANK, recipe, self.process_group, self.tracker, self.callbacks)
            copy(stage / METRICS, self.folder / METRICS)
            for number, line in enumerate(tried, 1):
                MetricsLog(self.folder / METRICS).log(STAGE_ONE_SEARCH, number, line)
            copy(stage / "guide", distilled)

    def reinforce(self) -> None:
        """Stage 2, whose best checkpoint is exported to `guide/`."""
        config = self.config
        folder = self.folder
        if not config.algo.steps:
            self.process_group.free_engine()
            starting_guide(config.guide, config.seed, folder).save_pretrained(folder / "guide")
            free_memory()
            return
        log.info("Stage 2: %d steps", config.algo.steps)
        use_bank = self.trains_on_bank
        places = {"folder": str(folder.absolute()), "journals": str(self.journals.absolute())}
        self.process_group.world.dispatch("reinforce", use_bank=use_bank, **places)
        metrics = MetricsLog(folder / METRICS, self.tracker, self.callbacks)
        best = reinforce(config, self.scheduler, folder, use_bank, self.journals, metrics, self.process_group)
        log.info("exporting %s, the best on validation", best.name)
        Checkpoints.export(best, folder / "guide")

    def end_training(self) -> None:
        """Has every rank leave the process group, and free its guide."""
        self.process_group.world.dispatch("end_training")
        self.process_group.close()

    def _search(self, bank: Bank, given: Recipe) -> tuple[Recipe, list[dict[str, Any]]]:
        config = self.config
        scheduler = across_ranks(self.scheduler, self.process_group.world)

        def score(recipe: Recipe) -> dict[str, Any]:
            stage = distill(config, bank, self.folder / BANK, recipe, self.process_group, Tracker(), ())
            self.process_group.free_engine()  # validation loads the guide again, as it was saved
            with scheduler.journaled(self.journals / stage.name, keep=True):
                found = validate_stage_one(stage / "guide", config.guide, scheduler)
            free_memory()
            return found

        prompt, tokenizer = prompt_and_tokenizer(config.guide)
        fitting = teachable(fitted_prompt(config, prompt, tokenizer, bank), tokenizer, bank)
        return search(fitting, given, score)
