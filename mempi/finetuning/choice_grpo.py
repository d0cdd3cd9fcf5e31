"""A policy that picks one of a few lettered options, trained on outcome rewards by TRL's `GRPOTrainer`."""

import tempfile
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from mempi.errors import require
from mempi.finetuning.engine import MICRO_BATCH_TOKENS
from mempi.finetuning.trl_options import on_one_device, quiet_options, run_trainer
from mempi.guide.guide import Guide
from mempi.models.gradient_checkpointing import enable_gradient_checkpointing
from mempi.models.tokens import encode_text, length_batches
from mempi.utils.progress import Progress


class Question(NamedTuple):
    """A multiple-choice prompt, and the labels that may answer it."""

    text: str
    options: str  # a character each


Reward = Callable[[Sequence[tuple[int, str]]], Sequence[float | None]]  # of (question, option); None for a fault


class Chooser:
    """A guide's backbone as a multiple-choice policy.

    Its answer is one token, drawn among the options alone, so even a small model never gives an unusable one.
    """

    def __init__(self, guide: Guide) -> None:
        self.guide = guide

    def encode(self, question: Question) -> list[int]:
        """The question's token ids, in the guide's prompt format."""
        return self.guide.encode("", question.text)

    def choose(self, questions: Sequence[Question]) -> list[str]:
        """The greedy option for each question."""
        return [q.options[int(each.argmax())] for q, each in zip(questions, self.logits(questions), strict=True)]

    def logits(self, questions: Sequence[Question]) -> list[torch.Tensor]:
        """For each question, the next-token logits of its options: [options], on the CPU and without gradients."""
        prompts = list(map(self.encode, questions))
        found = {}
        progress = Progress("choosing", len(questions))
        for batch in length_batches([len(prompt) for prompt in prompts], self.guide.batch_tokens):
            for index, row in zip(batch, self.guide.prefill([prompts[i] for i in batch]).logits, strict=True):
                found[index] = row[[self._token(option) for option in questions[index].options]].float().cpu()
            progress.advance(len(batch))
        return [found[index] for index in range(len(prompts))]

    def train(
        self,
        questions: Sequence[Question],
        reward: Reward,
        *,
        steps: int,
        questions_per_step: int,
        group_size: int,
        learning_rate: float,
        temperature: float,
        seed: int,
    ) -> None:
        """Runs GRPO in place, with `group_size` sampled options for each question and no KL penalty.

        A group's advantages sum to zero, so drawing among the options alone does not bias the gradient.
        """
        generator = torch.Generator().manual_seed(seed)
        enable_gradient_checkpointing(self.guide.backbone, MICRO_BATCH_TOKENS)

        def draw(prompts: list[str], _: Any) -> dict[str, Any]:
            numbers = list(map(int, prompts))
            distinct = list(dict.fromkeys(numbers))
            logits = dict(zip(distinct, self.logits([questions[number] for number in distinct]), strict=True))
            probabilities = [(logits[number] / temperature).softmax(-1) for number in numbers]
            drawn = [int(torch.multinomial(each, 1, generator=generator)) for each in probabilities]
            picked = [questions[number].options[place] for number, place in zip(numbers, drawn, strict=True)]
            return {
                "prompt_ids": [self.encode(questions[number]) for number in numbers],
                "completion_ids": [[self._token(option)] for option in picked],
                "logprobs": None,
                "picked": picked,
            }

        def outcome(prompts: list[str], picked: list[str], **_: Any) -> Sequence[float | None]:
            return reward(list(zip(map(int, prompts), picked, strict=True)))

        rows = Dataset.from_dict({"prompt": [str(number) for number in range(len(questions))]})
        with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*rollout_func")
            config = GRPOConfig(
                max_steps=steps,
                per_device_train_batch_size=min(questions_per_step, len(questions)) * group_size,
                num_generations=group_size,
                max_completion_length=1,
                learning_rate=learning_rate,
                temperature=temperature,
                beta=0.0,
                loss_type="dapo",  # a mean over the whole batch's tokens, so the micro-batches' losses add up
                **quiet_options(self.guide, scratch, seed),
            )
            trainer = _TreeTrainer(
                self.guide.backbone,
                outcome,
                on_one_device(config),
                rows,
                processing_class=self.guide.tokenizer,
                rollout_func=draw,
            )
            run_trainer(trainer, self.guide, "GRPO steps")

    def _token(self, option: str) -> int:
        ids = encode_text(self.guide.tokenizer, option)
        require(ids, f"the tokenizer has no token for {option!r}")
        return ids[-1]


class _TreeTrainer(GRPOTrainer):
    """Reads each prompt once for its whole group; the stock trainer reads it for every completion.

    It holds one micro-batch's graph at a time. Gradient accumulation would too, but cuts the groups apart.
    """

    guide: Guide

    def compute_loss(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> torch.Tensor:
        """The batch's loss. The gradient of all but its last micro-batch is taken here, and the trainer takes that."""
        ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
        branches = _branches(ids, torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1))
        order = sorted(range(len(branches)), key=branches.__getitem__)  # the trainer shuffles a group apart
        *earlier, last = self.guide.micro_batches([branches[row] for row in order], MICRO_BATCH_TOKENS)
        total = 0.0
        for cut in earlier:
            loss = super().compute_loss(model, _rows(inputs, order[cut]))
            self.accelerator.backward(loss)
            total += loss.item()
        return total + super().compute_loss(model, _rows(inputs, order[last]))

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor, None]:
        """For a micro-batch's ids and mask, the last token's log-probability and entropy: [completions, 1]."""
        scores = self.guide.score_once(_branches(input_ids, attention_mask), self.temperature, model)
        return scores.log_probs[:, None], scores.entropy[:, None], None


def _branches(ids: torch.Tensor, mask: torch.Tensor) -> list[tuple[list[int], list[int]]]:
    """From padded ids and their mask [completions, tokens], each prompt with its one-token answer."""
    rows = [row[real.bool()].tolist() for row, real in zip(ids, mask, strict=True)]
    return [(row[:-1], row[-1:]) for row in rows]


def _rows(inputs: dict[str, Any], rows: list[int]) -> dict[str, Any]:
    """Those rows of the trainer's batch. A scalar, such as its count of tokens, stays the whole batch's."""
    return {name: each[rows] if torch.is_tensor(each) and each.dim() else each for name, each in inputs.items()}
