"""An endpoint is checked before it is paid, and no reply is paid for twice."""

import shutil
from dataclasses import replace
from pathlib import Path
from threading import Barrier

import pytest
from endpoints import FakeEndpoint, called, refused, said
from helpers import evaluated

from mempi import MempiError, Observation, Task, Turn
from mempi.agents.react import ReactAgent
from mempi.errors import SpendingCapError
from mempi.llm.endpoint import Endpoint
from mempi.utils.spending import SpendingMeter


def asked(*texts):
    return [[{"role": "user", "content": str(text)}] for text in texts]


def echo(body):
    return said(f"about {body['messages'][-1]['content']}")


def test_a_cap_loses_no_reply_even_in_flight(endpoint, tmp_path):
    together = Barrier(4, timeout=20)
    endpoint.answer = lambda body: together.wait() * () or echo(body)
    meter = SpendingMeter(max_tokens=1)  # the first reply reaches it, while three more are on their way
    with pytest.raises(SpendingCapError), meter.journal.kept_in(tmp_path / "journal"):
        Endpoint("m", endpoint.url, concurrency=4, meter=meter).complete(asked(*range(10)), max_tokens=9)
    assert len(endpoint.requests) == 4

    endpoint.answer = echo
    meter = SpendingMeter()
    with meter.journal.kept_in(tmp_path / "journal"):
        replies = Endpoint("m", endpoint.url, meter=meter).complete(asked(*range(10)), max_tokens=9)
    assert [(reply.text, reply.tokens) for reply in replies] == [(f"about {number}", 110) for number in range(10)]
    assert (len(endpoint.requests), meter.spent["requests"]) == (10, 6)


def test_a_journaled_reply_answers_only_the_same_request_and_needs_no_budget(endpoint, tmp_path):
    def ask(meter, url=endpoint.url, model="m", text="a", extra_body=None, **options):
        model = Endpoint(model, url, extra_body=extra_body, meter=meter)
        return model.complete(asked(text), **{"max_tokens": 9, **options})

    endpoint.script = [called("view", '{"path": "/"}')]
    meter = SpendingMeter()
    with pytest.raises(KeyboardInterrupt), meter.journal.kept_in(tmp_path / "journal"):
        first = ask(meter)
        raise KeyboardInterrupt
    spent = SpendingMeter(max_tokens=0)
    changes = {"url": f"{endpoint.site}/v2", "model": "n", "text": "b", "extra_body": {"top_k": 1}}
    changes |= {"max_tokens": 8, "temperature": 0.5, "seed": 1, "tools": [{"type": "function"}]}
    with spent.journal.kept_in(tmp_path / "journal"):
        for name, value in changes.items():
            with pytest.raises(SpendingCapError):
                ask(spent, **{name: value})
        assert ask(spent) == first
    assert (first[0].calls[0].name, len(endpoint.requests)) == ("view", 1)


@pytest.mark.parametrize(
    ("answer", "message", "requests"),
    [
        (refused(404, "no such thing"), "check base_url and model", 1),
        (refused(400, "m is not something we serve"), "not something we serve.*check model", 1),
        (refused(400, "Invalid model: m"), "check base_url and model", 1),
        (refused(401), r"check the key in \$OPENAI_API_KEY", 1),
        (refused(402), "out of credit", 1),
        (refused(503, "warming up"), "warming up.*check base_url", 3),
        ((200, "<html>", {}), "check base_url", 3),
    ],
)
def test_a_check_names_the_cause(endpoint, answer, message, requests):
    endpoint.answer = lambda _: answer
    with pytest.raises(MempiError, match=message):
        Endpoint("m", endpoint.url, backoff_seconds=0).check()
    assert len(endpoint.requests) == requests


def test_a_check_names_an_address_where_nothing_listens():
    with FakeEndpoint() as closed:
        model = Endpoint("m", closed.url, backoff_seconds=0)
    with pytest.raises(MempiError, match=f"{closed.server_port}.*check base_url"):
        model.check()


def test_a_check_passes_a_hiccup_and_a_silent_thinker_and_is_neither_metered_nor_kept(endpoint, tmp_path):
    endpoint.script = [refused(503), said(None, "length")]
    meter = SpendingMeter(max_tokens=0)
    model = Endpoint("m", endpoint.url, backoff_seconds=0, meter=meter)
    with meter.journal.kept_in(tmp_path / "journal"):
        model.check()
        assert not (tmp_path / "journal").exists()
    assert (len(endpoint.requests), meter.spent["requests"]) == (2, 0)


@pytest.mark.parametrize("key", ["e", "token"])
def test_a_placeholder_key_leaves_messages_readable(endpoint, monkeypatch, key):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    endpoint.script = [refused(401, "The token has expired")]
    with pytest.raises(MempiError, match="The token has expired"):
        Endpoint("m", endpoint.url).complete(asked("a"), max_tokens=9)


def test_a_cache_answers_a_later_run(endpoint):
    options = [*endpoint.options, "agent.deterministic=true", "agent.cache=kept/replies.db", "max_tasks.test=3"]
    rows = []
    for _ in range(2):
        rows += evaluated(*options, "rollout.max_steps=2")["results"]
        shutil.rmtree("out")
    assert [row["usage"]["requests"] for row in rows] == [6, 0]
    assert rows[0]["agent_tokens"] == rows[1]["agent_tokens"] > 0


def test_a_cache_tells_apart_all_but_the_seeds_of_greedy_turns(endpoint):
    def requests_after(turn, **options):
        options = {"model": "m", "base_url": endpoint.url, "deterministic": True, "cache": "replies.db", **options}
        assert ReactAgent(**options).act([turn]) == ["look"]
        return len(endpoint.requests)

    turn = Turn(Task("t", "Find the lamp."), "A room.", (), Observation("A room."))
    assert [requests_after(replace(turn, seed=seed)) for seed in (1, 2)] == [1, 1]
    assert [requests_after(replace(turn, seed=seed, temperature=1.0)) for seed in (1, 2, 1)] == [2, 3, 3]
    assert requests_after(replace(turn, hint="Look up.")) == 4
    assert requests_after(turn, model="n") == 5
    assert requests_after(turn, thinking_tokens=9) == 6
    assert requests_after(turn, chat_template_kwargs={"enable_thinking": False}) == 7


@pytest.mark.parametrize(
    ("deterministic", "message"), [(False, "agent.deterministic=true"), (True, "cannot use notes")]
)
def test_a_cache_needs_a_deterministic_agent_and_a_file_of_its_own(endpoint, deterministic, message):
    Path("notes").write_text("These are not replies.")
    with pytest.raises(MempiError, match=message):
        ReactAgent(model="m", base_url=endpoint.url, deterministic=deterministic, cache="notes")
    assert Path("notes").read_text() == "These are not replies."
