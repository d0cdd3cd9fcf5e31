"""Which of the proxy's requests belong together, and that what the upstream has seen of them never changes."""

import json
from contextlib import closing
from pathlib import Path
from threading import Event

import pytest
from endpoints import called, refused, said
from helpers import shake
from proxied import message, proxied, response, response_events, streamed, watched_guide, whole

from mempi.feedback.store import FeedbackStore

ID = "x-mempi-guidance-id"
VERDICT = "x-mempi-hint"
TASK = "Where is my order?"
STORE = Path("store")
NAMED = {"x-mempi-conversation": "a"}


@pytest.fixture(scope="module")
def guide():
    return watched_guide()


@pytest.fixture
def site(guide):
    with proxied(guide=guide) as running:
        yield running


def turns(*contents):
    return [{"role": ("user", "assistant")[place % 2], "content": content} for place, content in enumerate(contents)]


def send(site, messages, reply=None, route="chat/completions", headers=None, **fields):
    """The reply's headers."""
    site.upstream.script = [reply] if reply else []
    body = {"input" if route == "responses" else "messages": messages, **fields}
    return site.http.post(f"/{route}", json=body, headers=headers).headers


def first_message_upstream(site):
    return site.upstream.requests[-1]["messages"][0]["content"]


def thinking(signature):
    return [{"type": "thinking", "thinking": "Hm.", "signature": signature}, {"type": "text", "text": "Which?"}]


@pytest.mark.parametrize("later_turns", [0, 2])
def test_customers_who_say_the_same_each_have_a_record(later_turns, guide):
    with proxied(guide=guide, store=STORE) as site:
        ids = []
        for turn in range(1 + later_turns):
            history = turns(TASK, *["Which?", "The last."] * turn)
            ids = [send(site, history, said("Which?"))[ID] for _ in range(20)]
        for customer, guidance_id in enumerate(ids):
            site.http.post("/feedback", json={"id": guidance_id, "score": customer % 4 == 0})
    with closing(FeedbackStore(STORE)) as store:
        assert sorted(record.score for record in store.scored(99)) == [0] * 15 + [1] * 5


def chat_stream(text):
    deltas = [{"delta": {"content": letter}} for letter in text]
    return streamed(*({"choices": [choice]} for choice in [*deltas, {"delta": {}, "finish_reason": "stop"}]))


def call(call_id):
    return {"id": call_id, "type": "function", "function": {"name": "look", "arguments": "{}"}}


def call_stream(call_id):
    parts = [{**call(call_id), "function": {"name": "look"}}, {"function": {"arguments": "{}"}}]
    return streamed(*({"choices": [{"delta": {"tool_calls": [part]}}]} for part in parts))


def thinking_stream(signature):
    return streamed(
        {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "thinking": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "signature_delta", "signature": signature}},
        {"type": "content_block_start", "index": 1, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 1, "delta": {"type": "text_delta", "text": "Which?"}},
        {"type": "message_stop"},
    )


def as_text(text):
    return {"role": "assistant", "content": text}


def as_thinking(signature):
    return {"role": "assistant", "content": thinking(signature)}


# The route, the upstream's reply with a given word in it, and that reply as a client sends it back.
REPLIES = {
    "chat": ("chat/completions", said, as_text),
    "chat stream": ("chat/completions", chat_stream, as_text),
    "call stream": ("chat/completions", call_stream, lambda word: {"role": "assistant", "tool_calls": [call(word)]}),
    "responses": ("responses", lambda word: whole(response(word, word)), as_text),
    "responses stream": ("responses", lambda word: response_events(word, word), as_text),
    "thinking": ("messages", lambda word: whole(message(*thinking(word))), as_thinking),
    "thinking stream": ("messages", thinking_stream, as_thinking),
}


@pytest.mark.parametrize("kind", REPLIES)
def test_a_later_turn_is_matched_by_the_first_reply(kind, site):
    route, reply_with, sent_back = REPLIES[kind]
    ids = {word: send(site, turns(TASK), reply_with(word), route)[ID] for word in ("one", "two", "three")}
    assert len(set(ids.values())) == 3
    for word in ("one", "three", "two", "one"):
        assert send(site, [*turns(TASK), sent_back(word), *turns("Go on.")], route=route)[ID] == ids[word]


@pytest.mark.parametrize(
    "client",
    [
        lambda name: {"headers": {"authorization": f"Bearer {name}"}},
        lambda name: {"user": name},
        lambda name: {"safety_identifier": name},
        lambda name: {"metadata": {"user_id": name}},
    ],
    ids=["key", "user", "safety_identifier", "user_id"],
)
def test_clients_are_told_apart(client, site):
    ids = {name: send(site, turns(TASK), said("Which?"), **client(name))[ID] for name in ("ann", "bob")}
    assert ids["ann"] != ids["bob"]
    assert {name: send(site, turns(TASK, "Which?", "This."), **client(name))[ID] for name in ids} == ids


def test_a_new_key_or_system_prompt_does_not_end_a_conversation(site):
    first = send(site, [{"role": "system", "content": "It is 9:00."}, *turns(TASK)], said("Which?"))
    later = [{"role": "system", "content": "It is 9:01."}, *turns(TASK, "Which?", "This.")]
    assert send(site, later, headers={"authorization": "Bearer renewed"})[ID] == first[ID]


def test_an_agent_that_rewrites_its_turns_keeps_each_conversation(site):
    for _ in range(2):
        first = send(site, turns(TASK), said("Thought: Hm.\nAction: look"))
        for count in (1, 2):
            assert send(site, turns(TASK, *["look", "Nothing."] * count))[ID] == first[ID]


def test_a_screenshot_tells_conversations_apart_and_may_be_dropped(site):
    def shown(data):
        return [{"type": "text", "text": TASK}, {"type": "image_url", "image_url": {"url": f"data:,{data}"}}]

    ids = [send(site, turns(shown(data)), said("Which?"))[ID] for data in ("AAAA", "BBBB")]
    assert send(site, turns(shown("AAAA"), "Which?", "This."))[ID] == ids[0]
    assert send(site, turns(TASK, "Which?", "That."))[ID] == ids[1]


def test_the_log_does_not_quote_a_task_that_is_too_long(site, caplog):
    assert send(site, turns("My card is 4111. " * 2000))[VERDICT] == "failed"
    assert "too long" in caplog.text and "4111" not in caplog.text


def test_a_turn_that_is_sent_again_after_an_error_stays_in_its_conversation(site):
    send(site, turns(TASK), said("Which?"))
    first = send(site, turns(TASK), said("Which?"))
    for reply in (refused(500), said("Here.")):
        assert send(site, turns(TASK, "Which?", "This."), reply)[ID] == first[ID]


@pytest.mark.parametrize("headers", [None, NAMED], ids=["unnamed", "named"])
def test_a_time_out_of_the_guide_is_remembered(headers):
    guide, is_free = watched_guide(), Event()
    advise_batch = guide.advise_batch
    guide.advise_batch = lambda inputs: is_free.wait(60) and advise_batch(inputs)
    later = turns(TASK, thinking("s"), "This.")
    with proxied(guide=guide, store=STORE, guide_timeout=0.05) as site:
        assert send(site, turns(TASK), whole(message(*thinking("s"))), "messages", headers)[VERDICT] == "failed"
        is_free.set()
        site.http.post("/guidance", json={"inputs": [{"task": TASK}]}).raise_for_status()  # the hint is ready now
        assert send(site, later, None, "messages", headers)[VERDICT] == "failed"
        assert first_message_upstream(site) == TASK
    with proxied(guide=guide, store=STORE) as site:
        assert send(site, later, None, "messages", headers)[VERDICT] == "failed"


@pytest.mark.parametrize("headers", [None, NAMED], ids=["unnamed", "named"])
def test_an_answered_conversation_gets_no_first_hint(headers, site):
    """Not even once another one, with the same words, has had a hint."""
    for count in (1, 2):
        told = send(site, turns(TASK, *["Which?", "This."] * count), headers=headers)
        assert (told[VERDICT], told.get(ID), first_message_upstream(site)) == ("skipped", None, TASK)
        assert send(site, turns(TASK), said("Which one?"))[VERDICT] == "given"


def test_signed_thinking_never_gets_the_hint_of_another_conversation(site):
    send(site, turns(TASK), whole(message(*thinking("ours"))), "messages")
    assert send(site, turns(TASK, thinking("other"), "This."), route="messages")[VERDICT] == "skipped"


def test_the_start_of_a_reply_is_no_answer(site):
    assert send(site, turns(TASK, "{"))[VERDICT] == "given"


@pytest.mark.parametrize("headers", [None, NAMED], ids=["unnamed", "named"])
def test_a_store_keeps_the_hint_through_a_restart_with_another_guide_and_template(headers, guide):
    with proxied(guide=guide, store=STORE) as site:
        first = send(site, turns(TASK), called("look", "{}"), headers=headers)
        hinted = first_message_upstream(site)
        send(site, turns(TASK), said("Which?"))
    later = [*turns(TASK), {"role": "assistant", "tool_calls": [call("c1")]}, {"role": "tool", "content": "A box."}]
    with proxied(guide=shake(watched_guide(), 1), store=STORE, template="{message} ({hint})") as site:
        assert send(site, later, headers=headers)[ID] == first[ID]
        assert first_message_upstream(site) == hinted != TASK


@pytest.mark.parametrize("link", [{"conversation": "c"}, {"previous_response_id": "r1"}], ids=str)
def test_a_store_follows_the_upstream_s_own_conversations_through_a_restart(link, guide):
    with proxied(guide=guide, store=STORE) as site:
        first = send(site, TASK, whole(response("r1")), "responses", conversation="c")
    with proxied(guide=guide, store=STORE) as site:
        assert send(site, "This one.", None, "responses", **link).get(ID) == first[ID]
        assert site.upstream.requests[-1]["input"] == "This one."


@pytest.mark.parametrize("headers", [None, NAMED], ids=["unnamed", "named"])
def test_instructions_that_passed_for_the_task_keep_their_hint(headers, site):
    history = ["You are in a house.", "OK", "Find the key.", "Where?", "Upstairs."]
    seen = []
    for count in (1, 3, 5):
        send(site, turns(*history[:count]), said([*history, "Done."][count]), headers=headers)
        assert site.upstream.requests[-1]["messages"][: len(seen)] == seen
        seen = site.upstream.requests[-1]["messages"]
    assert seen[0]["content"].startswith("Hint: ")


def test_a_deleted_record_takes_its_conversation_off_the_disk(guide):
    with proxied(guide=guide, store=STORE) as site:
        first = send(site, turns(TASK), said("Which?"))
        site.http.delete(f"/feedback/{first[ID]}").raise_for_status()
        assert send(site, turns(TASK, "Which?", "This."))[ID] == first[ID]
        assert not any(first[ID].encode() in path.read_bytes() for path in STORE.glob("feedback.db*"))


@pytest.mark.parametrize("route", ["chat/completions", "responses", "messages"])
@pytest.mark.parametrize("content_type", ["application/json", "text/event-stream"])
def test_a_reply_in_an_unknown_shape_reaches_the_client(route, content_type, site):
    odd = json.dumps({"choices": [5], "output": [5], "content": 5, "id": {}, "type": "content_block_delta"})
    site.upstream.script = [(200, odd, {"Content-Type": content_type})]
    assert site.http.post(f"/{route}", json={"messages": turns(TASK), "input": TASK}).text == odd
