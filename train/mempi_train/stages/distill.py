"""Stage 1: distil the bank into the guide, on any number of ranks. It can be resumed."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from mempi.finetuning.engine import Engine
from mempi.finetuning.sft import bank_loop
from mempi.guide.backbone import Lora
from mempi.guide.guide import Guide
from mempi.guide.prompt import PromptFormat
from mempi.guide.storage import fingerprint, read_settings
from mempi.models.loading import load_tokenizer
from mempi.runtime.metrics import METRICS, MetricsLog, Tracker
from mempi.runtime.signals import Interruptions
from mempi.runtime.stage_cache import shared_stage
from mempi.types import Bank, StepCallback
from mempi.utils.files import write_tensors
from mempi.utils.progress import Progress
from mempi.utils.seeding import digest
from mempi.utils.timing import timed
from mempi_configs.keys import guide_key
from mempi_configs.schema import GuideConfig, TrainConfig
from mempi_train.engines.ddp import DdpEngine
from mempi_train.engines.process_group import ProcessGroup
from mempi_train.stages.bank_limits import fitted_prompt, report_left_out, teachable
from mempi_train.stages.distill_search import Recipe

log = logging.getLogger(__name__)

MAX_GRAD_NORM = 1.0
STATE = "state.safetensors"


def new_guide(config: GuideConfig, seed: int) -> Guide:
    """The guide that training begins with: `guide.checkpoint`, or else an untrained one."""
    if config.checkpoint:
        return Guide.from_pretrained(config.checkpoint, config.device, config.dtype)
    lora = config.lora
    adapter = Lora(lora.rank, lora.alpha, tuple(lora.modules)) if lora.enabled else None
    torch.manual_seed(seed)
    return Guide.create(config.model, PromptFormat(**asdict(config.prompt)), adapter, config.device, config.dtype)


def prompt_and_tokenizer(config: GuideConfig) -> tuple[PromptFormat, Any]:
    """Those of `new_guide`, without loading its weights."""
    if config.checkpoint:
        return read_settings(Path(config.checkpoint)).prompt, load_tokenizer(config.checkpoint)
    return PromptFormat(**asdict(config.prompt)), load_tokenizer(config.model)


def distill(
    config: TrainConfig,
    bank: Bank,
    bank_file: Path,
    recipe: Recipe,
    process_group: ProcessGroup,
    tracker: Tracker,
    callbacks: Sequence[StepCallback],
) -> Path:
    """Rank 0's part. Returns the shared stage's folder, with `guide/` and the stage's metrics."""
    whole_bank = bank
    bank = recipe.lessons(bank)
    given, tokenizer = prompt_and_tokenizer(config.guide)
    prompt = fitted_prompt(config, given, tokenizer, bank)
    report_left_out(prompt, tokenizer, whole_bank, recipe.hint_kind)
    if prompt != given:
        log.info("hints may have up to %d tokens (guide.prompt.max_hint_tokens)", prompt.max_hint_tokens)
    start = fingerprint(Path(config.guide.checkpoint)) if config.guide.checkpoint else None
    inputs = guide_key(config, bank, recipe.epochs, prompt.max_hint_tokens, start)
    scratch = Path(config.stage_dir, f".distilling-{digest(inputs)[:12]}").absolute()
    made = []

    def make(folder: Path) -> None:
        log.info("Stage 1: distilling %d hints", len(bank))
        scratch.mkdir(exist_ok=True)
        process_group.world.dispatch(
            "distill", bank=str(bank_file.absolute()), recipe=asdict(recipe), scratch=str(scratch)
        )
        metrics = MetricsLog(scratch / METRICS, tracker, callbacks)
        distill_on_rank(config, bank, recipe, process_group, scratch, metrics, folder / "guide")
        shutil.copyfile(scratch / METRICS, folder / METRICS)
        made.append(folder)

    stage = shared_stage(config.stage_dir, "distilled", inputs, make)
    shutil.rmtree(scratch, ignore_errors=True)
    for row in () if made else MetricsLog(stage / METRICS).read():
        tracker.log("distill", row["step"], {"epoch": row["epoch"], "loss": row["loss"]})
    return stage


def distill_on_rank(
    config: TrainConfig,
    bank: Bank,
    recipe: Recipe,
    process_group: ProcessGroup,
    scratch: Path,
    metrics: MetricsLog,
    target: Path | None = None,
) -> None:
    """Every rank's part. It goes on from the state in `scratch`, and rank 0 saves the guide to `target`."""
    process_group.free_engine()
    guide = new_guide(config.guide, config.seed)
    bank = recipe.lessons(bank)
    guide.prompt = fitted_prompt(config, guide.prompt, guide.tokenizer, bank)
    bank = teachable(guide.prompt, guide.tokenizer, bank)
    with timed("Stage 1"):
        engine = process_group.make_engine(guide, MAX_GRAD_NORM, config.algo.micro_batch_tokens)
        _run_resumably(config, bank, recipe.epochs, engine, scratch / STATE, metrics)
    with engine.gathered_weights():
        if target:
            guide.save_pretrained(target)
        engine.world.barrier()


def _run_resumably(
    config: TrainConfig, bank: Bank, epochs: float, engine: DdpEngine, saved: Path, metrics: MetricsLog
) -> None:
    world = engine.world
    options = config.distill
    loop = bank_loop(
        engine,
        bank,
        epochs=epochs,
        learning_rate=options.learning_rate,
        batch_size=options.batch_size,
        seed=config.seed,
    )
    loop.done = _restore(engine, saved)
    metrics.rewind(["distill"], loop.done)

    def save() -> None:
        state = engine.state()
        if world.is_main:
            write_tensors(saved, {**state, "step": torch.tensor(loop.done)})
        world.barrier()

    progress = Progress("fine-tuning", loop.steps - loop.done)
    with Interruptions(world, save) as interruptions:
        while loop.done < loop.steps:
            interruptions.run_interruptible(lambda: None)  # a signal takes effect here, between two steps
            record = loop.step()
            metrics.log("distill", loop.done, record)
            progress.advance(note=f"loss {record['loss']:.3f}")
            if loop.done % config.checkpoints.distill_every == 0 or loop.done == loop.steps:
                save()


def _restore(engine: Engine, saved: Path) -> int:
    try:
        tensors = load_file(saved) if saved.exists() else {}
    except SafetensorError:
        log.warning("%s is damaged; Stage 1 starts again", saved)
        return 0
    if tensors:
        engine.load(tensors)
        log.info("resuming Stage 1 after step %d", tensors["step"])
    return int(tensors.get("step", 0))
