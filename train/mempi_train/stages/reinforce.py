"""Stage 2: train the guide on the agent's success."""

import logging
from dataclasses import replace
from pathlib import Path

from mempi.bank.bank import load_bank, save_bank
from mempi.guide.guide import Guide
from mempi.rollout.scheduler import Scheduler
from mempi.runtime.metrics import MetricsLog
from mempi.runtime.run_folder import BANK, HINDSIGHT
from mempi.runtime.training_record import chosen_lessons
from mempi_configs.schema import GuideConfig, TrainConfig
from mempi_train.engines.process_group import ProcessGroup
from mempi_train.rl.allowance import StageTwoPlan
from mempi_train.rl.checkpoints import Checkpoints
from mempi_train.rl.hindsight import HintSource
from mempi_train.rl.trainer import RlTrainer
from mempi_train.stages.bank_limits import fitted_prompt, report_left_out, teachable
from mempi_train.stages.distill import new_guide

log = logging.getLogger(__name__)


def starting_guide(config: GuideConfig, seed: int, folder: Path) -> Guide:
    """The Stage 1 guide of the run in `folder`, or an untrained one if it has none."""
    if (folder / "distilled").exists():
        return Guide.from_pretrained(folder / "distilled", config.device, config.dtype)
    return new_guide(config, seed)


def reinforce(
    config: TrainConfig,
    scheduler: Scheduler,
    folder: Path,
    plan: StageTwoPlan,
    metrics: MetricsLog,
    process_group: ProcessGroup,
    hint_source: HintSource | None = None,
) -> Path:
    """Every rank's part. Returns the best checkpoint. Rank 0 gives the `hint_source`."""
    process_group.free_engine()
    guide = starting_guide(config.guide, config.seed, folder)
    bank = chosen_lessons(folder, load_bank(folder / BANK)) if config.trains_on_bank else []
    if bank and not (folder / "distilled").exists():
        guide.prompt = fitted_prompt(config, guide.prompt, guide.tokenizer, bank)
        report_left_out(guide.prompt, guide.tokenizer, bank)
    whole = teachable(guide.prompt, guide.tokenizer, bank)
    if len(whole) < len(bank):
        log.info("Stage 2 replays the %d of %d hints that fit the guide whole", len(whole), len(bank))
    checkpoints = Checkpoints(folder / "checkpoints", config.checkpoints.keep)
    source = hint_source and _for_guide(hint_source, guide)
    trainer = RlTrainer(guide, scheduler, whole, config.algo, plan, checkpoints, process_group, config.sampler, source)
    best = trainer.train(metrics)
    if hindsight := trainer.state.hindsight:
        save_bank(folder / HINDSIGHT, hindsight.entries)
    return best


def _for_guide(source: HintSource, guide: Guide) -> HintSource:
    return replace(source, usable=lambda hints: teachable(guide.prompt, guide.tokenizer, source.usable(hints)))
