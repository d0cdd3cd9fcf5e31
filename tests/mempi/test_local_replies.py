"""Local chat models that think, or that end a turn with a token of their own."""

import re
from itertools import pairwise

import pytest
import torch
from helpers import DEVICE
from transformers import LlamaConfig, LlamaForCausalLM

from mempi import MempiError, Observation, Task, Turn
from mempi.agents.local import LocalAgent
from mempi.llm.local_model import LocalModel
from mempi.models.tiny import tiny_tokenizer

TURN = Turn(Task("t", "Fetch the oar."), "A pier.", (), Observation("A pier.", ("burn boat", "open shed")))
ASKED = [[{"role": "user", "content": "Well?"}]]
TEMPLATE = (
    "{% for message in messages %}{{ message.content }}<|over|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|you|>{{ '</think>' if enable_thinking is false else OPENING }}{% endif %}"
)
MUSING = ["Never ", "burn boat", ", surely", ", truly"]
THINKING = ["<think>", *MUSING, "</think>", "open shed"]
HARMONY = [
    "<|channel|>",
    "analysis<|message|>",
    *MUSING,
    "<|end|>",
    "<|start|>assistant<|channel|>final",
    "<|message|>",
]


def reciter(folder, script, opening="", window=4096):
    """Saves a real model that recites the script: each of its tokens makes the next all but certain."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|stop|>"})  # as Harmony has another use for <|end|>
    script = ["<|you|>", *script, "<|over|>"]
    tags = [token for token in script if re.fullmatch("<[^<>]+>", token)]
    tokenizer.add_tokens(tags, special_tokens=True)
    tokenizer.add_tokens([token for token in script if token not in tags])
    tokenizer.chat_template = TEMPLATE.replace("OPENING", repr(opening))
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=window,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = LlamaForCausalLM(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.fill_("norm" in name)
    for place, (token, following) in enumerate(pairwise(tokenizer.convert_tokens_to_ids(script))):
        model.model.embed_tokens.weight[token, place] = 1
        model.lm_head.weight[following, place] = 5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def writer(model, **options):
    return LocalAgent(model, mode="write", max_action_tokens=3, device=DEVICE, **options)


@pytest.mark.parametrize(("script", "opening"), [(THINKING, ""), (THINKING, "<think>"), ([*HARMONY, "open shed"], "")])
def test_a_thinker_is_given_room_and_an_unfinished_thought_is_not_played(tmp_path, script, opening, caplog):
    model = reciter(tmp_path / "model", script, opening)
    assert writer(model, cache="replies.db").act([TURN]) == ["open shed"]
    for _ in ("written", "cached"):
        hurried = writer(model, thinking_tokens=1, cache="replies.db")
        assert (hurried.act([TURN]), hurried.language_model.cut_thoughts.count) == ([""], 1)
    assert "model" not in vars(hurried.language_model)
    assert "while thinking" in caplog.text


def test_the_room_ends_at_the_context_window(tmp_path):
    model = LocalModel(reciter(tmp_path, THINKING, window=11), DEVICE)
    (reply,) = model.complete(ASKED, max_tokens=1)
    assert (len(model.encode(ASKED[0])), reply.thought, reply.cut_thinking) == (8, "Never burn boat", True)


def test_template_options_turn_thinking_off_and_a_cut_answer_is_marked(tmp_path):
    options = {"enable_thinking": False}
    model = LocalModel(reciter(tmp_path, [*THINKING, " now"]), DEVICE, chat_template_kwargs=options)
    replies = [model.complete(ASKED, max_tokens=limit)[0] for limit in (1, 3)]
    assert [(each.text, each.cut, each.thought) for each in replies] == [
        ("open shed", True, None),
        ("open shed now", False, None),
    ]


def test_template_options_that_cannot_work_are_named(tmp_path, caplog):
    model = reciter(tmp_path, THINKING)
    LocalModel(model, chat_template_kwargs={"enable_thinkin_g": False})
    assert "does not use enable_thinkin_g" in caplog.text
    with pytest.raises(MempiError, match="tokenize"):
        LocalModel(model, chat_template_kwargs={"tokenize": True})
    with pytest.raises(MempiError, match="no chat template"):
        LocalModel("tiny", chat_template_kwargs={"enable_thinking": False})


@pytest.mark.parametrize(("script", "opening"), [(["open shed", " now"], ""), ([*THINKING, " now"], "<think>")])
def test_ranking_scores_a_whole_turn_as_the_template_writes_it(tmp_path, script, opening):
    model = LocalModel(reciter(tmp_path, script, opening), DEVICE)
    ((part, whole),) = model.score(ASKED, [["open shed", "open shed now"]])
    ids = model.tokenizer("Well?<|over|>\n<|you|>" + "<think>\n</think>\n\n" * bool(opening)).input_ids
    reply = model.tokenizer("open shed now<|over|>").input_ids
    loss = model.model(torch.tensor([ids + reply]), labels=torch.tensor([[-100] * len(ids) + reply])).loss
    assert whole == pytest.approx(-len(reply) * loss.item(), abs=1e-3)
    assert whole > part + 10
