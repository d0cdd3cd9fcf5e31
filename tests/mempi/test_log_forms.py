"""The logs of other tools, the fields that a user declares, and what the reader says that it did."""

import json
from pathlib import Path

import pytest
from conftest import need_module

from mempi import MempiError, RolloutResult, Task
from mempi.formats.logs.log_fields import FieldMapping
from mempi.formats.logs.logs import read_logs
from mempi.rollout.own_loop.results import episode_from

ASK = {"role": "user", "content": "Wind the clock."}
CHAT = [ASK, {"role": "assistant", "content": "wind"}]
WIND = 'wind({"turns": 2})'
TURNS = {"turns": 2}
SIMULATION = {
    "task_id": "4",
    "reward_info": {"reward": 0.0},
    "messages": [
        {"role": "assistant", "content": "Hello."},
        ASK,
        {"role": "assistant", "tool_calls": [{"id": "c", "name": "wind", "arguments": TURNS}]},
        {"role": "tool", "id": "c", "content": "tick", "error": False},
        {"role": "tool", "id": "u", "content": "the user's own tool", "requestor": "user"},
    ],
}
SAMPLE = {
    "id": 4,
    "epoch": 1,
    "scores": {"model_graded": {"value": "I"}},
    "messages": [
        ASK,
        {"role": "assistant", "content": "", "tool_calls": [{"id": "c", "function": "wind", "arguments": TURNS}]},
        {"role": "tool", "tool_call_id": "c", "function": "wind", "content": "tick"},
    ],
}
ATIF = {
    "schema_version": "ATIF-v1.4",
    "extra": {"reward": 0},
    "steps": [
        {"source": "user", "message": ASK["content"]},
        {
            "source": "agent",
            "message": "Hm.",
            "tool_calls": [{"tool_call_id": "c", "function_name": "wind", "arguments": TURNS}],
            "observation": {"results": [{"source_call_id": "c", "content": "tick"}]},
        },
    ],
}
SWE_AGENT = {
    "trajectory": [{"action": WIND}],
    "info": {"exit_status": "exit_cost"},
    "history": [
        {"role": "user", "content": "A demonstration.", "is_demo": True},
        ASK,
        {"role": "assistant", "content": "Hm.", "action": WIND},
        {"role": "user", "content": "tick"},
    ],
}
BLOCKS = [
    ASK,
    {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "wind", "input": TURNS}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "tick"}]},
]
ITEMS = [
    ASK,
    {"type": "function_call", "call_id": "c", "name": "wind", "arguments": json.dumps(TURNS)},
    {"type": "function_call_output", "call_id": "c", "output": "tick"},
]
LOST = {"reward": 0}
FORMS = {
    "tau2": [{"simulations": [SIMULATION]}],
    "tau2 lines": [SIMULATION],
    "inspect": [{"status": "success", "eval": {"task": "clocks"}, "samples": [SAMPLE]}],
    "inspect lines": [SAMPLE],
    "atif": [ATIF],
    "swe_agent": [SWE_AGENT],
    "claude code": [
        {"type": "summary"},
        {"sessionId": "s", "isMeta": True, "message": {"role": "user", "content": "A caveat."}},
        *({"sessionId": "s", "message": message} for message in BLOCKS),
        {"sessionId": "s", "isSidechain": True, "message": {"role": "assistant", "content": "A subagent."}},
        LOST,
    ],
    "codex": [{"type": "session_meta", "payload": {}}, *({"type": "response_item", "payload": i} for i in ITEMS), LOST],
    "items": [*ITEMS, LOST],
    "a response": [{"input": ITEMS[:1], "output": ITEMS[1:], "status": "completed", **LOST}],
    "a response to text": [{"input": ASK["content"], "output": ITEMS[1:], **LOST}],
}


def write(name, *records):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("\n".join(map(json.dumps, records)))
    return Path(name)


def told(episode):
    return episode.task.goal, [(step.action, step.result) for step in episode.steps], episode.outcome


@pytest.mark.parametrize("form", FORMS)
def test_a_preset_is_recognised(form):
    (episode,) = read_logs(write("log.jsonl", *FORMS[form])).episodes
    assert told(episode) == ("Wind the clock.", [(WIND, "tick")], "failure")


def test_messages_a_line_are_joined_by_conversation_and_lists_a_line_are_not():
    lines = [{"conversation_id": name, **message} for message in CHAT for name in "ab"]
    failed_call = {"conversation_id": "a", "role": "tool", "content": "", "success": False}
    found = read_logs(write("log.jsonl", *lines, failed_call, {"conversation_id": "b", "success": False}))
    assert [(len(each.steps), each.outcome_source) for each in found.episodes] == [(1, "presumed"), (1, "")]
    assert len(read_logs(write("log.jsonl", CHAT, CHAT)).episodes) == 2
    assert len(read_logs(write("log.json", [CHAT, CHAT, CHAT])).episodes) == 3


def test_declared_fields_read_a_log_of_ones_own():
    ticket = {"Subject": "Wind the clock.", "log": [{"did": "wind", "saw": "tick"}], "endState": "escalated"}
    path = write("log.json", {"Tickets": [ticket]})
    with pytest.raises(MempiError, match=r"\(tickets\).*collect.fields.records"):
        read_logs(path)
    own = {
        "records": "Tickets",
        "messages": "log[].[{role: 'assistant', content: did}, {role: 'tool', content: saw}][]",
        "task": "Subject",
        "success": "endState == 'closed'",
    }
    (episode,) = read_logs(path, mapping=FieldMapping(own=own)).episodes
    assert told(episode) == ("Wind the clock.", [("wind", "tick")], "failure")
    with pytest.raises(MempiError, match=r"collect\.fields\.reward=a\.\.b is not a JMESPath"):
        FieldMapping(own={"reward": "a..b"})
    with pytest.raises(MempiError, match=r"record 1: collect\.fields\.reward: .*abs"):
        read_logs(path, mapping=FieldMapping(own={**own, "reward": "abs(Subject)"}))


def test_a_pattern_parts_the_task_from_its_observation():
    path = write("log.json", {"messages": CHAT})
    (episode,) = read_logs(path, task_pattern=r"(?P<task>\w+) (?P<observation>.*)").episodes
    assert (episode.task.goal, episode.observation) == ("Wind", "the clock.")
    with pytest.raises(MempiError, match=r"line 1: collect\.task_pattern finds no task"):
        read_logs(path, task_pattern="Task: (?P<task>.*)")


@pytest.mark.parametrize(
    ("fields", "success", "score"),
    [
        ({"success": False, "score": 35}, False, 35),
        ({"success": 0, "score": 35}, False, 35),
        ({"success": True, "reward": 0.9}, True, 0.9),
        ({"outcome": "failure", "score": 2}, False, 2),
        ({"resolved": False}, False, 0),
        ({"status": "failed"}, False, 0),
        ({"status": "success", "reward": 0}, False, 0),
        ({"passed": 1, "reward": 0.2}, False, 0.2),
        ({"passed": True, "reward": 0.2}, True, 0.2),
        ({"passed": 0}, False, 0),
        ({"info": {"reward": 0}}, False, 0),
        ({"meta": {"success": True}}, True, 1),
    ],
    ids=str,
)
def test_a_stated_outcome_wins_under_any_usual_name(fields, success, score):
    (episode,) = read_logs(write("log.json", {"messages": CHAT, **fields})).episodes
    assert (episode.success, episode.score, episode.outcome_source) == (success, score, "")


def test_the_likely_field_of_an_outcome_is_named(caplog):
    found = read_logs(write("log.json", {"messages": CHAT, "review": {"csat-rating": 2}, "status": "closed"}))
    assert 'the outcome may be in review."csat-rating"' in caplog.text
    assert found.summary().startswith(
        "episodes: 1, tasks: 1, successes: 0, failures: 0, without an outcome: 1, steps: 1"
    )


@pytest.mark.parametrize("task_id", [0, "first"])
def test_an_id_is_one_task_in_two_files_only_if_its_text_is(task_id):
    other = [{"role": "user", "content": "Set the alarm."}, CHAT[1]]
    for name, messages in {"a": CHAT, "b": other, "c": CHAT}.items():
        write(f"logs/{name}.jsonl", {"task_id": task_id, "messages": messages})
    a, b, c = (episode.task.id for episode in read_logs(Path("logs")).episodes)
    assert a == c != b


def test_hidden_folders_are_skipped_and_all_else_that_is_skipped_is_named(caplog):
    write("logs/a.jsonl", {"messages": CHAT}, {"messages": []})
    write("logs/.ipynb_checkpoints/a.jsonl", {"messages": CHAT})
    for name in ("config.json", "run.eval", "costs.csv", "notes.txt"):
        write(f"logs/more/{name}", {"seed": 1} if name.endswith("json") else 1)
    write("logs/more/ids.json", [1, 2])
    assert len(read_logs(Path("logs")).episodes) == 1
    for name in ("config.json", "run.eval", "costs.csv", "notes.txt", "ids.json", "a.jsonl, line 2"):
        assert name in caplog.text
    assert "checkpoints" not in caplog.text


def clockmaker(request):
    """Winds too far, then properly, and then answers."""
    done = sum(message["role"] == "tool" for message in request["messages"])
    function = {"name": "wind", "arguments": json.dumps({"turns": [9, 2, 0][done]})}
    call = {"tool_calls": [{"id": f"c{done}", "type": "function", "function": function}]}
    message = {"role": "assistant", **(call if done < 2 else {"content": "Wound."})}
    choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
    return 200, json.dumps({"id": "r", "object": "chat.completion", "created": 1, "model": "m", "choices": choices}), {}


def test_the_spans_and_messages_of_an_instrumented_pydantic_ai_agent(endpoint):
    need_module("pydantic_ai")
    from google.protobuf.json_format import MessageToDict
    from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from pydantic_ai import Agent, ModelRetry
    from pydantic_ai.capabilities import Instrumentation
    from pydantic_ai.models.instrumented import InstrumentationSettings
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    endpoint.answer = clockmaker
    exporter = InMemorySpanExporter()
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=endpoint.url, api_key="k"))
    tracing = Instrumentation(InstrumentationSettings(tracer_provider=provider))
    agent = Agent(model, instructions="Be gentle.", capabilities=[tracing])

    @agent.tool_plain
    def wind(turns: int) -> str:
        if turns > 5:
            raise ModelRetry("too tight")
        return "tick"

    for goal, reward in [("Wind the clock.", 1), ("Wind the watch.", 0)]:
        with provider.get_tracer("shop").start_as_current_span("job", attributes={"reward": reward}):
            run = agent.run_sync(goal)
    spans = exporter.get_finished_spans()
    Path("console.log").write_text("\n".join(span.to_json() for span in spans))
    write("otlp.jsonl", *(MessageToDict(encode_spans(batch)) for batch in (spans[:3], spans[3:])))
    write("messages.json", json.loads(run.all_messages_json()))

    def steps(episode):
        assert episode.messages[0] == {"role": "system", "content": "Be gentle."}
        return [(step.action.replace(" ", ""), step.error) for step in episode.steps]

    expected = [('wind({"turns":9})', True), ('wind({"turns":2})', False), ("Wound.", False)]
    for name in ("console.log", "otlp.jsonl"):
        assert [(each.task.goal, each.success, steps(each)) for each in read_logs(Path(name)).episodes] == [
            ("Wind the clock.", True, expected),
            ("Wind the watch.", False, expected),
        ]
    assert steps(*read_logs(Path("messages.json")).episodes) == expected
    assert steps(episode_from(RolloutResult(1, messages=run.all_messages()), Task("t", goal), None, None)) == expected
    Path("bare.json").write_text(spans[-1].to_json())
    with pytest.raises(MempiError, match=r"no span with gen_ai\.input\.messages"):
        read_logs(Path("bare.json"))
