"""What the guide is shown through the proxy, and which requests belong to one conversation."""

import base64
import json

import pytest
from endpoints import refused
from proxied import proxied, response, whole

from mempi.agents.local import LocalAgent
from mempi.agents.react import ReactAgent
from mempi.formats.logs.logs import read_logs
from mempi.rollout.own_loop.task_list import TaskList
from mempi.types import Context, Observation, Step, Task, Turn

ID = "x-mempi-guidance-id"
RELEASED_PATTERN = r"(?s)\A(?:.*?\bTask:)?\s*(?P<task>[^\n]+)\s*(?P<observation>.*)"
DOCUMENTED_PATTERN = r"(?s)Task: (?P<task>[^\n]+)(?P<observation>.*?)(Admissible actions:.*)?$"
REQUESTS = [
    "Refund my order.",
    "Refund my order.\nIt came broken.",
    "Task: refund my order.\n\nIt came broken.",
    "Review this plan.\n\nTask: ship on Friday\n  Owner: Omar",
]


@pytest.fixture(scope="module")
def site():
    with proxied() as running:
        yield running


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def chat(site, messages, headers=None, **more):
    return site.http.post("/chat/completions", json={"messages": messages, **more}, headers=headers)


def sent(site):
    return [each["content"] for each in site.upstream.requests[-1]["messages"]]


@pytest.mark.parametrize("request_text", REQUESTS)
def test_a_guide_from_a_function_sees_its_training_prompt(request_text, site):
    tasks = TaskList({"train": [{"id": "t", "goal": request_text}]})
    task = tasks.public("t")
    chat(site, [{"role": "system", "content": "Task: be polite."}, *turns(task.goal)])
    assert site.guide.prompts[-1] == site.guide.encode(*Context(task, task.observation).shown)


@pytest.mark.parametrize(
    "said",
    [
        *([f"{text} Soon.\n"] for text in REQUESTS),
        [[{"type": "text", "text": text} for text in ("<system-reminder>Hush.</system-reminder>", "Pay.", "Today.")]],
        ["Hello!", "How can I help?", "Move my flight."],
        ["You are in a house.", "OK", "Find the key."],
    ],
)
def test_a_guide_from_logs_sees_its_training_prompt(said, site, tmp_path):
    log = tmp_path / "log.jsonl"
    log.write_text(json.dumps({"messages": turns(*said, "Done."), "success": True}))
    (episode,) = read_logs(log).episodes
    chat(site, turns(*said))
    assert site.guide.prompts[-1] == site.guide.encode(episode.task.goal, episode.observation)


def test_the_input_after_the_demonstrations_is_hinted_and_has_its_own_id(site):
    shots = ["[[ ## note ## ]]\nA4", "440", "[[ ## note ## ]]\nA3", "220"]
    guidance_ids = set()
    for request in ("[[ ## note ## ]]\nA5", "[[ ## note ## ]]\nA6"):
        guidance_ids.add(chat(site, turns(*shots, request)).headers[ID])
        assert site.guide.prompts[-1] == site.guide.encode(request, "")
        assert sent(site)[:4] == shots and sent(site)[4] != request
    assert len(guidance_ids) == 2


@pytest.mark.parametrize(
    ("family", "goal", "start", "actions"),
    [
        ("text", "Bring the kettle.\nBe quick.", "A hall.\n\nTask: a note on the wall.", ("go north", "look")),
        ("text", "A maze.\n\nFind the exit.", "A maze.\n\nFind the exit.", ()),
        ("text", "Wait.", "", ()),
        ("web", "Click OK.", "  [1] button 'OK'\n", ("click('1')",)),
        ("code", '\ndef f():\n\n    """Doc."""\n', "Complete the function.", ()),
        ("terminal", "Count the files.\n\nSkip links.", "You are root in a bash shell.", ("ls",)),
        ("question", "Who?", "One passage.\n\nAnother.", ()),
    ],
)
def test_a_guide_from_the_react_agent_sees_its_training_prompt(family, goal, start, actions, site):
    agent = ReactAgent(model="m", base_url=f"{site.url}/v1")
    task = Task("t", goal, family)
    first = chat(site, agent.prompt(Turn(task, start, (), Observation(start, actions)), 9999))
    assert site.guide.prompts[-1] == site.guide.encode(*Context(task, start).shown)
    later = Turn(task, start, (Step("look", "Nothing."),), Observation("Nothing.", actions))
    assert chat(site, agent.prompt(later, 9999)).headers[ID] == first.headers[ID]


def test_a_guide_from_the_local_agent_sees_its_training_prompt(site):
    task, start = Task("t", "Bring the cup."), "A hall.\n\nA door."
    chat(site, LocalAgent("tiny", device="cpu").prompt(Turn(task, start, (), Observation(start, ("look",)))))
    assert site.guide.prompts[-1] == site.guide.encode(*Context(task, start).shown)


def test_the_hint_waits_for_the_request_and_then_stays_with_it(site):
    greeting = chat(site, turns("Hi there!"))
    assert greeting.headers["x-mempi-hint"] == "no-task" and ID not in greeting.headers
    said = ["Hi there!", "Yes.", "Hi, cancel my flight.", "Which?", "The first."]
    replies = [chat(site, turns(*said[:count])) for count in (3, 5)]
    assert site.guide.seen[-1] == (said[2], "", None) and replies[0].headers[ID] == replies[1].headers[ID]
    assert sent(site) == [*said[:2], f"Hint: {site.guide.advise(said[2]).text}\n\n{said[2]}", *said[3:]]


def test_a_named_conversation_keeps_its_hint_when_its_start_is_dropped(site):
    first = chat(site, turns("Book a table."), {"x-mempi-conversation": "a"})
    later = chat(site, turns("For two."), mempi={"conversation": "a"})
    assert sent(site) == [f"Hint: {site.guide.advise('Book a table.').text}\n\nFor two."]
    assert "mempi" not in site.upstream.requests[-1]
    other = chat(site, turns("Book a table."), {"x-mempi-conversation": "b"})
    assert first.headers[ID] == later.headers[ID] != other.headers[ID]


def test_after_feedback_the_same_opening_is_a_new_conversation(tmp_path):
    with proxied(store=tmp_path / "store", holdout=1.0) as site:
        first = chat(site, turns("Go."))
        assert (first.headers["x-mempi-hint"], sent(site)) == ("held-out", ["Go."])
        site.http.post("/feedback", json={"id": first.headers[ID], "score": 1}).raise_for_status()
        assert chat(site, turns("Go.", "Done.", "Thanks.")).headers[ID] == first.headers[ID]
        assert chat(site, turns("Go.")).headers[ID] != first.headers[ID]


@pytest.mark.parametrize(
    ("pattern", "said", "shown"),
    [
        (RELEASED_PATTERN, ["Be good.\nTask: Go.\n\nA hall."], ("Go.", "A hall.", None)),
        (DOCUMENTED_PATTERN, ["Task: Go.\n\nA hall.\n\nAdmissible actions:\nlook"], ("Go.", "A hall.", None)),
        (r"Goal: (?P<task>.*)", ["An example.", "I see.", "Now.\nGoal: Go. \nThanks."], ("Go.", "", None)),
    ],
)
def test_a_pattern_picks_the_message_and_the_task(pattern, said, shown):
    with proxied(pattern=pattern) as site:
        assert chat(site, turns(*said)).headers["x-mempi-hint"] == "given"
        assert site.guide.seen == [shown] and sent(site)[-1].startswith("Hint: ")


@pytest.mark.parametrize("link", ["previous_response_id", "conversation"])
def test_stored_turns_are_hinted_once(link, site):
    def respond(text, reply, follows=None):
        site.upstream.script = [reply]
        body = {"input": [{"role": "user", "content": [{"type": "input_text", "text": text}]}]}
        body[link] = {"id": "conv_1"} if link == "conversation" else follows
        told = site.http.post("/responses", json=body).headers
        return told["x-mempi-hint"], site.upstream.requests[-1]["input"][0]["content"][0]["text"].startswith("Hint: ")

    assert respond("Hello!", whole(response("r1"))) == ("no-task", False)
    assert respond("Pay my bill.", refused(500), "r1") == ("given", True)
    assert respond("Pay my bill.", whole(response("r2")), "r1") == ("given", True)  # the upstream had kept nothing
    assert respond("By card.", whole(response("r3")), "r2") == ("given", False)


def test_a_route_without_a_hint_says_so_once(site, caplog):
    for number in range(2):
        site.http.post("/embeddings", json={"input": "Go."})
        site.http.post(f"/responses/resp_{number}/cancel", json={})
        unseen = site.http.post("/responses", json={"input": "By card.", "previous_response_id": f"other_{number}"})
        assert (unseen.headers["x-mempi-hint"], site.upstream.requests[-1]["input"]) == ("skipped", "By card.")
    notices = [record.getMessage() for record in caplog.records if record.name == "mempi.serving.proxy"]
    assert [each.split()[1] for each in notices] == ["/v1/embeddings", "/v1/responses/…/cancel", "/v1/responses"]


def test_each_api_s_inline_image_is_the_screenshot(site):
    data = base64.b64encode(b"png").decode()
    url = f"data:image/png;base64,{data}"
    for route, field, kind, image in (
        ("chat/completions", "messages", "text", {"type": "image_url", "image_url": {"url": url}}),
        ("responses", "input", "input_text", {"type": "input_image", "image_url": url}),
        ("messages", "messages", "text", {"type": "image", "source": {"type": "base64", "data": data}}),
    ):
        site.http.post(f"/{route}", json={field: turns([image, {"type": kind, "text": route}])})
        assert site.guide.seen[-1] == (route, "", b"png")


@pytest.mark.parametrize(
    ("body", "verdict"),
    [
        ({"messages": 5}, "failed"),
        ({"messages": turns("Go."), "mempi": {"task": 5}}, "failed"),
        ({"messages": [5, {"role": "user", "content": None}]}, "no-task"),
        ({"messages": [{"role": "new-role", "content": "?"}, *turns("Go \ud800.")]}, "given"),
    ],
)
def test_an_odd_request_is_left_to_the_upstream(body, verdict, site):
    reply = site.http.post("/chat/completions", content=json.dumps(body))
    assert (reply.status_code, reply.headers["x-mempi-hint"]) == (200, verdict)


def test_a_client_s_key_goes_upstream_only_if_it_is_not_mempi_s(site):
    keys = {"x-api-key": "ours", "authorization": "Bearer other"}
    site.http.post("/messages", json={"messages": turns("Go.")}, headers=keys)
    assert keys.items() <= site.upstream.heads[-1][1].items()
    with proxied(key="ours") as guarded:
        guarded.http.post("/messages", json={"messages": turns("Go.")}, headers=keys).raise_for_status()
        assert not keys.keys() & guarded.upstream.heads[-1][1].keys()
