"""The official clients and pydantic-ai, against a real server."""

import asyncio
import logging

import pytest
from conftest import need_module
from endpoints import called
from proxied import message, message_events, proxied, response, response_events, streamed, whole

TASK = "Find the jar.\nTask: it is blue."
ID = "x-mempi-guidance-id"
LOOK = {"name": "look", "parameters": {"type": "object", "properties": {}}}


@pytest.fixture(scope="module")
def site():
    with proxied(key="ours", upstream_key="theirs") as running:
        running.hint = running.guide.advise(TASK).text
        running.hinted = f"Hint: {running.hint}\n\n{TASK}"
        yield running


@pytest.fixture
def openai_client(site):
    need_module("openai")
    import openai

    with openai.OpenAI(base_url=f"{site.url}/v1", api_key="ours", project="p", max_retries=0) as client:
        yield client


def test_openai_chat_keeps_its_hint_through_a_tool_call_and_a_stream(site, openai_client):
    site.upstream.script = [called("look", "{}"), streamed({"choices": [{"index": 0, "delta": {"content": "Here."}}]})]
    create = openai_client.chat.completions.with_raw_response.create
    asked = {"model": "m", "tools": [{"type": "function", "function": LOOK}]}
    messages = [{"role": "user", "content": TASK}]
    first = create(messages=messages, **asked)
    messages += [first.parse().choices[0].message, {"role": "tool", "tool_call_id": "c1", "content": "A jar."}]
    second = create(messages=messages, stream=True, **asked)
    assert [chunk.choices[0].delta.content for chunk in second.parse()] == ["Here."]
    assert first.headers[ID] == second.headers[ID]
    for sent in site.upstream.requests[-2:]:
        assert (sent["messages"][0]["content"], sent["tools"]) == (site.hinted, asked["tools"])
    path, headers = site.upstream.heads[-1]
    assert (path, headers["authorization"], headers["openai-project"]) == ("/v1/chat/completions", "Bearer theirs", "p")


@pytest.mark.parametrize("stream", [False, True])
def test_openai_responses_get_one_hint_for_a_chain(stream, site, openai_client):
    ids = [f"resp_{stream}_{number}" for number in range(3)]
    site.upstream.script = [response_events(id) if stream else whole(response(id)) for id in ids]
    result = [{"type": "function_call_output", "call_id": "c1", "output": "A jar."}]
    told, previous = [], None
    for turn in (TASK, result, "Now open it."):
        raw = openai_client.responses.with_raw_response.create(
            model="m", input=turn, tools=[{"type": "function", **LOOK}], previous_response_id=previous, stream=stream
        )
        reply = list(raw.parse())[-1].response if stream else raw.parse()
        assert reply.output[0].name == "look"
        previous = reply.id
        told.append((raw.headers["x-mempi-hint"], raw.headers[ID]))
    assert [sent["input"] for sent in site.upstream.requests[-3:]] == [site.hinted, result, "Now open it."]
    assert told == [("given", told[0][1])] * 3


def test_anthropic_messages_with_a_tool_call_and_a_stream(site, monkeypatch):
    need_module("anthropic")
    import anthropic

    monkeypatch.delenv("ANTHROPIC_AUTH_TOKEN", raising=False)
    call = {"type": "tool_use", "id": "t1", "name": "look", "input": {}}
    site.upstream.script = [whole(message(call), **{"request-id": "req_1"}), message_events("Here.")]
    reminder = {"type": "text", "text": "<system-reminder>It is Monday.</system-reminder>"}
    request = {"type": "text", "text": TASK, "cache_control": {"type": "ephemeral"}}
    messages = [{"role": "user", "content": [reminder, request]}]
    tools = [{"name": "look", "input_schema": LOOK["parameters"]}]
    asked = {"model": "m", "max_tokens": 9, "system": "Be brief.", "tools": tools, "betas": ["a-beta"]}
    asked["extra_query"] = {"beta": "true"}
    with anthropic.Anthropic(base_url=site.url, api_key="ours", max_retries=0) as client:
        first = client.beta.messages.with_raw_response.create(messages=messages, **asked)
        messages += [
            {"role": "assistant", "content": first.parse().content},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": "A jar."}]},
        ]
        with client.beta.messages.stream(messages=messages, **asked) as second:
            assert second.get_final_text() == "Here."
            assert (second.response.headers[ID], first.headers["request-id"]) == (first.headers[ID], "req_1")
        with pytest.raises(anthropic.AuthenticationError):
            client.with_options(api_key="wrong").beta.messages.create(messages=messages, **asked)
    for sent in site.upstream.requests[-2:]:
        assert sent["messages"][0]["content"] == [reminder, {**request, "text": site.hinted}]
    path, headers = site.upstream.heads[-1]
    assert (path, headers["anthropic-beta"]) == ("/v1/messages?beta=true", "a-beta") and headers["anthropic-version"]
    assert "theirs" in str(headers) and "ours" not in str(headers)


def test_the_upstream_s_key_goes_in_the_header_that_the_client_used(site):
    site.http.post("/messages", json={"messages": []}, headers={"x-api-key": "ours"}).raise_for_status()
    headers = site.upstream.heads[-1][1]
    assert headers["x-api-key"] == "theirs" and "authorization" not in headers


def test_pydantic_ai_with_its_defaults(site, monkeypatch):
    need_module("pydantic_ai")
    from pydantic_ai import Agent

    monkeypatch.setenv("OPENAI_BASE_URL", f"{site.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "ours")
    site.upstream.script = [whole(response("resp_a")), whole(response("resp_b", "Here."))]
    agent = Agent("openai:m", instructions="Be brief.")

    @agent.tool_plain
    def look() -> str:
        return "A jar."

    assert asyncio.run(agent.run(TASK)).output == "Here."
    assert [path for path, _ in site.upstream.heads[-2:]] == ["/v1/responses"] * 2
    assert [sent["input"][0]["content"] for sent in site.upstream.requests[-2:]] == [site.hinted] * 2
    assert site.upstream.requests[-1]["input"][-1]["output"] == "A jar."


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_an_mcp_client_gets_a_hint_and_gives_feedback(mode, tmp_path, caplog):
    need_module("mcp")
    import httpx2
    from mcp import Client
    from mcp.client.streamable_http import streamable_http_client

    async def converse(site):
        async with (
            httpx2.AsyncClient(headers={"Authorization": "Bearer ours"}, timeout=60) as http,
            Client(streamable_http_client(f"{site.url}/mcp", http_client=http), mode=mode) as client,
        ):
            assert [tool.name for tool in (await client.list_tools()).tools] == ["get_guidance", "give_feedback"]
            asked = {"task": TASK, "observation": "A hall.", "conversation": "c"}
            given = (await client.call_tool("get_guidance", asked)).structured_content
            assert (await client.call_tool("get_guidance", {**asked, "task": "More."})).structured_content == given
            assert not (await client.call_tool("give_feedback", {"id": given["id"], "score": 1})).is_error
            for tool, arguments, cause in (
                ("give_feedback", {"id": given["id"], "score": 1e12}, "score within"),
                ("get_guidance", {"task": " "}, "the task is empty"),
                ("get_guidance", {"task": "a" * 20_000}, "max_prompt_tokens"),
            ):
                refusal = await client.call_tool(tool, arguments)
                assert refusal.is_error and cause in refusal.content[0].text
            return given

    with proxied(key="ours", store=tmp_path / "store", mcp=True) as site:
        given = asyncio.run(converse(site))
        assert given["hint"] and given["hint"] == site.guide.advise(TASK, "A hall.").text
        again = site.http.post("/feedback", json={"id": given["id"], "score": 1}, headers={"x-api-key": "ours"})
        assert again.json() == {"status": "already recorded"}
        assert site.http.post(f"{site.url}/mcp", json={}).status_code == 401
        assert site.http.post(f"{site.url}/mcp", json="a" * 2**16, headers={"x-api-key": "ours"}).status_code == 413
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_mcp_is_off_unless_asked_for(site):
    reply = site.http.post(f"{site.url}/mcp", json={}, headers={"x-api-key": "ours"})
    assert reply.status_code == 404 and "mcp=true" in reply.text
