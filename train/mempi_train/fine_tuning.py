"""Stage 1's loop. It takes the steps that TRL's `SFTTrainer` would, on any number of ranks, and can be resumed."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from mempi.bank.bank import Bank
from mempi.fitting.examples import WARMUP_SHARE, examples_of
from mempi.guide.guide import Guide
from mempi.guide.scoring import Branches
from mempi.utils.files import write_tensors
from mempi.utils.progress import Progress
from mempi_configs.schema import TrainConfig
from mempi_eval.tracking import MetricsLog
from mempi_train.engine.crew import Crew
from mempi_train.engine.plain import Engine, Part
from mempi_train.interruptions import Interruptions

log = logging.getLogger(__name__)

MAX_GRAD_NORM = 1.0


def imitation(engine: Engine, branches: Branches, weight: float, sums: dict[str, float]) -> list[Part]:
    """The mean loss over the hints' tokens, in parts. It is also added up in `sums["imitation_loss"]`."""
    count = sum(len(hint) for _, hint in branches)

    def part(cut: slice) -> Tensor:
        loss = -engine.guide.score_once(branches[cut]).log_probs.sum() / count
        sums["imitation_loss"] = sums.get("imitation_loss", 0.0) + loss.item()
        return weight * loss

    return [partial(part, cut) for cut in engine.passes(branches)]


def fine_tune(guide: Guide, bank: Bank, config: TrainConfig, crew: Crew, saved: Path, metrics: MetricsLog) -> Engine:
    """Goes on from the state in the file `saved`, if there is one, and keeps it up to date."""
    settings = config.distill
    examples = examples_of(guide, bank)
    engine = crew.engine(guide, MAX_GRAD_NORM, config.algo.micro_batch_tokens)
    per_epoch = math.ceil(len(examples) / settings.batch_size)
    steps = math.ceil(settings.epochs * per_epoch)
    done = _restore(engine, saved)
    warmup = min(math.ceil(steps * WARMUP_SHARE), steps - 1)  # the first step of a warm-up has rate 0
    metrics.rewind(["distill"], done)

    def save() -> None:
        state = engine.state()
        with crew.on_leader() as leads:
            if leads:
                write_tensors(saved, {**state, "step": torch.tensor(done)})

    def batch(step: int) -> Sequence[int]:
        epoch, place = divmod(step, per_epoch)
        order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(config.seed + epoch))
        return order[place * settings.batch_size :][: settings.batch_size].tolist()

    progress = Progress("fine-tuning", steps - done)
    with Interruptions(crew.team, save) as interruptions:
        while done < steps:
            chosen = interruptions.together(partial(batch, done))
            sums = dict[str, float]()
            branches = [(examples[index][0], hint) for index in chosen for hint in examples[index][1]]
            engine.backward(imitation(engine, branches, 1.0, sums))
            engine.step(
                settings.learning_rate * (done / warmup if done < warmup else (steps - done) / (steps - warmup))
            )
            done = done + 1
            loss = engine.total(sums)["imitation_loss"]
            metrics.log("distill", done, {"epoch": done / per_epoch, "loss": loss})
            progress.advance(note=f"loss {loss:.3f}")
            if done % config.checkpoints.distill_every == 0 or done == steps:
                save()
    return engine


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
