"""A policy that picks a lettered option and may write on after it, trained on outcomes by TRL's `GRPOTrainer`."""

import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer

from mempi.errors import require
from mempi.finetuning.engine import MICRO_BATCH_TOKENS
from mempi.guide.guide import Guide
from mempi.guide.sampling import Sample
from mempi.memory.memory_r1.trl_options import on_one_device, quiet_options, run_trainer
from mempi.models.gradient_checkpointing import enable_gradient_checkpointing
from mempi.models.tokens import encode_text, length_batches
from mempi.utils.progress import Progress
from mempi.utils.seeding import derive_seed

WRITING_TEMPERATURE = 1.0  # in training; one that makes a few options vary would garble text


class Question(NamedTuple):
    """A multiple-choice prompt, and the labels that may answer it."""

    text: str
    options: str  # a character each
    writes_after: str = ""  # the options after which the policy writes on
    cue: str = ""  # put between such an option and the text


class Answer(NamedTuple):
    """The option that the policy picked, and what it wrote after it."""

    option: str
    text: str | None = None  # None after an option that calls for none
    ids: tuple[int, ...] = ()  # of the text, as sampled
    cut_off: bool = False


Reward = Callable[[Sequence[tuple[int, Answer]]], Sequence[float | None]]  # of (question, answer); None for a fault


class Chooser:
    """A guide's backbone as a multiple-choice policy.

    Its option is one token, drawn among the options alone, so even a small model never gives an unusable one. The text
    after it has at most the guide's `max_hint_tokens`.
    """

    def __init__(self, guide: Guide) -> None:
        self.guide = guide

    def encode(self, question: Question) -> list[int]:
        """The question's token ids, in the guide's prompt format."""
        return self.guide.encode("", question.text)

    def choose(self, questions: Sequence[Question]) -> list[Answer]:
        """The greedy answer to each question."""
        options = [q.options[int(each.argmax())] for q, each in zip(questions, self.logits(questions), strict=True)]
        return self._answers(questions, options)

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
        """Runs GRPO in place, with `group_size` sampled answers for each question and no KL penalty.

        `temperature` is that of the options. A group's advantages sum to zero, so the softmax's denominator drops out
        of an option's gradient: neither drawing among the options alone nor scoring them at the text's temperature
        biases it.
        """
        generator = torch.Generator().manual_seed(seed)
        writes = any(question.writes_after for question in questions)
        longest_cue = max((len(self._cue(question)) for question in questions), default=0)
        enable_gradient_checkpointing(self.guide.backbone, MICRO_BATCH_TOKENS)

        def draw(prompts: list[str], trainer: Any) -> dict[str, Any]:
            numbers = list(map(int, prompts))
            asked = [questions[number] for number in numbers]
            distinct = list(dict.fromkeys(numbers))
            logits = dict(zip(distinct, self.logits([questions[number] for number in distinct]), strict=True))
            probabilities = [(logits[number] / temperature).softmax(-1) for number in numbers]
            drawn = [int(torch.multinomial(each, 1, generator=generator)) for each in probabilities]
            picked = [question.options[place] for question, place in zip(asked, drawn, strict=True)]
            answers = self._answers(asked, picked, WRITING_TEMPERATURE, derive_seed(seed, trainer.state.global_step))
            completions = list(map(self._completion, asked, answers))
            return {
                "prompt_ids": list(map(self.encode, asked)),
                "completion_ids": [ids for ids, _ in completions],
                "env_mask": [chosen for _, chosen in completions],
                "logprobs": None,
                "answers": answers,
            }

        def outcome(prompts: list[str], answers: list[Answer], **_: Any) -> Sequence[float | None]:
            return reward(list(zip(map(int, prompts), answers, strict=True)))

        rows = Dataset.from_dict({"prompt": [str(number) for number in range(len(questions))]})
        with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*rollout_func")
            config = GRPOConfig(
                max_steps=steps,
                per_device_train_batch_size=min(questions_per_step, len(questions)) * group_size,
                num_generations=group_size,
                max_completion_length=1 + longest_cue + self.guide.prompt.max_hint_tokens if writes else 1,
                learning_rate=learning_rate,
                temperature=WRITING_TEMPERATURE if writes else temperature,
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

    def _answers(
        self, questions: Sequence[Question], options: Sequence[str], temperature: float = 0.0, seed: int = 0
    ) -> list[Answer]:
        """Writes on after the options that call for it. Answers that begin alike share one reading of their prompt."""
        askers = defaultdict(list)
        for index, (question, option) in enumerate(zip(questions, options, strict=True)):
            if option in question.writes_after:
                askers[question, option].append(index)
        prompts = [[*self.encode(question), self._token(option), *self._cue(question)] for question, option in askers]
        indices = list(askers.values())
        samples = dict[int, Sample]()
        shares = [
            self.guide.batch_share(len(prompt), len(hints)) for prompt, hints in zip(prompts, indices, strict=True)
        ]
        for batch in length_batches(shares, self.guide.batch_tokens):
            rows = {index: row for row, place in enumerate(batch) for index in indices[place]}
            prefill = self.guide.prefill([prompts[place] for place in batch])
            drawn = self.guide.write(prefill, list(rows.values()), temperature, derive_seed(seed, len(samples)))
            samples.update(zip(rows, drawn, strict=True))
            del prefill  # its cache must be gone before the next is made
        return [
            Answer(option, sample.text, sample.ids, sample.cut_off)
            if (sample := samples.get(index))
            else Answer(option)
            for index, option in enumerate(options)
        ]

    def _completion(self, question: Question, answer: Answer) -> tuple[list[int], list[int]]:
        """An answer's token ids, and for each whether the policy chose it: it did not choose the cue's."""
        cue = self._cue(question) if answer.ids else []
        return [self._token(answer.option), *cue, *answer.ids], [1] + [0] * len(cue) + [1] * len(answer.ids)

    def _cue(self, question: Question) -> list[int]:
        return encode_text(self.guide.tokenizer, question.cue)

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
        mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
        branches = _branches(ids, mask, inputs["completion_ids"].shape[1])
        order = sorted(range(len(branches)), key=branches.__getitem__)  # the trainer shuffles a group apart
        *earlier, last = self.guide.micro_batches([branches[row] for row in order], MICRO_BATCH_TOKENS)
        total = 0.0
        for cut in earlier:
            loss = super().compute_loss(model, _rows(inputs, order[cut]))
            self.accelerator.backward(loss)
            total += loss.item()
        return total + super().compute_loss(model, _rows(inputs, order[last]))

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor, width: int, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor, None]:
        """For a micro-batch's ids and mask, its completions' log-probabilities and entropies: [completions, width]."""
        branches = _branches(input_ids, attention_mask, width)
        scores = self.guide.score_once(branches, self.temperature, model)
        lengths = [len(completion) for _, completion in branches]

        def padded(by_token: torch.Tensor) -> torch.Tensor:
            rows = pad_sequence(list(by_token.split(lengths)), batch_first=True)
            return torch.nn.functional.pad(rows, (0, width - max(lengths)))

        return padded(scores.log_probs), padded(scores.entropy), None


def _branches(ids: torch.Tensor, mask: torch.Tensor, width: int) -> list[tuple[list[int], list[int]]]:
    """From padded ids and their mask [completions, tokens], each prompt with its completion: the last `width`."""
    return [
        (row[:-width][real[:-width]].tolist(), row[-width:][real[-width:]].tolist())
        for row, real in zip(ids, mask.bool(), strict=True)
    ]


def _rows(inputs: dict[str, Any], rows: list[int]) -> dict[str, Any]:
    """Those rows of the trainer's batch. A scalar, such as its count of tokens, stays the whole batch's."""
    return {name: each[rows] if torch.is_tensor(each) and each.dim() else each for name, each in inputs.items()}
