"""The baselines' steps hold one pass's graph at a time, and have the gradient of a single pass."""

import pytest
import torch
from helpers import DEVICE, shake, tiny_guide

from mempi.guide.guide import Guide
from mempi.guide.prompt import PromptFormat
from mempi.memory.memory_r1 import choice_grpo
from mempi.memory.memory_r1.choice_grpo import Chooser, Question
from mempi.memory.parammem.prefix import PrefixGuide
from mempi.memory.peam.preference import Choice, train_choices
from mempi.models.gradient_checkpointing import enable_gradient_checkpointing


def one_step(guide, train):
    """The step's gradient before clipping, and its passes in order: `f` forward with a graph, and `b` backward."""
    events = []
    gradients = {name: torch.zeros_like(weight) for name, weight in guide.trainable_weights().items()}

    def forward(_, __, logits):
        if logits.requires_grad:
            events.append("f")
            logits.register_hook(lambda _: events.append("b"))

    for name, weight in guide.trainable_weights().items():
        weight.register_hook(lambda gradient, name=name: gradients.update({name: gradients[name] + gradient}))
    guide.backbone.get_output_embeddings().register_forward_hook(forward)
    train(guide)
    return torch.cat([each.flatten() for each in gradients.values()]), "".join(events)


def one_branch_a_pass(monkeypatch):
    monkeypatch.setattr(
        Guide, "micro_batches", lambda _, branches, *__: [slice(n, n + 1) for n in range(len(branches))]
    )


def test_preferences_that_are_cut_between_their_replies(monkeypatch):
    choices = [Choice([5, 6], [7, 0], [8, 9, 0]), Choice([3], [4, 0], []), Choice([9, 6], [8, 0], [7, 0])]

    def train(guide):
        train_choices(guide, choices, 0.5, 2.0, epochs=1, learning_rate=1e-3, batch_size=3, seed=0)

    whole, passes = one_step(shake(tiny_guide()), train)
    assert passes == "fb"
    one_branch_a_pass(monkeypatch)
    cut, passes = one_step(shake(tiny_guide()), train)
    assert passes == "fb" * 5 and whole.any()
    torch.testing.assert_close(cut, whole, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("writes_after", ["", "abcd"])
def test_a_grpo_step_with_checkpointed_micro_batches(writes_after, monkeypatch):
    questions = [Question(f"{letter} is the question", "abcdefgh", writes_after, ":") for letter in "xyz"]
    options = {"steps": 1, "questions_per_step": 3, "group_size": 4, "learning_rate": 1e-3, "temperature": 5.0}

    def train(guide):
        Chooser(guide).train(questions, lambda answers: [float(ord(a.option)) for _, a in answers], **options, seed=0)

    whole, passes = one_step(shake(tiny_guide()), train)
    assert passes == "fb"
    monkeypatch.setattr(choice_grpo, "MICRO_BATCH_TOKENS", 8)
    cut, passes = one_step(shake(tiny_guide()), train)
    assert passes == "fb" * 3 and whole.any()
    torch.testing.assert_close(cut, whole, atol=1e-4, rtol=1e-3)


def test_the_gradient_of_written_answers_is_grpos_and_leaves_out_the_cue():
    question = Question("the question", "ab", "a", "cue")
    options = {"steps": 1, "questions_per_step": 1, "group_size": 8, "learning_rate": 1e-3, "temperature": 9.0}
    answers = []

    def reward(drawn):
        answers.extend(answer for _, answer in drawn)
        return list(map(float, range(8)))

    found, _ = one_step(shake(tiny_guide()), lambda guide: Chooser(guide).train([question], reward, **options, seed=0))
    assert {bool(answer.ids) for answer in answers} == {True, False}

    guide = shake(tiny_guide())
    prompt = guide.encode("", question.text)
    rewards = torch.arange(8.0)
    loss = 0
    for answer, advantage in zip(answers, (rewards - rewards.mean()) / rewards.std(), strict=True):
        start = guide.tokenizer("acue" if answer.ids else "b").input_ids
        ids = torch.tensor([*prompt, *start, *answer.ids], device=DEVICE)
        log_probs = guide.backbone(input_ids=ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        completion = log_probs[len(prompt) - 1 :]
        loss -= advantage * (completion[0].sum() + completion[len(start) :].sum())
    loss /= sum(1 + len(answer.ids) for answer in answers)
    expected = torch.autograd.grad(loss, list(guide.trainable_weights().values()))
    torch.testing.assert_close(found, torch.cat([each.flatten() for each in expected]), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("branches", [[([5, 6, 7], [8, 9])], [([5, 6, 7], [8, 9]), ([5, 6, 7], [3, 4])]])
def test_a_prefix_has_the_same_gradient_under_checkpointing(branches):
    guide = shake(PrefixGuide.start("tiny", PromptFormat(), 4, True, DEVICE, "float32"), 0.1)

    def gradient():
        return torch.autograd.grad(guide.score(branches).log_probs.sum(), list(guide.trainable_weights().values()))

    plain = gradient()
    assert enable_gradient_checkpointing(guide.backbone, 0) and all(each.any() for each in plain)
    torch.testing.assert_close(gradient(), plain)
