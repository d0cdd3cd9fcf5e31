"""What training leaves in a run's folder: the bank and the two guides. Rank 0 makes each unless it is there."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from mempi.bank.bank import load_bank, read_table, save_bank
from mempi.bank.corrupting import corrupt
from mempi.bank.hinters.reflecting import REPAIR
from mempi.bank.ideas import as_given
from mempi.bank.leaks import load_checked_bank
from mempi.episodes.records import STAGE_ONE_SEARCH, Work
from mempi.errors import require
from mempi.guide.storage import check_finite, copy_guide, read_settings, write_settings
from mempi.models.freeing import free_memory
from mempi.rollout.scheduler import Scheduler
from mempi.runtime.distributed.sharded_rollout import across_ranks
from mempi.runtime.metrics import METRICS, MetricsLog, Tracker
from mempi.runtime.run_folder import BANK, FORMAT, RESULTS
from mempi.runtime.training_record import TRAJECTORIES, chosen_lessons
from mempi.types import Bank, Hinter, StepCallback
from mempi.utils.files import copy, read_json, write_text
from mempi.utils.spending import SpendingMeter
from mempi_configs.schema import TrainConfig
from mempi_train.engines.process_group import ProcessGroup
from mempi_train.planning.planner import Planner, RunPlan
from mempi_train.rl.checkpoints import Checkpoints
from mempi_train.rl.hindsight import HintSource
from mempi_train.stages.bank_limits import fitted_prompt, teachable
from mempi_train.stages.collect import Collection
from mempi_train.stages.distill import distill, prompt_and_tokenizer
from mempi_train.stages.distill_search import Recipe, given_recipe, search, validate_stage_one
from mempi_train.stages.import_logs import import_logs
from mempi_train.stages.reinforce import reinforce, starting_guide
from mempi_train.stored_work import START_AFRESH, StoredWork

log = logging.getLogger(__name__)


@dataclass
class RunArtifacts:
    """A method for each stage."""

    config: TrainConfig
    folder: Path
    scheduler: Scheduler  # plays on this rank alone
    hinter: Hinter
    sources: Mapping[str, str]  # fingerprints of the user's code and tasks
    tasks: Mapping[str, Mapping[str, str]]  # by split and id, the key of each task
    stored: StoredWork
    planner: Planner
    process_group: ProcessGroup
    tracker: Tracker
    callbacks: Sequence[StepCallback]

    def __post_init__(self) -> None:
        self._given_hints: Bank = []  # from `bank=` or `logs=`
        self._logged_trajectories: list[Path] = []

    @property
    def plan(self) -> RunPlan:
        """As the folder has it now."""
        return self.stored.plan or RunPlan()

    @property
    def is_compared(self) -> bool:
        """Whether the table is there, with a row for every memory."""
        path = self.folder / RESULTS
        return path.exists() and not read_json(path, FORMAT).get("failed")

    def take_hints(self, hints: Bank) -> None:
        """They are the run's bank, or its first part. Others than those that the run began with are refused."""
        config = self.config
        path = self.folder / BANK
        self._given_hints = corrupt(hints, config.corrupt_bank, config.seed)
        if path.exists():
            stored, given = as_given(load_bank(path)), as_given(self._given_hints)
            stored_hints = stored.with_tasks[: len(given.with_tasks)] if config.explores else stored.with_tasks
            require(
                stored_hints == given.with_tasks and stored.ideas == given.ideas,
                f"{config.bank or config.logs} has changed since the run in {self.folder} began. {START_AFRESH}",
            )
        elif not config.explores:
            self._save_bank(self._given_hints, self._logged_trajectories)

    def import_logs(self, meter: SpendingMeter) -> None:
        """`take_hints`, of those that the hinter writes for `config.logs`."""
        with self._keeping_back(self.planner.kept_from_collection()):
            stage = import_logs(self.config, self.scheduler, self.hinter, self.sources, meter)
            self._note_if_cut_short()
        self._logged_trajectories = [stage / TRAJECTORIES]
        has_hints = (stage / BANK).stat().st_size
        self.take_hints(load_checked_bank(stage / BANK, self.scheduler, self.config.logs) if has_hints else [])

    def collection(self) -> Collection:
        """What plays the training tasks, on all ranks."""
        return Collection(self.config, across_ranks(self.scheduler, self.process_group.world), self.hinter, self.plan)

    def collect(self) -> Bank:
        """The run's bank, which is collected into `bank.jsonl` if it has none yet."""
        config = self.config
        if not (self.folder / BANK).exists():
            collection = self.collection()
            with self._keeping_back(self.planner.kept_from_collection()):
                stage = collection.make_stage(self.sources)
                self._note_if_cut_short(collection.was_cut_short)
            collected = corrupt(read_table(stage / BANK), config.corrupt_bank, config.seed)
            require(self._given_hints or collected, f"neither {config.logs} nor the agent's own episodes gave a hint")
            self._save_bank([*self._given_hints, *collected], [*self._logged_trajectories, stage / TRAJECTORIES])
        return load_checked_bank(self.folder / BANK, self.scheduler)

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
            if config.logs:  # Stage 2's guides inherit the pattern
                write_settings(distilled, replace(read_settings(distilled), task_pattern=config.collect.task_pattern))

    def reinforce(self) -> None:
        """Stage 2, whose best checkpoint is exported to `guide/`."""
        config = self.config
        folder = self.folder
        if not config.algo.steps:
            self.process_group.free_engine()
            starting_guide(config.guide, config.seed, folder).save_pretrained(folder / "guide")
            free_memory()
            return
        plan = self.planner.stage_two(self.plan)
        log.info("Stage 2: %s%d steps", "up to " if self.scheduler.ledger.budget.is_limited else "", plan.last_step)
        self.process_group.world.dispatch(
            "reinforce",
            folder=str(folder.absolute()),
            world_key=self.scheduler.ledger.world.key,
            tasks=self.tasks,
            plan=asdict(plan),
        )
        metrics = MetricsLog(folder / METRICS, self.tracker, self.callbacks)
        hint_source = HintSource(
            self.hinter, self.collection().hints, self._of_the_chosen_kind, not config.corrupt_bank
        )
        with self._keeping_back(plan.kept_back):
            best = reinforce(config, self.scheduler, folder, plan, metrics, self.process_group, hint_source)
        log.info("exporting %s, the best on validation", best.name)
        Checkpoints.export(best, folder / "guide")

    def end_training(self) -> None:
        """Has every rank leave the process group, and free its guide."""
        self.process_group.world.dispatch("end_training")
        self.process_group.close()

    def _of_the_chosen_kind(self, hints: Bank) -> Bank:
        """Those of the kind that Stage 1 was taught, and the repairs, which are of no kind."""
        chosen = set(chosen_lessons(self.folder, hints))
        return [entry for entry in hints if entry in chosen or entry.hint_kind == REPAIR]

    @contextmanager
    def _keeping_back(self, episodes: int) -> Iterator[None]:
        budget = self.scheduler.ledger.budget
        budget.kept_back = episodes
        yield
        budget.kept_back = 0

    def _note_if_cut_short(self, ended_collection: bool = False) -> None:
        """If the budget stopped the collection or the hinter, a higher one will have the bank completed."""
        if (ended_collection or self.scheduler.ledger.budget.has_stopped_hinter) and not (self.folder / BANK).exists():
            self.stored.note_plan(replace(self.plan, is_cut_short=True))

    def _save_bank(self, bank: Bank, trajectories: Sequence[Path]) -> None:
        """The bank goes last, since it tells a restart that collection is over."""
        if trajectories:
            write_text(self.folder / TRAJECTORIES, "".join(path.read_text("utf-8") for path in trajectories))
        save_bank(self.folder / BANK, bank)

    def _search(self, bank: Bank, given: Recipe) -> tuple[Recipe, list[dict[str, Any]]]:
        config = self.config
        scheduler = across_ranks(self.scheduler, self.process_group.world)

        def score(recipe: Recipe) -> dict[str, Any]:
            stage = distill(config, bank, self.folder / BANK, recipe, self.process_group, Tracker(), ())
            self.process_group.free_engine()  # validation loads the guide again, as it was saved
            with scheduler.working_on(Work(STAGE_ONE_SEARCH)):
                scores = validate_stage_one(stage / "guide", config.guide, scheduler, self.plan.validation_tasks)
            free_memory()
            return scores

        prompt, tokenizer = prompt_and_tokenizer(config.guide)
        fitting = teachable(fitted_prompt(config, prompt, tokenizer, bank), tokenizer, bank)
        return search(fitting, given, score)
