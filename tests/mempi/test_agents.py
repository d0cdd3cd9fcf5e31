from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import GPT2Config, GPT2LMHeadModel

from mempi import MempiError, Observation, Step, Task, Turn
from mempi.agents.local import LocalAgent
from mempi.agents.parsing import parse_action
from mempi.llm.local_model import LocalModel
from mempi.models.tokens import encode_text
from mempi.rollout.gym.loop import gym_scheduler
from mempi.types import Request
from mempi_envs.text.errands import Errands

ACTIONS = ("go to desk 1", "go to desk 12", "look")
TURN = Turn(Task("t", "Find the lamp."), "A room.", (), Observation("A room.", ACTIONS))


def asked(*texts):
    return [[{"role": "user", "content": text}] for text in texts]


@pytest.fixture(scope="module")
def flan():
    return LocalAgent("google/flan-t5-base", device="cpu")


def plain_score(language_model, messages, candidate):
    prompt = language_model.encode(messages)
    reply = [*encode_text(language_model.tokenizer, candidate), language_model.tokenizer.eos_token_id]
    ids, labels = (prompt, reply) if language_model.seq2seq else (prompt + reply, [-100] * len(prompt) + reply)
    return -len(reply) * language_model.model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()


@pytest.mark.parametrize("candidates", [[ACTIONS, ("a", "")], [ACTIONS[:2], ("go to the shed",)]])
@pytest.mark.parametrize("kind", ["causal", "seq2seq"])
def test_ranking_gives_each_candidates_log_likelihood(kind, candidates, flan, monkeypatch):
    model = flan.language_model if kind == "seq2seq" else LocalModel("tiny", "cpu")
    monkeypatch.setattr("mempi.llm.local_model.WRITING_BATCHES", 60 / model.batch_tokens)  # few copies at once
    conversations = asked(f"Short {len(candidates[0])}.", "A prompt that is rather longer than the other.")
    for messages, options, scores in zip(
        conversations, candidates, model.score(conversations, candidates), strict=True
    ):
        assert scores == pytest.approx([plain_score(model, messages, option) for option in options], abs=1e-3)


def test_cached_scores_need_no_model():
    scores = LocalModel("tiny", cache="scores.db").score(asked("a"), [ACTIONS])
    again = LocalModel("tiny", cache="scores.db")
    assert again.score(asked("a"), [ACTIONS]) == scores
    assert "model" not in vars(again)


def test_a_model_with_learned_positions_is_not_run_past_them():
    tokenizer = LocalModel("tiny").tokenizer
    tokenizer.save_pretrained("short")
    torch.manual_seed(0)
    shape = {"n_embd": 8, "n_layer": 1, "n_head": 1, "eos_token_id": tokenizer.eos_token_id}
    GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), n_positions=64, **shape)).save_pretrained("short")
    model = LocalModel("short", "cpu")
    assert model.complete(asked("Go."), max_tokens=100)[0].cut
    assert model.score(asked("Go."), [["look"]])[0][0] < 0
    refusal = "short reads at most 64 tokens, .* lower agent.max_prompt_tokens"
    with pytest.raises(MempiError, match=refusal):
        model.complete(asked("Go on. " * 64), max_tokens=1)
    with pytest.raises(MempiError, match=refusal):
        model.score(asked("Go."), [["look", "look again " * 64]])


def test_a_real_agent_follows_a_hint_and_is_misled_by_one(flan):
    suite = Errands()
    tasks = [task_id for task_id in suite.task_ids("train") if suite.kind(task_id) == "experience"][:4]

    def successes(place):
        hints = [
            " ".join(f"You find {leg.target} in the {place(leg)}." for leg in suite.errands[t].legs) for t in tasks
        ]
        return sum(episode.success for episode in gym_scheduler(suite, flan).play(list(map(Request, tasks, hints))))

    assert successes(lambda leg: leg.place) == 4
    assert successes(lambda leg: next(place for place in leg.choices if place != leg.place)) == 0


def test_a_real_seq2seq_model_writes(flan):
    replies = flan.language_model.complete(
        asked("Translate to German: Thank you", "Is ice hot? Yes or no?"), max_tokens=8
    )
    assert "dank" in replies[0].text.lower()
    assert replies[1].text.lower() in ("yes", "no")


def test_written_actions_do_not_depend_on_the_batch():
    agent = LocalAgent("tiny", mode="write", max_action_tokens=5, device="cpu")
    turns = [TURN, replace(TURN, hint="Try the desk, and then the other desk.")]
    assert agent.act(turns) == [agent.act([turn])[0] for turn in turns]


@pytest.mark.parametrize("mode", ["rank", "write"])
def test_exploring_varies_with_the_seed_alone(mode):
    agent = LocalAgent("tiny", mode=mode, max_action_tokens=3)
    first, second = ([agent.act([replace(TURN, temperature=50.0, seed=seed)])[0] for seed in range(8)] for _ in "12")
    assert first == second
    assert len(set(first)) > 1


def test_a_long_prompt_keeps_the_task_and_the_hint():
    history = tuple(Step(f"step {number}", "result") for number in range(9))
    agent = LocalAgent("tiny", max_prompt_tokens=100)
    text = agent.prompt(replace(TURN, history=history, hint="{task}"))[0]["content"]
    assert text.startswith("Hint: {task}\nTask: Find the lamp.")
    assert "step 8" in text and "step 5" not in text
    flooded = agent.prompt(replace(TURN, observation=Observation("x" * 999), hint="Go."))
    assert len(agent.language_model.encode(flooded)) == 100
    assert "Hint: Go.\nTask: Find the lamp." in flooded[0]["content"]


def test_a_template_must_have_a_place_for_the_hint():
    with pytest.raises(MempiError, match="must contain {hint}".replace("{", r"\{")):
        LocalAgent("tiny", template="{task} {observation}")


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("Go to desk 12.", "go to desk 12"),
        ("I think I should look, then go to desk 1.", "look"),
        ("Thought: I could look.\n**Action:** go to desk 1", "go to desk 1"),
        ("Let me look:\n```text\nopen door\n```", "open door"),
        ("1. open door\n2. leave", "open door"),
        ("> `open door`", "open door"),
        (" \n", ""),
    ],
)
def test_parsing(reply, action):
    assert parse_action(reply, ACTIONS) == action


@given(st.text(st.sampled_from([*"`\n\r>*: 1.", *"Action look"])))
def test_a_parsed_action_is_one_line_from_the_reply(reply):
    action = parse_action(reply, ACTIONS)
    assert len(action.splitlines()) <= 1
    assert action.lower() in reply.lower()
