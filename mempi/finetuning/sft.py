"""The supervised loop, for Stage 1 and for the baselines. It takes the steps that TRL's `SFTTrainer` would."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

from mempi.finetuning.engine import Engine, LossTerm
from mempi.guide.guide import Guide
from mempi.guide.prefix_trees import PromptHintPairs
from mempi.types import Bank
from mempi.utils.progress import Progress

T = TypeVar("T")

Example = tuple[list[int], list[list[int]]]  # a prompt with all its hints, as token ids

WARMUP_SHARE = 0.05


class SftLoop(Generic[T]):
    """Shuffled epochs, with a linear warm-up and decay. Its whole state is `done`, so it can be resumed.

    `loss_terms` gives the loss of a batch of examples.
    """

    def __init__(
        self,
        engine: Engine,
        examples: Sequence[T],
        loss_terms: Callable[[Sequence[T]], Sequence[LossTerm]],
        *,
        epochs: float,
        learning_rate: float,
        batch_size: int,
        seed: int,
    ) -> None:
        self._engine = engine
        self._examples = examples
        self._loss_terms = loss_terms
        self._peak_rate = learning_rate
        self._batch_size = batch_size
        self._seed = seed
        self._steps_per_epoch = math.ceil(len(examples) / batch_size)
        self.steps = math.ceil(epochs * self._steps_per_epoch)
        self.done = 0

    def step(self) -> dict[str, float]:
        """Takes the next optimiser step, and returns its metrics."""
        loss = self._engine.backward_with_loss(self._loss_terms(self._batch()))
        self._engine.step(self._learning_rate())
        self.done += 1
        return {"epoch": self.done / self._steps_per_epoch, **self._engine.sum_over_ranks({"loss": loss})}

    def run(self) -> None:
        """Takes all the steps that are left."""
        progress = Progress("fine-tuning", self.steps - self.done)
        while self.done < self.steps:
            progress.advance(note=f"loss {self.step()['loss']:.3f}")

    def _batch(self) -> list[T]:
        epoch, place = divmod(self.done, self._steps_per_epoch)
        order = torch.randperm(len(self._examples), generator=torch.Generator().manual_seed(self._seed + epoch))
        return [self._examples[index] for index in order[place * self._batch_size :][: self._batch_size].tolist()]

    def _learning_rate(self) -> float:
        warmup = min(math.ceil(self.steps * WARMUP_SHARE), self.steps - 1)  # the first step of a warm-up has rate 0
        share = self.done / warmup if self.done < warmup else (self.steps - self.done) / (self.steps - warmup)
        return self._peak_rate * share


def bank_loop(
    engine: Engine, bank: Bank, *, epochs: float, learning_rate: float, batch_size: int, seed: int
) -> SftLoop[Example]:
    """The loop that teaches a bank's hints. A batch is `batch_size` prompts, each with all its hints."""

    def loss_terms(batch: Sequence[Example]) -> list[LossTerm]:
        return cross_entropy_terms(engine, [(prompt, hint) for prompt, hints in batch for hint in hints])

    examples = examples_of(engine.guide, bank)
    return SftLoop(
        engine, examples, loss_terms, epochs=epochs, learning_rate=learning_rate, batch_size=batch_size, seed=seed
    )


def fine_tune(guide: Guide, bank: Bank, *, epochs: float, learning_rate: float, batch_size: int, seed: int) -> None:
    """Trains the guide's content head on the bank, in place and in this process."""
    bank_loop(Engine(guide), bank, epochs=epochs, learning_rate=learning_rate, batch_size=batch_size, seed=seed).run()


def examples_of(guide: Guide, bank: Bank) -> list[Example]:
    """The bank as token ids, with each prompt once."""
    hints = defaultdict(list)
    for entry in bank:
        ids = guide.prompt.encode_hint(guide.tokenizer, entry.hint)
        hints[entry.task, entry.observation, entry.screenshot].append(ids)
    return list(zip(guide.encode_all(list(hints)), hints.values(), strict=True))


def cross_entropy_terms(engine: Engine, branches: PromptHintPairs) -> list[LossTerm]:
    """The mean loss over the hints' tokens, as a term for each micro-batch."""
    tokens = sum(len(hint) for _, hint in branches)

    def term(rows: slice) -> Tensor:
        return -engine.guide.score_once(branches[rows]).log_probs.sum() / tokens

    return [partial(term, rows) for rows in engine.micro_batches(branches)]
