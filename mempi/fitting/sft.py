"""Supervised fine-tuning of a guide on a bank, with loss on the hint tokens only."""

import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from mempi.bank.bank import Bank
from mempi.fitting.examples import WARMUP_SHARE, examples_of
from mempi.fitting.trainers import on_one_device, quiet_options, run_trainer
from mempi.guide.guide import Guide


class GuideTrainer(SFTTrainer):
    """Scores a batch as a prefix tree. The stock loss repeats a prompt for each of its hints and, off CUDA, computes
    logits for the prompt and the padding too."""

    guide: Guide

    def compute_loss(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> torch.Tensor:
        return -self.guide.score(inputs["branches"], model=model).log_probs.mean()


def _collate(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {"branches": [(row["input_ids"], hint) for row in rows for hint in row["hints"]]}


def fine_tune(
    guide: Guide,
    bank: Bank,
    *,
    epochs: float,
    learning_rate: float,
    batch_size: int,
    seed: int,
) -> None:
    """Trains the guide's content head in place. A batch is `batch_size` prompts, each with all its hints."""
    examples = examples_of(guide, bank)  # held until the end, as they hold their screenshots
    rows = [{"input_ids": list(prompt), "hints": ids} for prompt, ids in examples]
    train_rows(GuideTrainer, guide, rows, _collate, epochs, learning_rate, batch_size, seed)


def train_rows(
    kind: type[GuideTrainer],
    guide: Guide,
    rows: list[dict[str, Any]],
    collate: Callable[[Sequence[dict[str, Any]]], dict[str, Any]],
    epochs: float,
    learning_rate: float,
    batch_size: int,
    seed: int,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        config = SFTConfig(
            num_train_epochs=epochs,
            learning_rate=learning_rate,
            warmup_steps=WARMUP_SHARE,
            per_device_train_batch_size=batch_size,
            dataset_kwargs={"skip_prepare_dataset": True},
            max_length=None,
            **quiet_options(guide, scratch, seed),
        )
        trainer = kind(
            guide.backbone, on_one_device(config), collate, Dataset.from_list(rows), processing_class=guide.tokenizer
        )
        run_trainer(trainer, guide, "fine-tuning")
