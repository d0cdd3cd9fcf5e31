"""A training run's stages: collect, distil, reinforce, export, compare. `launching.py` builds what they need."""

import logging
from functools import cache

from mempi.llm.local_model import LocalModel
from mempi.rollout.scheduler import Scheduler
from mempi.runtime.live_view import LiveView
from mempi.runtime.metrics import METRICS, log_artifacts
from mempi.runtime.run_folder import BANK, FORMAT, RESULTS, TIMING
from mempi.runtime.time_report import report_time
from mempi.types import Bank
from mempi.utils.files import read_json
from mempi.utils.spending import SpendingMeter
from mempi_configs.schema import TrainConfig
from mempi_eval.comparison import compare
from mempi_eval.memories import MemorySet
from mempi_eval.report.publish import publish
from mempi_eval.tables import print_verdict
from mempi_eval.verdict import verdict_without_comparison
from mempi_train.model_card import write_card
from mempi_train.pilot import run_pilot
from mempi_train.run_artifacts import RunArtifacts

log = logging.getLogger(__name__)

PIPELINE = ("collecting the bank", "Stage 1: imitation", "Stage 2: reinforcement", "comparing")
COLLECTION, STAGE_ONE, STAGE_TWO, COMPARISON = PIPELINE


def run_stages(
    run: RunArtifacts, eval_scheduler: Scheduler, memories: MemorySet, meter: SpendingMeter, view: LiveView
) -> str:
    """Does whatever the folder does not already hold. Returns the line that tells the user where its product is."""
    folder = run.folder
    if run.config.pilot:
        return run_pilot(run)
    if run.config.stop_after == "bank":
        return f"bank of {len(run.collect())} hints: {folder / BANK}"
    was_trained = (folder / "guide").exists()
    was_finished = was_trained and (run.is_compared or not memories.memories) and (folder / TIMING).exists()
    if run.config.stop_after != "distill" and was_trained:
        log.info("the guide is already trained: reusing %s", folder / "guide")
    else:
        bank = run.collect() if run.config.trains_on_bank else []
        view.begin(STAGE_ONE)
        run.distill(bank)
        if run.config.stop_after == "distill":
            run.end_training()
            return f"Stage 1 guide: {folder / 'distilled'}"
        view.begin(STAGE_TWO)
        run.reinforce()
    run.end_training()
    if memories.memories:
        view.begin(COMPARISON)
        _compare(run, eval_scheduler, memories, meter)
        view.close()
        publish(read_json(folder / RESULTS, FORMAT), folder, run.tracker, folder / METRICS)
    else:
        view.close()
        if (folder / RESULTS).exists():
            log.info("no comparison was asked for; the earlier one stays in %s", folder / RESULTS)
        else:
            print_verdict(verdict_without_comparison(folder))
    write_card(folder / "guide", folder / "guide")
    log_artifacts(run.tracker, folder / BANK, folder / "guide")
    if not was_finished:  # or the times of the real work would be lost
        report_time(folder, run.tracker)
    return f"guide: {folder / 'guide'}"


def stages_of(config: TrainConfig) -> tuple[str, ...]:
    """The titles of those that the run will go through."""
    if config.pilot:
        return ("pilot",)
    return PIPELINE[: {"bank": 1, "distill": 2}.get(config.stop_after or "", len(PIPELINE))]


def _compare(run: RunArtifacts, scheduler: Scheduler, memories: MemorySet, meter: SpendingMeter) -> None:
    config = run.config
    folder = run.folder

    @cache
    def bank() -> Bank:
        collected = run.collect()
        _free_training_agent(run)  # it may only now have played
        return collected

    if run.is_compared:
        log.info("reusing the comparison in %s", folder / RESULTS)
    else:
        _free_training_agent(run)
        compare(scheduler, memories, config.split, bank, config.tokenizer, folder, meter, config.compare)


def _free_training_agent(run: RunArtifacts) -> None:
    """Its local model is not needed in a comparison that has another agent."""
    model = run.scheduler.rollout.language_model
    if run.config.eval_agent and isinstance(model, LocalModel):
        model.close()
