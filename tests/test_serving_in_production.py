"""A server's metrics, its threshold, hints in the system prompt, the logs' task pattern, and serving a baseline."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from conftest import need_module
from endpoints import FakeEndpoint, refused
from helpers import config, read_jsonl, shake, tiny_guide
from proxied import message, proxied, response, whole
from test_serving import serving

from mempi import Guide, MempiError
from mempi.guide.storage import read_settings
from mempi.utils.files import write_jsonl
from mempi_train.commands.export import export
from mempi_train.commands.feedback import run_feedback
from mempi_train.commands.serve import _task_pattern, open_desk
from mempi_train.launching import run_training

STORED = Path(__file__).parent / "stored"
TASK = {"role": "user", "content": "Book a table."}


@contextmanager
def client_of(*options):
    """The app of `mempi-serve` with these options, in this process."""
    need_module("fastapi")
    from fastapi.testclient import TestClient

    from mempi.serving.app import make_app

    with (
        open_desk(config(*options, name="serve")) as (desk, _),
        TestClient(make_app(desk, "", 2**20, 256, None, page=True), "http://localhost") as client,
    ):
        yield client


def ask(client, *tasks, observation=""):
    inputs = [{"task": task, "observation": observation} for task in tasks]
    return client.post("/v1/guidance", json={"inputs": inputs}).raise_for_status().json()["guidance"]


def scraped(reply):
    from prometheus_client.parser import text_string_to_metric_families

    families = text_string_to_metric_families(reply.raise_for_status().text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_the_metrics_count_what_was_served_and_what_failed():
    with proxied(key="letmein") as site:
        assert site.http.get(f"{site.url}/metrics").status_code == 401
        site.http.headers["authorization"] = "Bearer letmein"
        (given,) = site.http.post("/guidance", json={"inputs": [{"task": "a"}]}).json()["guidance"]
        site.guide.threshold = 1
        site.upstream.script = [refused(503, "down")]
        site.http.post("/chat/completions", json={"messages": [TASK]})
        site.http.post("/guidance", json={"inputs": [{"task": "long " * 2000}]})
        site.guide.encode_all = None
        site.http.post("/chat/completions", json={"messages": [{"role": "user", "content": "Book another."}]})
        metrics = scraped(site.http.get(f"{site.url}/metrics"))
    expected = {
        ("mempi_guidance_total", "given"): 1,
        ("mempi_guidance_total", "abstained"): 1,
        ("mempi_guidance_total", "held-out"): 0,
        ("mempi_guidance_seconds_count",): 2,
        ("mempi_hint_tokens_sum",): len(given["text"].encode()),
        ("mempi_guidance_failures_total", "refused"): 1,
        ("mempi_guidance_failures_total", "error"): 1,
        ("mempi_proxied_requests_total", "abstained"): 1,
        ("mempi_proxied_requests_total", "failed"): 1,
        ("mempi_upstream_failures_total",): 1,
        ("mempi_waiting_inputs",): 0,
    }
    assert {name: metrics[name] for name in expected} == expected


def test_a_threshold_overrides_the_guides_and_has_an_effect_of_its_own():
    shake(tiny_guide(), 0.2).save_pretrained("mine")
    recording = "feedback.store=store", "feedback.holdout=0", "feedback.explore=0"
    for threshold, verdict in {0: "given", 1: "abstained"}.items():
        with client_of("checkpoint=mine", f"threshold={threshold}", *recording) as client:
            assert ask(client, "a")[0]["verdict"] == verdict
            periods = client.get("/v1/effect").json()["periods"]
    assert [period["version"].partition("@")[2] for period in periods] == ["0", "1"]


@pytest.fixture(scope="module")
def site():
    with proxied(place="system") as running:
        running.hint = f"Hint: {running.guide.advise(TASK['content']).text}"
        yield running


def sent(site, route, reply=None, **body):
    site.upstream.script = [whole(reply)] if reply else []
    site.http.post(route, json=body).raise_for_status()
    return site.upstream.requests[-1]


def test_the_hint_ends_the_system_prompt_at_every_turn(site):
    system = {"role": "system", "content": "Be brief."}
    hinted = {"role": "system", "content": f"Be brief.\n\n{site.hint}"}
    later = [TASK, {"role": "assistant", "content": "For how many?"}, {"role": "user", "content": "Two."}]
    assert sent(site, "/chat/completions", messages=[system, TASK])["messages"] == [hinted, TASK]
    assert sent(site, "/chat/completions", messages=[system, *later])["messages"] == [hinted, *later]
    made = {"role": "system", "content": site.hint}
    assert sent(site, "/chat/completions", messages=[TASK])["messages"] == [made, TASK]


def test_anthropics_cached_system_blocks_stay_as_they_are(site):
    cached = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
    reply = message({"type": "text", "text": "Done."})
    request = sent(site, "/messages", reply, system=[cached], messages=[TASK])
    assert request == {"system": [cached, {"type": "text", "text": site.hint}], "messages": [TASK]}
    assert sent(site, "/messages", reply, messages=[TASK])["system"] == site.hint


def test_a_responses_hint_is_a_stored_turn_since_instructions_are_forgotten(site):
    request = sent(site, "/responses", response("r1", "Done."), instructions="Be brief.", input=TASK["content"])
    assert request == {"instructions": "Be brief.", "input": [{"role": "system", "content": site.hint}, TASK]}


def test_the_system_prompt_never_changes_under_signed_thinking(site):
    thought = [{"type": "thinking", "thinking": "A greeting.", "signature": "s"}, {"type": "text", "text": "Hello!"}]
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": thought}, TASK]
    request = sent(site, "/messages", message({"type": "text", "text": "Done."}), system="Be brief.", messages=turns)
    assert request["system"] == "Be brief." and request["messages"][2]["content"] == f"{site.hint}\n\nBook a table."


@pytest.mark.parametrize("options", [["proxy.place=system", "proxy.template='{hint}{message}'"], ["proxy.place=end"]])
def test_a_template_that_would_be_ignored_is_refused(options):
    with pytest.raises(MempiError, match=r"proxy\.place"):
        config("checkpoint=x", *options, name="serve")


def test_the_logs_task_pattern_travels_with_the_guide():
    pattern = "Ticket: (?P<task>.*)"
    turns = [{"role": "user", "content": "Ticket: find my kettle"}, {"role": "assistant", "content": "track it"}]
    write_jsonl(Path("logs.jsonl"), [{"messages": turns, "reward": 1}])
    options = "experiment=smoke", "logs=logs.jsonl", f"collect.task_pattern='{pattern}'", "algo.steps=1", "memories=[]"
    run = run_training(config(*options, "output_dir=run"))
    assert read_settings(run / "guide").task_pattern == pattern
    export(config("checkpoint=run", "output_dir=out", name="export"))
    shutil.rmtree(run)
    assert Guide.from_pretrained("out").task_pattern == pattern
    assert _task_pattern(config("checkpoint=out", name="serve")) == pattern
    assert not _task_pattern(config("checkpoint=out", "proxy.task_pattern=''", name="serve"))


def test_a_run_that_stored_no_pattern_with_its_guide_has_it_in_its_config():
    run = Path(shutil.copytree(STORED / "run-4", "run"))
    text = (run / "config.yaml").read_text().replace("task_pattern: null", "task_pattern: (?P<task>.+)")
    (run / "config.yaml").write_text(text.replace("\nlogs: null", "\nlogs: logs.jsonl"))
    for checkpoint in ("run", "run/memories/retrieval"):
        assert _task_pattern(config(f"checkpoint={checkpoint}", name="serve")) == "(?P<task>.+)"


def test_a_guide_among_the_users_own_files_is_served_as_a_guide():
    tiny_guide().save_pretrained("memories/first/guide")
    Path("memories/first/config.yaml").write_text("colour: blue")
    assert _task_pattern(config("checkpoint=memories/first", name="serve")) is None
    with client_of("checkpoint=memories/first") as client:
        assert ask(client, "a")[0]["speak_probability"] == 0.5


@pytest.mark.parametrize("name", ["retrieval", "retrieval_gated", "memrl", "parammem", "memory_r1"])
def test_a_served_memory_gives_the_hints_of_its_comparison(name):
    played = [episode for episode in read_jsonl(STORED / "run-2/episodes.jsonl") if episode["memory"] == name]
    played = played[:1] if name == "parammem" else played  # it samples, so its place in a batch matters
    with client_of(f"checkpoint={STORED}/run-2/memories/{name}") as client:
        given = [ask(client, episode["task"]["goal"], observation=episode["observation"])[0] for episode in played]
        assert client.post("/preview", json={"task": "a"}).json()["threshold"] is None
    assert played and [guidance["text"] for guidance in given] == [episode["hint"] for episode in played]


def test_mem0_answers_on_the_servers_own_thread():
    need_module("mem0")
    with client_of(f"checkpoint={STORED}/run-2/memories/mem0") as client:
        assert "Jonas" in ask(client, "Bring the bucket to Jonas. You find Jonas.")[0]["text"]


def test_a_memory_that_asks_a_model_gets_its_runs():
    with client_of(f"checkpoint={STORED}/run-2/memories/memory_tool") as client:
        assert ask(client, "Bring the flag to Rosa.")[0]["verdict"] in ("given", "abstained")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("self_critique", "acts in the agent's turns"),
        ("reflexion", "try again"),
        ("retreival", "it has: consolidating, mem0"),
        ("retrieval threshold=0.5", "threshold is a guide's"),
    ],
)
def test_what_cannot_be_served_is_refused(options, cause):
    name, *more = options.split()
    with pytest.raises(MempiError, match=cause), client_of(f"checkpoint={STORED}/run-2/memories/{name}", *more):
        pass


def test_retrieval_is_served_through_the_proxy_with_its_live_effect(capsys):
    import httpx

    options = f"checkpoint={STORED}/run-4/memories/retrieval", "feedback.store=store", "feedback.holdout=0.5"
    request = {"messages": [{"role": "user", "content": "Bring the bucket to Jonas."}]}
    with (
        FakeEndpoint() as upstream,
        serving(*options, f"proxy.upstream={upstream.url}") as url,
        httpx.Client(base_url=f"{url}/v1") as client,
    ):
        for _ in range(80):
            reply = client.post("/chat/completions", json=request)
            is_hinted = "Hint: " in json.dumps(upstream.requests[-1])
            client.post("/feedback", json={"id": reply.headers["x-mempi-guidance-id"], "score": int(is_hinted)})
        assert client.get("/effect").json()["effect"] == 1
    run_feedback(config("store=store", name="feedback"))
    assert "version retrieval-" in capsys.readouterr().out
