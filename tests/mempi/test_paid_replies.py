"""An endpoint is checked before it is paid, and no reply is paid for twice."""

from threading import Barrier

import pytest
from endpoints import FakeEndpoint, called, refused, said

from mempi import MempiError
from mempi.agents.endpoint import Endpoint
from mempi.errors import SpendingCapError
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
