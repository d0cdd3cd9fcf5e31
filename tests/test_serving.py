"""`mempi-serve` as a process, with real clients, in front of scripted and real endpoints on loopback."""

import json
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from conftest import need_module
from endpoints import FakeEndpoint, refused
from helpers import config, shake, tiny_guide

from mempi import MempiError
from mempi.finetuning.sft import fine_tune
from mempi.serving.listener import listen
from mempi.types import Entry
from mempi_train.commands.serve import serve

KEY = {"Authorization": "Bearer letmein"}


@contextmanager
def serving(*options, **variables):
    need_module("fastapi")
    command = [Path(sys.executable).with_name("mempi-serve"), "port=0", *options]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    with process:
        try:
            yield next(found[1] for line in process.stderr if (found := re.search(r"serving on (\S+)", line)))
        finally:
            process.terminate()
    assert process.returncode == 0


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    import httpx

    guide, folder = shake(tiny_guide(), 0.2), tmp_path_factory.mktemp("served") / "guide"
    tasks = [f"task {number**3}" for number in range(64)]
    guide.threshold = sum(sorted(guide.advise(task).speak_probability for task in tasks)[31:33]) / 2
    guide.save_pretrained(folder)
    with FakeEndpoint() as upstream:
        options = (
            f"checkpoint={folder}",
            f"proxy.upstream={upstream.url}",
            "proxy.upstream_key_env=UP",
            "max_request_mib=0.1",
        )
        with (
            serving(*options, MEMPI_API_KEY="letmein", UP="theirs") as url,
            httpx.Client(base_url=url, headers=KEY, timeout=60) as client,
        ):
            yield client, upstream, {task: guide.advise(task) for task in tasks}


def chat(client, content, **more):
    return client.post(
        "/v1/chat/completions", json={"model": "m", "messages": [{"role": "user", "content": content}], **more}
    )


def test_32_clients_get_what_one_gets(served):
    client, _, expected = served

    def ask(task):
        return client.post("/v1/guidance", json={"inputs": [{"task": task}]}).raise_for_status().json()["guidance"][0]

    with ThreadPoolExecutor(32) as clients:
        given = list(clients.map(ask, expected))
    assert [each["text"] for each in given] == [each.text for each in expected.values()]
    probabilities = [each.speak_probability for each in expected.values()]
    assert [each["speak_probability"] for each in given] == pytest.approx(probabilities, abs=1e-5)
    batch = client.post("/v1/guidance", json={"inputs": [{"task": task} for task in expected]})
    assert [{**each, "id": None} for each in batch.json()["guidance"]] == [{**each, "id": None} for each in given]


def test_32_clients_through_the_proxy_each_get_their_own_hint(served):
    client, upstream, expected = served
    upstream.requests.clear()
    with ThreadPoolExecutor(32) as clients:
        replies = list(clients.map(lambda task: chat(client, task).raise_for_status(), expected))
    assert [r.headers["x-mempi-hint"] for r in replies] == [
        "given" if e.text else "abstained" for e in expected.values()
    ]
    wanted = {f"Hint: {each.text}\n\n{task}" if each.text else task for task, each in expected.items()}
    assert {request["messages"][0]["content"] for request in upstream.requests} == wanted
    assert set(upstream.keys) == {"Bearer theirs"}


def test_tools_streams_and_errors_pass_through(served):
    client, upstream, expected = served
    task, hint = next((task, each.text) for task, each in expected.items() if each.text)
    events = 'data: {"choices": [{"delta": {"tool_calls": [{"id": "1"}]}}]}\n\ndata: [DONE]\n\n'
    busy = refused(429, "slow down", Retry_After="7", X_Should_Retry="false")
    upstream.script = [(200, events, {"Content-Type": "text/event-stream"}), busy]
    tools = [{"type": "function", "function": {"name": "look"}}]
    reply = chat(client, [{"type": "text", "text": "Go."}], tools=tools, stream=True, mempi={"task": task})
    assert (reply.text, reply.headers["content-type"]) == (events, "text/event-stream")
    content = [{"type": "text", "text": f"Hint: {hint}\n\nGo."}]
    assert upstream.requests[-1] == {
        "model": "m",
        "messages": [{"role": "user", "content": content}],
        "tools": tools,
        "stream": True,
    }
    reply = chat(client, "Go.")
    assert (reply.status_code, reply.headers["retry-after"], reply.headers["x-should-retry"]) == (429, "7", "false")


def test_if_the_guide_fails_the_request_goes_on_without_a_hint(served):
    client, upstream, _ = served
    reply = chat(client, "too long " * 500)
    assert (reply.status_code, reply.headers["x-mempi-hint"]) == (200, "failed")
    assert upstream.requests[-1]["messages"][0]["content"] == "too long " * 500


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ("{", 400, "send JSON"),
        ("[" * 50_000, 400, "send JSON"),
        ({"inputs": [{"task": "a"}, {"task": 5}]}, 400, "inputs[1] needs a task"),
        ({"inputs": [{"task": "a", "screenshot": "?"}]}, 400, "not base64"),
        ({"inputs": [{"task": "a" * 5000}]}, 400, "max_prompt_tokens"),
        ({"inputs": [{"task": "a"}] * 257}, 400, "at most 256 inputs"),
        ({"inputs": [{"task": "a" * 200_000}]}, 413, "at most 104,857 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_requests(body, status, message, served):
    reply = served[0].post(
        "/v1/guidance", content=iter([(body if isinstance(body, str) else json.dumps(body)).encode()])
    )
    assert reply.status_code == status and message in reply.json()["error"]["message"]


def test_the_key_guards_all_but_health(served):
    wrong = {"Authorization": "Bearer no"}
    routes = [("GET", "/health"), ("POST", "/v1/guidance"), ("GET", "/v1/models"), ("POST", "/v1/chat/completions")]
    assert [served[0].request(*route, headers=wrong).status_code for route in routes] == [200, 401, 401, 401]
    assert served[0].get("/v1/%2e%2e/admin").status_code == 404


def test_the_page_is_off_unless_asked_for(served):
    client, *_ = served
    assert client.get("/").status_code == client.post("/preview", json={"task": "x"}).status_code == 404


def test_other_addresses_need_a_key(monkeypatch):
    need_module("fastapi")
    monkeypatch.delenv("MEMPI_API_KEY", raising=False)
    with pytest.raises(MempiError, match="set a key"):
        serve(config("checkpoint=absent", "host=0.0.0.0", name="serve"))


def test_a_reply_does_not_wait_for_an_acknowledgement():
    with (
        listen("127.0.0.1", 0) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_the_openai_client_reaches_a_real_server_and_the_hint_arrives(real_server):
    import openai

    guide = tiny_guide(max_hint_tokens=24)
    fine_tune(
        guide,
        [Entry("What is the password?", "", "The password is mango.")],
        epochs=150,
        learning_rate=1e-2,
        batch_size=1,
        seed=0,
    )
    guide.save_pretrained("guide")
    url, model = real_server
    asked = {"model": model, "messages": [{"role": "user", "content": "What is the password?"}], "max_tokens": 16}

    def answer(base_url):
        chunks = openai.OpenAI(base_url=base_url, api_key="none").chat.completions.create(**asked, stream=True)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)

    with serving("checkpoint=guide", f"proxy.upstream={url}") as proxy:
        assert "mango" in answer(f"{proxy}/v1").lower() and "mango" not in answer(url).lower()
        with pytest.raises(openai.PermissionDeniedError):
            openai.OpenAI(base_url=f"{proxy}/v1", api_key="none", default_headers={"Origin": "null"}).models.list()
