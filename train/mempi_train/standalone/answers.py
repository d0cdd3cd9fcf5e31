"""What the two-headed guide answers, and what an exported model makes of the same tasks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mempi.guide.guide import Guide
from mempi.models.tokens import length_batches, pad
from mempi.utils.progress import Progress
from mempi_train.standalone.chat_template import encode_request
from mempi_train.standalone.tasks import TaskText

PASS_TOKENS = 2048


@dataclass(frozen=True)
class Answer:
    """The guide's answer to one task."""

    task: TaskText
    margin: float  # the decision's logit, less the threshold's
    hint: tuple[int, ...]  # the greedy one, with its end token, whatever the decision
    speaks: bool


def margin_of(logits: Tensor, threshold: float) -> Tensor:
    """How far the decision head's logits lie above the threshold's."""
    return logits - torch.tensor(threshold, dtype=torch.float64).logit(eps=1e-12).item()


@torch.no_grad()
def answers_of(guide: Guide, tasks: Sequence[TaskText]) -> list[Answer]:
    """In no particular order. A task that is too long for the guide is left out."""
    tasks = [task for task in tasks if guide.prompt.fits(guide.tokenizer, task[0])]
    prompts = guide.encode_all(tasks)
    answers = []
    progress = Progress("asking the guide", len(tasks))
    for batch in length_batches([guide.batch_share(len(prompt)) for prompt in prompts], guide.batch_tokens):
        prefill = guide.prefill([prompts[index] for index in batch])
        margins = margin_of(guide.head(prefill.features), guide.threshold).tolist()
        probabilities = guide.speak_probabilities(prefill.features)
        samples = guide.write(prefill, range(len(batch)))
        for index, margin, probability, sample in zip(batch, margins, probabilities, samples, strict=True):
            speaks = probability >= guide.threshold and bool(sample.text)
            answers.append(Answer(tasks[index], margin, sample.ids, speaks))
        progress.advance(len(batch))
        del prefill  # its cache must be gone before the next is made
    return answers


@torch.no_grad()
def states_along(
    model: Any, tokenizer: Any, answers: Sequence[Answer], max_prompt_tokens: int
) -> Iterator[tuple[Answer, Tensor]]:
    """Each answer, with the model's last hidden state before each token of its hint: [tokens, width].

    The model is asked as a client would ask it. The first state is the one that decides.
    """
    prompts = [encode_request(tokenizer, *answer.task, max_prompt_tokens) for answer in answers]
    rows = [[*prompt, *answer.hint[:-1]] for prompt, answer in zip(prompts, answers, strict=True)]
    progress = Progress("asking the export", len(rows))
    for batch in length_batches(list(map(len, rows)), PASS_TOKENS):
        ids, _ = pad([rows[index] for index in batch], model.device)  # no token attends to the padding after it
        states = model.get_decoder()(input_ids=ids, use_cache=False).last_hidden_state
        for row, index in enumerate(batch):
            yield answers[index], states[row, len(prompts[index]) - 1 : len(rows[index])].clone()
        progress.advance(len(batch))
