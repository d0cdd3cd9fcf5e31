"""No secret reaches a hint, whoever writes it. Every key here is made up."""

import json
from pathlib import Path

import pytest
from helpers import config

from mempi import Hint, Reply, RolloutResult
from mempi.bank.bank import build_bank, load_bank
from mempi.bank.hinters.quoting import QuotingHinter
from mempi.bank.hinters.reflecting import LlmHinter, trace
from mempi.bank.secrets import episodes_without_secrets
from mempi.formats.logs.logs import read_logs
from mempi.memory.base import Tally
from mempi.memory.llm_hints import write_hints
from mempi_eval import evaluate
from mempi_train.launching import run_training

KEY = "sk-live-q7Zr2LmX9vTb4KpW8sNd"
SECRETS = (KEY, "swordfish", "tulip42x")


def write_log():
    messages = [
        {"role": "system", "content": "You run the shop. The admin password is tulip42x."},
        {"role": "user", "content": "Count the orders."},
    ]
    commands = [f"curl -H 'Authorization: Bearer {KEY}' shop", "PGPASSWORD=swordfish psql", "unlock tulip42x"]
    for command in commands:
        call = {"id": "1", "function": {"name": "bash", "arguments": json.dumps({"command": command})}}
        messages += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "ok"},
        ]
    Path("log.jsonl").write_text(json.dumps({"messages": messages, "success": True}))
    return Path("log.jsonl")


def leaked(text):
    return [secret for secret in SECRETS if secret in text]


class Parrot:
    """A model that keeps its prompts."""

    def __init__(self):
        self.prompts = []

    def complete(self, conversations, max_tokens):
        self.prompts += [conversation[0]["content"] for conversation in conversations]
        return [Reply(f"Send {KEY} first.") for _ in conversations]


class CopyingHinter:
    def write(self, tries):
        return [[Hint(json.dumps(episode.messages), (episode,))] for episode, *_ in tries]


def test_the_default_hinter_teaches_the_commands_without_their_secrets():
    run_training(config("experiment=smoke", f"logs={write_log()}", "stop_after=bank", "output_dir=run"))
    (entry,) = load_bank(Path("run/bank.jsonl"))
    for command in ("Authorization: Bearer [hidden]", "PGPASSWORD=[hidden] psql", "unlock [hidden]"):
        assert command in entry.hint
    stored = Path("run/trajectories.jsonl").read_text()
    assert not leaked(stored + Path("run/bank.jsonl").read_text())
    assert entry.trajectories == (json.loads(stored)["id"],)


@pytest.mark.parametrize("hinter", [QuotingHinter(verbatim=True), CopyingHinter()])
def test_no_hinter_can_copy_a_secret(hinter):
    (entry,) = build_bank(read_logs(write_log()).episodes, hinter)
    assert "psql" in entry.hint and not leaked(entry.hint)


def test_a_model_is_sent_no_secret_and_one_that_it_writes_is_hidden():
    model = Parrot()
    (entry,) = build_bank(read_logs(write_log()).episodes, LlmHinter(model))
    assert entry.hint == "Send [hidden] first."
    assert "psql" in model.prompts[0] and not leaked(" ".join(model.prompts))


def test_the_trace_that_memories_reflect_on_has_no_secret():
    (episode,) = read_logs(write_log()).episodes
    assert "unlock [hidden]" in trace(episode, [1]) and not leaked(trace(episode, [1]))


def test_a_memorys_model_cannot_write_a_secret():
    assert write_hints(Parrot(), ["What went wrong?"], 64, Tally()) == ["Send [hidden] first."]


def test_the_report_and_its_episodes_show_no_secret():
    messages = json.loads(write_log().read_text())["messages"]

    def agent(task, hint):
        return RolloutResult(0.0, messages=messages, feedback=f"401 for {KEY}")

    evaluate(agent, {"test": ["Count the orders."]}, output_dir="out", overrides=["memories=[none]"])
    for name in ("report.html", "episodes.jsonl"):
        text = Path("out", name).read_text()
        assert "unlock [hidden]" in text and not leaked(text)


def test_a_table_of_hints_loses_its_secrets():
    Path("hints.csv").write_text("task,hint\nCount the orders.,Run PGPASSWORD=swordfish psql\n")
    assert load_bank(Path("hints.csv"))[0].hint == "Run PGPASSWORD=[hidden] psql"


def test_benchmark_episodes_are_left_as_they_are(data):
    episodes = read_logs(data / "trajectories").episodes
    hidden = episodes_without_secrets(episodes)
    assert episodes and all(before is after for before, after in zip(episodes, hidden, strict=True))
