"""Stage 1: distil the bank into a new guide."""

import logging
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from mempi.bank.bank import Bank
from mempi.fitting.sft import fine_tune
from mempi.guide.backbone import Lora
from mempi.guide.guide import Guide
from mempi.guide.prompt import PromptFormat
from mempi.seeding import digest
from mempi.stages import shared_stage
from mempi_configs.schema import TrainConfig
from mempi_eval.tracking import METRICS, MetricsLog, Tracker

log = logging.getLogger(__name__)


def new_guide(config: TrainConfig) -> Guide:
    guide, lora = config.guide, config.guide.lora
    adapters = Lora(lora.rank, lora.alpha, tuple(lora.modules)) if lora.enabled else None
    torch.manual_seed(config.seed)
    return Guide.create(guide.model, PromptFormat(**asdict(guide.prompt)), adapters, guide.device, guide.dtype)


def distill(config: TrainConfig, bank: Bank, tracker: Tracker) -> Path:
    """The folder with `guide/` and the stage's metrics."""
    made = []

    def make(folder: Path) -> None:
        log.info("Stage 1: distilling %d hints", len(bank))
        guide, settings = new_guide(config), config.distill
        fine_tune(
            guide,
            bank,
            epochs=settings.epochs,
            learning_rate=settings.learning_rate,
            batch_size=settings.batch_size,
            seed=config.seed,
            on_log=partial(MetricsLog(folder / METRICS, tracker).log, "distill"),
        )
        guide.save_pretrained(folder / "guide")
        made.append(folder)

    lessons = [(entry.task, entry.observation, entry.hint, digest(entry.screenshot)) for entry in bank]
    inputs = [lessons, asdict(config.guide), asdict(config.distill), config.seed]
    stage = shared_stage(config.stage_dir, "distilled", inputs, make)
    for row in () if made else MetricsLog(stage / METRICS).read():
        tracker.log("distill", row["step"], {"epoch": row["epoch"], "loss": row["loss"]})
    return stage
