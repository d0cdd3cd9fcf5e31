"""The server under clients that leave, a guide that is overloaded and an upstream that hangs. Nothing here is timed."""

import asyncio
import json
import logging
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection, IncompleteRead
from pathlib import Path
from threading import Event, Thread

import pytest
from conftest import need_module
from helpers import tiny_guide

from mempi.serving import adviser
from mempi_configs.schema import ProxyConfig

PATIENCE = 60
STREAM_START = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n5\r\nhello\r\n"
WHOLE_REPLY = b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 2\r\n\r\n{}"


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class HeldGuide:
    """A real guide that works only while `free` is set, and notes the batches that it is given."""

    def __init__(self):
        self.guide = tiny_guide()
        self.guide.threshold = 0
        self.prompt = self.guide.prompt
        self.tokenizer = self.guide.tokenizer
        self.batch_tokens = self.guide.batch_tokens
        self.free = Event()
        self.batches = []

    def advise_batch(self, inputs):
        self.batches.append([task for task, *_ in inputs])
        assert self.free.wait(PATIENCE)
        return self.guide.advise_batch(inputs)


class Site:
    """Clients of a server, and its upstream: a bare socket, which answers only as a test tells it to."""

    def __init__(self, stack):
        self.stack = stack
        self.upstream = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.upstream.settimeout(PATIENCE)
        self.upstream_url = f"http://127.0.0.1:{self.upstream.getsockname()[1]}/v1"
        self.port = None

    def send(self, path, body=None, **headers):
        client = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        self.stack.callback(client.close)
        client.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        return client

    def ask(self, *tasks):
        return self.send("/v1/guidance", {"inputs": [{"task": task} for task in tasks]})

    def chat(self, task):
        return self.send("/v1/chat/completions", {"messages": [{"role": "user", "content": task}]})

    def waiting(self):
        client = self.send("/health")
        count = json.load(client.getresponse())["waiting"]
        client.close()
        return count

    def upstream_call(self, answer=b""):
        call = self.stack.enter_context(self.upstream.accept()[0])
        call.settimeout(PATIENCE)
        received = b""
        while not received.endswith(b"]}"):
            received += call.recv(2**16)
        call.sendall(answer)
        return call

    def verdict(self, task):
        client = self.chat(task)
        self.upstream_call(WHOLE_REPLY)
        reply = client.getresponse()
        assert (reply.status, reply.read()) == (200, b"{}")
        return reply.headers["x-mempi-hint"]


@contextmanager
def running(guide_timeout=10 * PATIENCE, **options):
    """A real uvicorn on a thread, so that a test can hold its guide."""
    need_module("fastapi")
    import uvicorn

    from mempi.serving.app import make_app
    from mempi.serving.proxy import Proxy

    with ExitStack() as stack, socket.create_server(("127.0.0.1", 0)) as listener:
        site, guide, usual = Site(stack), HeldGuide(), ProxyConfig()
        site.port = listener.getsockname()[1]
        proxy = Proxy(site.upstream_url, "", True, usual.task_pattern, usual.template, guide_timeout, 10 * PATIENCE)
        app = make_app(guide, "", 2**20, 256, proxy, **options)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None))
        thread = Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield site, guide
        finally:
            guide.free.set()
            stack.close()
            server.should_exit = True
            thread.join(PATIENCE)
    assert not thread.is_alive()


def occupy(site, guide):
    client = site.ask("first")
    wait_for(lambda: guide.batches)
    return client


def test_inputs_leave_the_queue_with_their_last_client():
    with running() as (site, guide):
        first = occupy(site, guide)
        staying = site.ask("shared")
        wait_for(lambda: site.waiting() == 1)
        leaving = [site.ask("shared", *(f"left {n} {i}" for i in range(200))) for n in range(3)]
        leaving += [site.chat("left through the proxy"), first]
        wait_for(lambda: site.waiting() == 602)
        for client in leaving:
            client.close()
        wait_for(lambda: site.waiting() == 1)
        guide.free.set()
        assert [client.getresponse().status for client in (staying, site.ask("fresh", "first"))] == [200, 200]
        assert [task for batch in guide.batches for task in batch] == ["first", "shared", "fresh"]


def test_a_full_queue_sheds_new_inputs_and_the_proxy_goes_on():
    with running(max_waiting=3) as (site, guide):
        guide.free.set()
        assert site.ask("known", "a", "b", "c").getresponse().status == 200  # an idle guide takes any request
        guide.free.clear()
        guide.batches.clear()
        admitted = [occupy(site, guide), site.ask("d", "e")]
        wait_for(lambda: site.waiting() == 2)
        refused = site.ask("f", "g").getresponse()
        assert (refused.status, refused.headers["retry-after"]) == (503, "1") and b"max_waiting" in refused.read()
        admitted += [site.ask("f", "d", "first")]
        wait_for(lambda: site.waiting() == 3)
        assert site.verdict("new") == "failed" and site.verdict("known") in ("given", "abstained")
        guide.free.set()
        assert [client.getresponse().status for client in admitted] == [200] * 3
        assert site.verdict("new") != "failed"


def test_the_proxy_withdraws_a_late_input_and_then_does_not_wait(caplog):
    with running(guide_timeout=0.1) as (site, guide):
        occupy(site, guide)
        assert site.verdict("late") == "failed" and site.waiting() == 0
        assert "took over proxy.guide_timeout" in caplog.text
        site.ask("patient")
        wait_for(site.waiting)
        time.sleep(0.1)
        assert site.verdict("shed") == "failed" and "overloaded: inputs have been waiting" in caplog.text


def test_a_burst_that_arrives_piecemeal_is_one_batch(monkeypatch):
    monkeypatch.setattr(adviser, "PAUSE_SECONDS", 0.1)
    guide = HeldGuide()
    guide.free.set()

    async def burst():
        queue = adviser.Adviser(guide)
        clients = []
        for task in "abc":
            clients.append(asyncio.create_task(queue.advise([(task, "", None)])))
            await asyncio.sleep(0)
        await asyncio.gather(*clients)

    asyncio.run(burst())
    assert guide.batches == [["a", "b", "c"]]


def test_the_queue_and_the_batches_are_bounded_by_size(monkeypatch):
    monkeypatch.setattr(adviser, "MAX_WAITING_BYTES", 50_000)
    guide = HeldGuide()
    guide.advise_batch = lambda inputs: (
        guide.batches.append(inputs) or guide.guide.advise_batch([("a", "")] * len(inputs))
    )

    async def both():
        queue = adviser.Adviser(guide)
        requests = [[(f"{name} {n}", "x" * 4000, None) for n in range(10)] for name in ("first", "second")]
        return await asyncio.gather(*map(queue.advise, requests), return_exceptions=True)

    answered, refused = asyncio.run(both())
    assert len(answered) == 10 and isinstance(refused, adviser.BusyError)
    assert list(map(len, guide.batches)) == [8, 2]


@pytest.mark.parametrize("answer", [b"", STREAM_START], ids=["before its reply", "in its stream"])
def test_a_hung_upstream_call_ends_with_its_client(answer):
    with running() as (site, guide):
        guide.free.set()
        client = site.chat("task")
        call = site.upstream_call(answer)
        if answer:
            with client.getresponse() as reply:
                assert reply.read(5) == b"hello"
        client.close()
        assert call.recv(1) == b""


def test_broken_connections_log_no_traceback(caplog):
    with running() as (site, guide):
        guide.free.set()
        for path in ("/v1/guidance", "/v1/chat/completions"):
            dropping = site.send(path, {"inputs": []}, **{"Content-Length": "1000"})
            site.waiting()
            dropping.close()
        client = site.chat("task")
        site.upstream_call(STREAM_START).close()
        with pytest.raises(IncompleteRead):
            client.getresponse().read()
    assert "broke off its reply" in caplog.text
    assert not [record for record in caplog.records if record.exc_info and record.levelno >= logging.WARNING]


def test_sigterm_does_not_wait_for_a_hung_upstream():
    need_module("fastapi")
    tiny_guide().save_pretrained("guide")
    with ExitStack() as stack:
        site = Site(stack)
        options = ["checkpoint=guide", "port=0", f"proxy.upstream={site.upstream_url}", "shutdown_seconds=0"]
        command = [Path(sys.executable).with_name("mempi-serve"), *options]
        process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        site.port = next(int(found[1]) for line in process.stderr if (found := re.search(r"serving on .*:(\d+)", line)))
        unanswered = site.chat("one")
        site.upstream_call()
        streaming = site.chat("two")
        site.upstream_call(STREAM_START)
        reply = streaming.getresponse()
        process.terminate()
        assert "Traceback" not in process.communicate(timeout=PATIENCE)[1] and process.returncode == 0
        assert unanswered.getresponse().status == 503
        with pytest.raises(IncompleteRead):
            reply.read()
