"""Reasoning models behind an endpoint, and replies that a token limit cut off."""

import json
from dataclasses import replace

import pytest
from endpoints import refused, said
from helpers import Scripted, evaluated
from hypothesis import given
from hypothesis import strategies as st

from mempi import Episode, MempiError, Observation, Step, Task, Turn
from mempi.agents.react import ReactAgent
from mempi.bank.bank import build_bank
from mempi.bank.hinters.reflecting import LlmHinter
from mempi.errors import SpendingCapError
from mempi.llm.endpoint import Endpoint
from mempi.llm.replies import read_reply
from mempi.memory.base import Tally
from mempi.memory.llm_hints import write_hints
from mempi.types import Reply
from mempi.utils.spending import SpendingMeter
from mempi_envs.writing.judges import JudgeError, by_model

TURN = Turn(Task("t", "Fetch the oar."), "A pier.", (), Observation("A pier.", ("burn boat", "open shed")))
WON = Episode(TURN.task, "A pier.", (Step("open shed", "An oar."),), "success", 1.0)
THOUGHT = "Hmm, an oar. Suppose I try\nAction: burn boat\nNo, that would sink us."

# How servers send a thought and an answer: a message, or its content.
FORMS = {
    "tags": lambda thought, answer: f"<think>\n{thought}\n</think>\n\n{answer}",
    "opened by the template": lambda thought, answer: f"{thought}\n</think>\n\n{answer}",
    "brackets": lambda thought, answer: f"[THINK]{thought}[/THINK]{answer}",
    "gemma": lambda thought, answer: f"<|channel>thought\n{thought}<channel|>{answer}",
    "harmony": lambda thought, answer: (
        f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant<|channel|>final<|message|>{answer}<|return|>"
    ),
    "bare harmony": lambda thought, answer: f"analysis{thought}assistantfinal{answer}",
    "field": lambda thought, answer: {"reasoning_content": thought, "content": answer or None},
    "parts": lambda thought, answer: [
        {"type": "thinking", "thinking": [{"type": "text", "text": thought}]},
        {"type": "text", "text": answer},
    ],
}


def sent(message, ending="stop", **usage):
    message = message if isinstance(message, dict) else {"content": message}
    usage = {"prompt_tokens": 100, "completion_tokens": 10, **usage}
    return 200, json.dumps({"choices": [{"message": message, "finish_reason": ending}], "usage": usage}), {}


def thinker(form, answer, needs=2000):
    """A server whose model is cut off in mid-thought unless it may write so many tokens."""

    def reply(body):
        if body["max_tokens"] >= needs:
            return sent(FORMS[form](THOUGHT, answer))
        begun = FORMS[form](THOUGHT, "")
        return sent(begun[: begun.index(" sink")] if isinstance(begun, str) else begun, "length")

    return reply


def agent(endpoint, **options):
    return ReactAgent(model="m", base_url=endpoint.url, **{"retries": 0, "concurrency": 1, **options})


def hints(endpoint, **options):
    return [entry.hint for entry in build_bank([WON], LlmHinter(Endpoint("m", endpoint.url, **options)))]


def probe(form):
    """The limit of the tiny question that is asked where a cut thought has no tag."""
    return [64] if form == "opened by the template" else []


def limits(endpoint):
    return [body["max_tokens"] for body in endpoint.requests]


@pytest.mark.parametrize("form", FORMS)
def test_a_thinker_is_given_room_and_only_its_answer_is_used(endpoint, form):
    endpoint.answer = thinker(form, "Action: open shed")
    actions = agent(endpoint).act([TURN, TURN])
    assert [(action, action.tokens) for action in actions] == [("open shed", 220), ("open shed", 110)]
    assert limits(endpoint) == [512, *probe(form), 8704, 8704]
    endpoint.answer = thinker(form, "Look in the shed.")
    assert hints(endpoint) == ["Look in the shed."]


@pytest.mark.parametrize("form", FORMS)
def test_an_unfinished_thought_is_neither_action_nor_hint_and_is_counted(endpoint, form, caplog):
    endpoint.answer = thinker(form, "Action: open shed", needs=10**6)
    player = agent(endpoint)
    assert player.act([TURN] * 3) == [""] * 3
    assert (player.endpoint.cut_thoughts.count, len(endpoint.requests)) == (3, 4 + len(probe(form)))
    assert "while thinking" in caplog.text and "thinking_tokens=8192" in caplog.text
    assert hints(endpoint) == []
    assert "1 of 1 hints are left out: the model was cut off while thinking" in caplog.text


@pytest.mark.parametrize("usage", [{"completion_tokens_details": {"reasoning_tokens": 9}}, {"total_tokens": 170}])
def test_a_hidden_thought_earns_room_and_is_metered(endpoint, usage):
    endpoint.script = [sent("Act", "length", **usage), sent("Action: open shed", **usage)]
    player = agent(endpoint)
    assert player.act([TURN]) == ["open shed"]
    assert player.endpoint.meter.spent["output_tokens"] == 2 * (usage.get("total_tokens", 110) - 100)


@pytest.mark.parametrize(
    "message",
    [
        "<think>Action: burn boat\nNo.\nAction: open shed</think>",
        "<think>I must not burn boat. So I open shed.",
        "<|channel|>analysis<|message|>Action: open shed<|end|>",
        {"content": None, "reasoning": "Not burn boat.\nAction: open shed"},
    ],
)
def test_a_finished_reply_that_is_all_thought_gives_its_last_action_but_no_hint(endpoint, message):
    endpoint.answer = lambda _: sent(message)
    assert agent(endpoint).act([TURN]) == ["open shed"]
    assert hints(endpoint) == []


@pytest.mark.parametrize(
    "refusal", ["This exceeds the context window.", "max_tokens must lie in the range from 1 to 3000"]
)
def test_the_room_shrinks_to_what_the_server_allows_and_the_prompt_does_not(endpoint, refusal):
    think = thinker("tags", "Action: open shed")
    endpoint.answer = lambda body: refused(400, refusal) if body["max_tokens"] > 3000 else think(body)
    assert agent(endpoint).act([TURN]) == ["open shed"]
    assert limits(endpoint) == [512, 8704, 4608, 2560]
    assert endpoint.requests[0]["messages"] == endpoint.requests[-1]["messages"]


def test_a_server_that_allows_no_room_still_answers(endpoint):
    endpoint.script = [sent("<think>Hmm", "length")]
    endpoint.answer = lambda body: refused(413) if body["max_tokens"] > 512 else said("Action: open shed")
    assert agent(endpoint).act([TURN, TURN]) == ["", "open shed"]


def test_no_room_is_given_if_it_is_turned_off(endpoint):
    endpoint.answer = thinker("tags", "Action: open shed")
    assert agent(endpoint, thinking_tokens=0).act([TURN, TURN]) == ["", ""]
    assert limits(endpoint) == [512, 512]


def test_a_model_that_does_not_think_keeps_its_limit(endpoint):
    endpoint.answer = lambda body: said(
        "Row. Then" + " on." * (long := body["max_tokens"] > 9), "stop" if long else "length"
    )
    model = Endpoint("m", endpoint.url, concurrency=1)
    replies = model.complete([[{"role": "user", "content": "?"}]] * 3, max_tokens=9)
    assert replies == [Reply("Row. Then", cut=True)] * 3
    assert limits(endpoint) == [9, 64, 9, 9]


def test_a_resumed_run_pays_for_neither_a_cut_thought_nor_a_whole_one_again(endpoint, tmp_path):
    endpoint.answer = thinker("tags", "Action: open shed")
    turns = [replace(TURN, seed=seed) for seed in range(3)]
    for _ in range(3):  # each gets one reply further
        meter = SpendingMeter(max_tokens=1)
        with pytest.raises(SpendingCapError), meter.journal.kept_in(tmp_path / "journal"):
            agent(endpoint, meter=meter).act(turns)
    meter = SpendingMeter()
    with meter.journal.kept_in(tmp_path / "journal"):
        assert agent(endpoint, meter=meter).act(turns) == ["open shed"] * 3
    assert limits(endpoint) == [512, 8704, 8704, 8704]


@pytest.mark.parametrize(
    ("family", "text", "action"),
    [
        ("text", "Thought: Perhaps\nI should burn boat, or", ""),
        ("text", "Thought: Easy.\nAction: open shed\nObservation: An o", "open shed"),
        ("terminal", "Action: rm -r /srv", ""),
        ("terminal", "Action:\n```bash\ncd /srv\n", ""),
        ("terminal", "Action:\n```bash\nls\n```\nThis lists", "ls"),
        ("database", "Action: answer: [(1,),\n(2,", ""),
        ("web", "Action: click('4') and then", "click('4')"),
        ("math", "Answer: 12, because", "Answer: 12, because"),
    ],
)
def test_half_an_action_is_not_played(endpoint, family, text, action, caplog):
    endpoint.script = [said(text, "length")]
    assert agent(endpoint).act([replace(TURN, task=Task("t", "g", family))]) == [action]
    assert ("agent.max_tokens=512" in caplog.text) == (not action or family == "math")


@pytest.mark.parametrize(
    ("text", "kept", "warning"),
    [
        ("Open the shed. Take the oar. Then you", ["Open the shed. Take the oar."], ""),
        ('Say "open shed." Never go near the', ['Say "open shed."'], "lose a second sentence"),
        ("Open a store, e.g. the", [], "left out"),
        ("Do this:\n1. Open the", [], "left out"),
    ],
)
def test_a_cut_hint_keeps_only_its_complete_sentences(endpoint, text, kept, warning, caplog):
    endpoint.answer = lambda body: said(text, "length" if "oar" in str(body) else "stop")
    assert hints(endpoint) == kept
    assert warning in caplog.text and ("hinter.max_tokens=64" in caplog.text) == bool(warning)


def test_a_reflection_is_neither_a_thought_nor_half_a_sentence(endpoint):
    endpoint.script = [said(text, "length") for text in ("Row hard. Never", "Never go near", "<think>So I")]
    model, tally = Endpoint("m", endpoint.url, concurrency=1, thinking_tokens=0), Tally()
    assert write_hints(model, ["?"] * 3, 9, tally) == ["Row hard.", "Never go near ...", None]
    assert tally.unusable == 1


def test_a_users_own_model_is_read_like_any_other():
    model = Scripted(lambda _: "<think>Score: 2</think>Add an oar.")
    assert [entry.hint for entry in build_bank([WON], LlmHinter(model))] == ["Add an oar."]
    assert write_hints(model, ["?"], 9, Tally()) == ["Add an oar."]


def test_a_judge_is_not_scored_by_its_thought_or_by_half_a_number(endpoint):
    endpoint.script = [said("<think>\nScore: 2\nNo.</think>Add an oar.\nScore: 9")]
    endpoint.script += [said("<think>\nScore: 2\nBut", "length"), said("<think>Hm.</think>Fine.\nScore: 1", "length")]
    judge = Endpoint("m", endpoint.url, thinking_tokens=0)
    verdict = by_model(judge, "p", "r", "t")
    assert (verdict.score, verdict.critique) == (0.9, "Add an oar.")
    for cause in ("while thinking", "before a whole score"):
        with pytest.raises(JudgeError, match=cause):
            by_model(judge, "p", "r", "t")


PIECES = ["<think>", "</think>", "<|channel|>", "<|message|>", "<|end|>", "final", "assistant", "analysis", "A", "\n"]


@given(st.lists(st.sampled_from(PIECES), max_size=12), st.booleans())
def test_reading_a_reply_again_changes_nothing(pieces, cut):
    once = read_reply(Reply("".join(pieces), cut=cut))
    assert read_reply(once) == once
    assert "</think>" not in once.text


def test_template_options_reach_the_server_from_the_command_line(endpoint):
    options = ["+agent.chat_template_kwargs.enable_thinking=false", "+agent.extra_body.chat_template_kwargs.style=dry"]
    evaluated(*endpoint.options, *options, "max_tasks.test=1", "rollout.max_steps=1")
    assert endpoint.requests[-1]["chat_template_kwargs"] == {"style": "dry", "enable_thinking": False}


@pytest.mark.parametrize("option", [{"thinking_tokens": -1}, {"thinking_tokens": None}, {"chat_template_kwargs": "no"}])
def test_a_bad_thinking_option_is_named(endpoint, option):
    with pytest.raises(MempiError, match=f"{next(iter(option))} must be"):
        agent(endpoint, **option)
