"""What the proxy passes on, and what it withholds."""

import gzip
import json

import pytest
from conftest import need_module
from endpoints import FakeEndpoint, said
from proxied import proxied

from mempi import MempiError

CHAT = {"messages": [{"role": "user", "content": "Go."}]}


def sent_upstream(headers, upstream_key="", pass_key=True):
    need_module("fastapi")
    from starlette.datastructures import Headers

    from mempi.serving.proxy_headers import upstream_headers

    return {name.decode(): value.decode() for name, value in upstream_headers(Headers(headers), upstream_key, pass_key)}


def test_a_gateway_s_headers_a_query_and_a_compressed_body_pass(monkeypatch):
    start = FakeEndpoint.__init__

    def start_with_a_version(endpoint):
        start(endpoint)
        endpoint.url += "/?api-version=2025-01-01"

    monkeypatch.setattr(FakeEndpoint, "__init__", start_with_a_version)
    headers = {"api-key": "azure", "helicone-auth": "Bearer gateway", "x-portkey-provider": "openai"}
    with proxied() as site:
        site.upstream.script = [(*said("Yes.")[:2], {"x-litellm-response-cost": "0.5", "set-cookie": "a=b"})]
        reply = site.http.post("/chat/completions?beta=true", json=CHAT, headers=headers)
        path, received = site.upstream.heads[-1]
        assert path == "/v1/chat/completions?beta=true&api-version=2025-01-01"
        assert headers.items() <= received.items()
        assert reply.headers["x-litellm-response-cost"] == "0.5"
        assert "set-cookie" not in reply.headers

        packed = gzip.compress(json.dumps(CHAT).encode())
        site.http.post("/chat/completions", content=packed, headers={"content-encoding": "gzip"}).raise_for_status()
        assert site.upstream.requests[-1] == CHAT


def test_what_is_meant_for_mempi_stays_with_it():
    private = {"cookie": "a=b", "x-forwarded-access-token": "t", "x-mempi-conversation": "c", "host": "here"}
    keys = {"authorization": "Bearer ours", "api-key": "ours", "x-goog-api-key": "ours"}
    assert sent_upstream({**private, **keys, "x-title": "App"}, pass_key=False) == {"x-title": "App"}


def test_the_upstream_s_key_goes_in_azure_s_header_and_cannot_be_redirected():
    headers = {"api-key": "ours", "x-portkey-custom-host": "elsewhere", "helicone-target-url": "elsewhere"}
    assert sent_upstream(headers, "theirs", pass_key=False) == {"api-key": "theirs"}


def test_an_endpoint_sends_its_query_and_azure_s_header(endpoint, monkeypatch):
    from mempi.llm.endpoint import Endpoint

    monkeypatch.setenv("OPENAI_API_KEY", "azure")
    Endpoint("m", f"{endpoint.url}?api-version=2025-01-01").check()
    ((path, headers),) = endpoint.heads
    assert (path, headers["api-key"]) == ("/v1/chat/completions?api-version=2025-01-01", "azure")
    with pytest.raises(MempiError, match="must not hold a key") as refusal:
        Endpoint("m", f"{endpoint.url}?key=hunter2")
    assert "hunter2" not in str(refusal.value)
