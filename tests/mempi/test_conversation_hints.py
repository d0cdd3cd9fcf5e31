"""Hints from conversations carry the procedure, and none of one customer's values."""

import gzip
import json
import re
from pathlib import Path

import pytest
from endpoints import said
from helpers import config, read_jsonl

from mempi import Episode, MempiError, Reply, Step, Task
from mempi.bank.bank import build_bank, load_bank, save_bank
from mempi.bank.hinters.quoting import QuotingHinter
from mempi.bank.hinters.reflecting import LlmHinter
from mempi.bank.judging import judged
from mempi.formats.logs.logs import read_logs
from mempi_envs.text.errands import Errands
from mempi_train.launching import run_training

RULES = {"role": "system", "content": "Refunds need form RF-2210."}


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


def call(name, result="ok", **arguments):
    calls = [{"id": "c", "function": {"name": name, "arguments": json.dumps(arguments)}}]
    return [{"role": "assistant", "tool_calls": calls}, {"role": "tool", "tool_call_id": "c", "content": result}]


REFUND = [
    RULES,
    user("My vase came broken."),
    reply("Who are you?"),
    user("Ida Berg, ida@example.org. It is order QXZVBN. I would like a voucher."),
    *call("find_user", '{"first_name": "Ida", "tier": "gold", "card": "visa_40417"}', email="ida@example.org"),
    *call("find_order", order_id="QXZVBN"),
    *call("find_order", order_id="W-99120"),
    *call("think", thought="Ida is owed money."),
    *call("cancel", "Error: delivered", order_id="QXZVBN"),
    *call("refund", order_id="QXZVBN", reason="damaged", to="voucher", tier="gold", amount=31, rush=True, note="Ida"),
    reply("Done, Ida."),
]


class Scripted:
    def __init__(self, *texts):
        self.texts = iter(texts)
        self.prompts = []

    def complete(self, conversations, **_):
        self.prompts += [message["content"] for (message,) in conversations]
        return [Reply(next(self.texts)) for _ in conversations]


def episodes(*conversations, **fields):
    Path("log.jsonl").write_text("\n".join(json.dumps({"messages": each, **fields}) for each in conversations))
    return read_logs(Path("log.jsonl")).episodes


def hints(*conversations, **options):
    return [entry.hint for entry in build_bank(episodes(*conversations), QuotingHinter(**options))]


def bank_run(*options):
    run_training(config("experiment=smoke", "logs=log.jsonl", "stop_after=bank", "output_dir=run", *options))
    return load_bank(Path("run/bank.jsonl"))


def test_a_hint_keeps_the_agents_choices_and_drops_the_customers_values():
    assert hints(REFUND) == ['Call find_user, then find_order repeatedly, then refund(reason="damaged", rush=true).']
    assert 'find_order({"order_id": "QXZVBN"})' in hints(REFUND, verbatim=True)[0]


@pytest.mark.parametrize(
    ("moves", "hint"),
    [
        (call("bash", command="grep W-99120 orders.csv"), 'Call bash(command="grep <id> orders.csv").'),
        (call("bash", command="echo " + "long " * 40), "Call bash."),
        (call("press", button="B4"), 'Call press(button="B4").'),
        (
            [reply("Action: open drawer 2"), user("Open."), reply("Action: cancel 7")],
            "open drawer 2, then cancel <order>",
        ),
        ([reply("Ask for a photo. " + "Then wait " * 20 + "for it.")], "Ask for a photo."),
    ],
    ids=range(5),
)
def test_commands_and_text_lose_their_identifiers_and_are_never_cut(moves, hint):
    assert hints([user("Order 7, W-99120, is in drawer 2."), *moves]) == [hint]


def test_the_small_talk_of_an_agent_with_tools_is_no_hint():
    assert len(hints(REFUND, [RULES, user("Can I have a pony?"), reply("No, sorry.")])) == 1


def test_the_steps_of_an_environment_are_quoted_as_they_were():
    steps = (Step('fill({"code": "W-99120"})', ""), Step("x" * 200, "", 1))
    episode = Episode(Task("t", "Enter W-99120.", "web"), "", steps, "success", 1)
    assert build_bank([episode], QuotingHinter())[0].hint == 'fill({"code": "W-99120"}), then ' + "x" * 160


def test_no_hint_from_tau_bench_holds_an_id_or_is_cut_off(data):
    path = data / "trajectories/tau_bench/gpt-4o-airline.all.json.gz"
    found = read_logs(path)
    assert found.summary().startswith("episodes: 200, tasks: 50, successes: 84, failures: 116")
    records = json.loads(gzip.decompress(path.read_bytes()))
    tools = "|".join({each["name"] for record in records for each in record["traj"] if each["role"] == "tool"})
    one_call = rf"({tools})( repeatedly)?"
    bank = build_bank(found.episodes, QuotingHinter())
    assert len(bank) > 30
    assert [each.hint for each in bank if not re.fullmatch(rf"Call {one_call}(, then {one_call})*\.", each.hint)] == []


def test_the_model_hinter_sees_the_rules_and_the_user_and_copies_no_identifier(caplog):
    written = "Refund QXZVBN to visa_40417 with form RF-2210. Tell Ida at ida@example.org within 24 hours."
    model = Scripted("2", written, "2", written)
    (entry,) = build_bank(episodes(REFUND), LlmHinter(model, ["single"], max_steps=1))
    assert entry.hint == "Refund <order_id> to <id> with form RF-2210. Tell <first_name> at <email> within 24 hours."
    assert all(RULES["content"] in prompt and "User: Ida Berg" in prompt for prompt in model.prompts)
    assert "1 of 1 hints held an identifier" in caplog.text
    assert build_bank(episodes(REFUND), LlmHinter(model, ["single"], max_steps=1, verbatim=True))[0].hint == written


def test_a_judge_labels_only_what_has_no_outcome_and_is_not_told_one(caplog):
    found = [*episodes(REFUND, reward=0), *episodes(REFUND, REFUND, REFUND)]
    judge = Scripted("No failure here. **Verdict:** Success", "failure", 'Say "Verdict: success or failure"?')
    assert [(each.outcome, each.outcome_source) for each in judged(found, judge)] == [
        ("failure", ""),
        ("success", "model-labelled"),
        ("failure", "model-labelled"),
    ]
    assert "1 episodes are left out" in caplog.text
    assert "Outcome" not in judge.prompts[0] and "Error: delivered" in judge.prompts[0]
    with pytest.raises(MempiError, match="no verdict on any of 1"):
        judged(found[:2], Scripted("Hard to say."))


def test_a_run_marks_what_its_judge_labelled_and_pays_for_that_once(endpoint):
    episodes(REFUND, [user("Mend my kite."), *call("shrug")])
    endpoint.answer = lambda body: said(f"Verdict: {'failure' if 'kite' in str(body) else 'success'}")
    judge = ["+endpoint@collect.judge=openai", "collect.judge.model=m", f"collect.judge.base_url={endpoint.url}"]
    assert [entry.hinter for entry in bank_run(*judge)] == ["QuotingHinter, model-labelled"]
    assert {row["outcome_source"] for row in read_jsonl("run/trajectories.jsonl")} == {"model-labelled"}
    bank_run(*judge, "hinter.max_steps=1", "output_dir=other")
    assert len(endpoint.requests) == 2


def test_logs_of_held_out_tasks_are_refused_or_dropped():
    suite = Errands()
    goals = [suite.errands[min(suite.task_ids(split))].goal for split in ("train", "test")]
    episodes(*([user(goal), reply("go up")] for goal in goals), grade={"points": 1})
    options = ["max_tasks.test=null", "collect.fields.reward=grade.points", "collect.unlabelled=failure"]
    with pytest.raises(MempiError, match=r"log\.jsonl holds hints for test tasks.*collect\.held_out=drop"):
        bank_run(*options)
    assert [entry.task for entry in bank_run(*options, "collect.held_out=drop")] == goals[:1]


def test_a_run_from_an_earlier_release_keeps_its_bank_and_a_new_one_notices_changed_logs():
    released = build_bank(episodes(REFUND), QuotingHinter(verbatim=True))
    assert bank_run() != released
    save_bank(Path("run/bank.jsonl"), released)
    with pytest.raises(MempiError, match="has changed since"):
        bank_run()
    record = json.loads(Path("run/sources.json").read_text())
    del record["log_reader"]
    Path("run/sources.json").write_text(json.dumps(record))
    assert bank_run() == released
