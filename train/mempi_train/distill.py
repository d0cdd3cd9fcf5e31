"""Stage 1: distil the bank into a new guide."""

import logging
import shutil
from dataclasses import asdict
from pathlib import Path

import torch

from mempi.bank.bank import Bank
from mempi.guide.backbone import Lora
from mempi.guide.guide import Guide
from mempi.guide.prompt import PromptFormat
from mempi.runtime.stage_cache import shared_stage
from mempi.utils.seeding import digest
from mempi.utils.timing import timed
from mempi_configs.schema import TrainConfig
from mempi_eval.tracking import METRICS, MetricsLog, Tracker
from mempi_train.engine.crew import Crew
from mempi_train.fine_tuning import fine_tune

log = logging.getLogger(__name__)


def new_guide(config: TrainConfig) -> Guide:
    guide = config.guide
    lora = config.guide.lora
    adapters = Lora(lora.rank, lora.alpha, tuple(lora.modules)) if lora.enabled else None
    torch.manual_seed(config.seed)
    return Guide.create(guide.model, PromptFormat(**asdict(guide.prompt)), adapters, guide.device, guide.dtype)


def distill(config: TrainConfig, bank: Bank, bank_file: Path, crew: Crew, tracker: Tracker) -> Path:
    """The folder with `guide/` and the stage's metrics."""
    lessons = [(entry.task, entry.observation, entry.hint, digest(entry.screenshot)) for entry in bank]
    inputs = [lessons, asdict(config.guide), asdict(config.distill), config.seed]
    scratch = Path(config.stage_dir, f".distilling-{digest(inputs)[:12]}").absolute()
    made = []

    def make(folder: Path) -> None:
        log.info("Stage 1: distilling %d hints", len(bank))
        scratch.mkdir(exist_ok=True)
        crew.team.order("distill", bank=str(bank_file.absolute()), scratch=str(scratch))
        train_guide(config, bank, crew, scratch, MetricsLog(scratch / METRICS, tracker), folder / "guide")
        shutil.copyfile(scratch / METRICS, folder / METRICS)
        made.append(folder)

    stage = shared_stage(config.stage_dir, "distilled", inputs, make)
    shutil.rmtree(scratch, ignore_errors=True)
    for row in () if made else MetricsLog(stage / METRICS).read():
        tracker.log("distill", row["step"], {"epoch": row["epoch"], "loss": row["loss"]})
    return stage


def train_guide(
    config: TrainConfig, bank: Bank, crew: Crew, scratch: Path, metrics: MetricsLog, target: Path | None = None
) -> None:
    """Every rank's part. The leader gives the `target`."""
    guide = new_guide(config)
    with timed("Stage 1"):
        engine = fine_tune(guide, bank, config, crew, scratch / "state.safetensors", metrics)
    with engine.whole(), crew.on_leader():
        if target:
            guide.save_pretrained(target)
