import json
import re
from dataclasses import replace
from pathlib import Path
from threading import Barrier, Event

import pytest
from endpoints import refused, said
from helpers import config, evaluated, read_jsonl
from hypothesis import given
from hypothesis import strategies as st

from mempi import MempiError, Observation, Step, Task, Turn, read_episodes
from mempi.agents.parsing import parse_reply
from mempi.agents.react import ReactAgent
from mempi.errors import SpendingCapError
from mempi.llm import rate_limiter
from mempi.llm.connection import EndpointError
from mempi.llm.endpoint import CHECK, Endpoint
from mempi_train.launching import run_training

TURN = Turn(Task("t", "Find the lamp."), "A room.", (), Observation("A room.", ("look", "go north")))


def agent(endpoint, **options):
    return ReactAgent(model="m", base_url=endpoint.url, **{"backoff_seconds": 0, "retries": 2, **options})


@pytest.mark.parametrize(
    "fault",
    [refused(429), refused(500), refused(503), (200, "<html>", {}), (200, "{}", {}), (200, "[]", {}), said(None)],
    ids=str,
)
def test_a_bad_reply_is_retried_and_then_a_fault_of_that_turn(endpoint, fault):
    endpoint.script = [fault] * 5
    failed, recovered = agent(endpoint, concurrency=1).act([TURN, TURN])
    assert isinstance(failed, EndpointError)
    assert (recovered, len(endpoint.requests)) == ("look", 6)


def test_retry_after_holds_back_every_thread(endpoint, monkeypatch):
    pauses = []
    monkeypatch.setattr(rate_limiter.RateLimiter, "pause", lambda _, seconds: pauses.append(seconds))
    endpoint.script = [refused(429, Retry_After=value) for value in ("7", "Fri, 01 Jan 2100 00:00:00 GMT", "soon")]
    endpoint.script.append(refused(429, Retry_After="2", Retry_After_Ms="1500"))
    assert agent(endpoint, retries=4).act([TURN]) == ["look"]
    assert pauses == [7, 300, 0, 1.5]


@pytest.mark.parametrize("code", ["insufficient_quota", "credit_balance_exhausted", "project_spend_limit_exceeded"])
def test_a_billing_error_stops_at_once(endpoint, code):
    endpoint.script = [(429, json.dumps({"error": {"code": code}}), {})]
    with pytest.raises(SpendingCapError, match="out of credit"):
        agent(endpoint).act([TURN])


@pytest.mark.parametrize(
    "fault",
    [
        refused(429, "Request too large for m on tokens per min (TPM): Limit 30000, Requested 37313."),
        refused(400, "The input token count (9) exceeds the maximum number of tokens allowed (8)."),
        refused(500, "request is bigger than the available context size"),
        refused(200, "Your input is too long for this model"),
        (200, json.dumps({"choices": [{"error": {"code": 413}, "message": {"content": ""}}]}), {}),
        refused(400, "prompt plus max_tokens exceeds the model's context"),
        refused(422, "`inputs` tokens + `max_new_tokens` must be <= 8"),
    ],
    ids=["minute", "context", "500", "200", "in a choice", "other words", "sum"],
)
def test_a_prompt_that_can_never_pass_is_shortened(endpoint, fault):
    endpoint.script = [fault]
    assert agent(endpoint, retries=0).act([TURN]) == ["look"]
    assert ["A room." in json.dumps(body) for body in endpoint.requests] == [True, False]


@pytest.mark.parametrize(
    "fault",
    [
        refused(504, "upstream took too long"),
        refused(500, "context deadline exceeded"),
        refused(429, "Too many tokens, please wait"),
        refused(200, "overloaded"),
    ],
    ids=str,
)
def test_a_passing_fault_is_no_overflow(endpoint, fault):
    endpoint.script = [fault]
    assert agent(endpoint).act([TURN]) == ["look"]
    assert endpoint.requests[0] == endpoint.requests[1]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (refused(400, "Your credit balance is too low; buy more."), "out of credit"),
        (refused(400, "Budget has been exceeded"), "out of credit"),
        ((200, json.dumps({"error": {"code": 402}}), {}), "out of credit"),
        (refused(400, "API key expired."), "check the key"),
        (refused(500, "AuthenticationError from the provider"), "check the key"),
        (refused(400, "The model `m` does not exist"), "check base_url and model"),
    ],
    ids=str,
)
def test_an_accounts_fault_stops_at_once_whatever_its_status(endpoint, fault, message):
    endpoint.answer = lambda _: fault
    with pytest.raises(MempiError, match=message):
        agent(endpoint, concurrency=1).act([TURN] * 5)
    assert len(endpoint.requests) == 1


def test_an_error_that_echoes_a_task_about_money_does_not_stop_the_run(endpoint):
    endpoint.answer = lambda body: refused(400, f"cannot take {body['messages']}")
    (failed,) = agent(endpoint).act([replace(TURN, hint="Warn of insufficient funds or an invalid API key.")])
    assert isinstance(failed, EndpointError)


def test_a_finished_batch_does_not_stop_a_later_request(endpoint):
    model, messages = Endpoint("m", endpoint.url), [{"role": "user", "content": "Go."}]
    assert model.complete([messages], max_tokens=5) == [model.reply(messages, 5, 0.0, 0)]


def test_pacing(monkeypatch):
    clock, stop = [100.0], Event()
    monkeypatch.setattr(rate_limiter.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(stop, "wait", lambda seconds: clock.__setitem__(0, clock[0] + seconds))
    pacer, starts = rate_limiter.RateLimiter(requests_per_minute=60, tokens_per_minute=600), []
    for tokens in (1, 50, 1, 1):
        pacer.wait_turn(tokens, stop)
        starts.append(clock[0])
        if len(starts) == 3:
            pacer.pause(30)
    assert starts == pytest.approx([100, 101, 106, 136])


def test_requests_run_at_once(endpoint):
    together = Barrier(4, timeout=20)
    endpoint.answer = lambda _: together.wait() * () or said("look")
    assert agent(endpoint, concurrency=4, retries=0).act([TURN] * 8) == ["look"] * 8


def test_rejected_options_are_dropped_for_good(endpoint):
    endpoint.script = [
        refused(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."),
        refused(400, "Unsupported value: 'temperature' does not support 0.0"),
    ]
    assert agent(endpoint, concurrency=1, retries=0).act([TURN, TURN]) == ["look"] * 2
    assert [set(body) for body in endpoint.requests[2:]] == [{"model", "messages", "max_completion_tokens"}] * 2


def test_a_refused_prompt_costs_only_its_own_reply(endpoint):
    endpoint.answer = lambda body: refused(422, f"bad input: {body}") if "odd" in str(body) else said("fine")
    asked = [[{"role": "user", "content": text}] for text in ("odd", "plain")]
    replies = Endpoint("m", endpoint.url, concurrency=1).complete(asked, max_tokens=5)
    assert [reply.text for reply in replies] == ["", "fine"]
    assert {"temperature", "max_tokens"} <= set(endpoint.requests[-1])


def test_an_overflow_sheds_old_steps_and_keeps_the_task_and_the_hint(endpoint):
    def answer(body):
        long = len(json.dumps(body["messages"][1:])) > 1500
        return (
            refused(400, "This model's maximum context length is 8 tokens; lower max_tokens") if long else said("look")
        )

    endpoint.answer = answer
    history = tuple(Step(f"step {number}", "x" * 500) for number in range(9))
    assert agent(endpoint).act([replace(TURN, history=history, hint="Go {task}.")]) == ["look"]
    shown = json.dumps(endpoint.requests[-1])
    assert all(text in shown for text in ("Find the lamp.", "Hint: Go {task}.", "step 8", "max_tokens"))
    assert "step 1" not in shown


def test_a_model_that_thinks_until_it_is_cut_off_gives_no_action(endpoint):
    endpoint.script = [said(None, "length")] * 2
    assert agent(endpoint).act([TURN]) == [""]
    endpoint.script = [
        refused(400, "Unsupported parameter: 'max_tokens'."),
        *[refused(400, "Could not finish the message because max_tokens or model output limit was reached.")] * 2,
    ]
    thinker = agent(endpoint, max_tokens=9, thinking_tokens=100)
    assert (thinker.act([TURN]), thinker.endpoint.meter.spent["output_tokens"]) == ([""], 9 + 109)


@pytest.mark.parametrize(
    ("status", "message"), [(401, r"check the key in \$MY_KEY"), (404, "check base_url and model")]
)
def test_a_wrong_key_or_model_stops_at_once_and_hides_the_key(endpoint, monkeypatch, status, message):
    monkeypatch.setenv("MY_KEY", "sk-secret")
    endpoint.answer = lambda _: refused(status, "Incorrect key sk-secret")
    with pytest.raises(MempiError, match=message) as stop:
        agent(endpoint, api_key_env="MY_KEY").act([TURN])
    assert "sk-secret" not in str(stop.value)
    assert endpoint.keys == ["Bearer sk-secret"]


def test_the_key_reaches_no_file_or_log(endpoint, monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    endpoint.script = [refused(500, "sk-secret is unwell")] * 3
    results = evaluated(
        *endpoint.options,
        "agent.retries=0",
        "rollout.retries=0",
        "rollout.batch_size=2",
        "agent.concurrency=1",
        "max_tasks.test=4",
    )
    assert results["results"][0]["faults"] == 3
    written = caplog.text + "".join(path.read_text() for path in Path("out").rglob("*") if path.is_file())
    assert "is unwell" in written and "sk-secret" not in written


@pytest.mark.parametrize(
    ("options", "message"),
    [({"base_url": "http://me:pass@127.0.0.1/v1"}, "base_url must"), ({"api_key_env": "sk-abc"}, "not the key")],
)
def test_a_secret_in_the_config_is_refused(endpoint, options, message):
    with pytest.raises(MempiError, match=message):
        Endpoint(**{"model": "m", "base_url": endpoint.url, **options})


def test_each_family_has_its_prompt_and_a_screenshot_can_be_sent(endpoint):
    page = Observation("[1] button 'Go'", ('click button "Go"',), b"png")
    turns = [
        replace(TURN, task=Task("t", "g", family), observation=page)
        for family in ("web", "terminal", "database", "mine")
    ]
    agent(endpoint, concurrency=1, vision=True, prompts={"database": "Mine."}).act(turns)
    systems = [body["messages"][0]["content"] for body in endpoint.requests]
    assert all(
        word in text for word, text in zip(("click('id')", "```bash", "Mine.", "text world"), systems, strict=True)
    )
    assert endpoint.requests[0]["messages"][-1]["content"][1]["image_url"]["url"] == "data:image/png;base64,cG5n"


def paid(endpoint):
    """Its requests, but for the checks at the start of a run."""
    return [body for body in endpoint.requests if body["messages"] != CHECK.messages]


def wander(body):
    """Answers as an agent with the first action, or as a hinter."""
    listed = re.search(r"Admissible actions:\n(.*)", body["messages"][-1]["content"])
    return said(f"Action: {listed[1]}" if listed else "Try the attic.")


def test_a_cap_on_cost_is_planned_for_and_every_episode_has_its_cost(endpoint):
    endpoint.answer = wander
    options = ["experiment=smoke", *endpoint.options, "agent.input_price=1e4", "agent.concurrency=1"]
    options += ["memories=[none,retrieval,distilled,mempi_forced,mempi]"]
    options += ["rollout={batch_size:1,max_steps:1}", "collect.source=explore", "collect.tries=2", "hinter=llm"]
    options += [
        "hinter.model.name=tiny",
        "hinter.max_tokens=4",
        "algo.steps=4",
        "algo.validate_every=4",
        "algo.save_every=9",
    ]
    with pytest.raises(SpendingCapError, match="too small"):
        run_training(config(*options, "output_dir=out", "spending.max_cost=9"))
    assert len(paid(endpoint)) == 4  # which showed what an episode costs
    run_training(config(*options, "output_dir=out", "spending.max_cost=75"))
    results = json.loads(Path("out/results.json").read_text())
    assert len(results["results"]) == 5 and 40 < results["usage"]["cost"] == len(paid(endpoint)) <= 75
    assert [row.cost for row in read_episodes("out")] == [1] * len(paid(endpoint))


def test_a_cap_needs_prices(endpoint):
    with pytest.raises(MempiError, match="needs the input_price"):
        evaluated(*endpoint.options, "spending.max_cost=1")


def test_the_hinter_and_the_final_agent_may_be_endpoints(endpoint):
    endpoint.answer = wander
    where = [f"{part}.base_url={endpoint.url}" for part in ("hinter.model", "eval_agent")]
    names = ["hinter=openai", "hinter.model.model=teacher", "agent@eval_agent=openai", "eval_agent.model=strong"]
    run_training(config("experiment=smoke", *names, *where, "output_dir=run", "memories=[none]"))
    assert {entry["hint"] for entry in read_jsonl("run/bank.jsonl")} == {"Try the attic."}
    (row,) = json.loads(Path("run/results.json").read_text())["results"]
    played = sum(len(episode["steps"]) for episode in read_jsonl("run/episodes.jsonl"))
    assert sum(body["model"] == "strong" for body in paid(endpoint)) == played == row["usage"]["requests"]
    assert row["usage"]["input_tokens"] == 100 * played


@pytest.mark.parametrize(
    ("family", "reply", "action"),
    [
        ("web", "Thought: click(it) now.\nAction: fill('7', 'a (b)')\nclick('8')", "fill('7', 'a (b)')"),
        ("web", 'I will do this:\n```python\nclick("12")\n```', 'click("12")'),
        ("web", "<think>click('1')</think>No idea.", "No idea."),
        ("terminal", "Thought: look.\nAction:\n```bash\ncd /\nls *\n```\nAction: finish", "cd /\nls *"),
        ("terminal", "Think: done\r\n\r\nAct: answer(220)", "answer: 220"),
        ("terminal", "Act: bash\n\n```bash\nls\n```", "ls"),
        ("terminal", "**Action:** finish.", "finish"),
        ("terminal", "Action: ls *", "ls *"),
        ("terminal", "Thought: I wonder.", ""),
        ("database", "Action: Operation\n```sql\nSELECT `a b` FROM t;\n```", "SELECT `a b` FROM t;"),
        ("database", "Action: SELECT * FROM `a b`", "SELECT * FROM `a b`"),
        ("database", 'Action: Answer\nFinal Answer: ["a"]', 'answer: ["a"]'),
        ("text", "Action: dance\nObservation: Nothing.\nAction: look", "dance"),
        ("database", "Action: answer: [('a', 1),\n ('b', 2)]\n\nDone!", "answer: [('a', 1),\n ('b', 2)]"),
        ("terminal", "Action: answer:\n```\n42\n```", "answer: 42"),
        ("terminal", "**Answer:** `42`\nThat is all.", "answer: 42"),
        ("terminal", "answer: */5 * * * *", "answer: */5 * * * *"),
        ("text", "Thought: ```look```?\nAction: go north", "go north"),
        ("text", "```\nAction: dance\n```", "dance"),
        ("text", "", ""),
    ],
)
def test_parsing_by_family(family, reply, action):
    assert parse_reply(reply, family, TURN.observation.actions) == action


PIECES = ["Action:", "answer", "finish", "```", "bash", "click(", ")", "'", "\n", " ", ":", "\0", "*", "Thought:"]


@given(st.lists(st.sampled_from(PIECES), max_size=25), st.sampled_from(["web", "terminal", "text"]))
def test_any_reply_parses_to_no_more_than_it_said(pieces, family):
    reply = "".join(pieces)
    assert parse_reply(reply, family).removeprefix("answer: ") in reply
