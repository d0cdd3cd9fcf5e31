"""Every record of a log is read, counted as left out, or stops the run with a way forward."""

import json
import re
from pathlib import Path

import pytest
from backports.zstd import zipfile
from logged import HARP, assistant, call, chat, hints, played, read, result, user

from mempi import MempiError
from mempi.formats.logs.logs import read_logs

ASK, CALL, RESULT, DONE = CHAT = chat()


def outcomes(experience):
    return [episode.outcome_source or episode.outcome for episode in experience.episodes]


def requests(messages, **fields):
    """What a gateway writes for a conversation."""
    return [
        {"status": "success", "messages": messages[:place], "response": {"choices": [{"message": message}]}, **fields}
        for place, message in enumerate(messages)
        if message["role"] == "assistant"
    ]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": json.dumps(CHAT), "reward": 0},
        {"prompt": CHAT[:1], "completion": CHAT[1:], "reward": 0},
        {"input": json.dumps(CHAT[:3]), "output": json.dumps(DONE), "reward": 0},
        {"question": ASK["content"], "response": CHAT[1:], "reward": 0},
        {"inputs": {"messages": CHAT[:1]}, "outputs": {"messages": CHAT}, "reward": 0},
        {"run": {"turns": CHAT, "reward": 0}},
        {"runs": [{"turns": CHAT, "info": '{"reward": 0}'}]},
        {"win": False, "detail": {"snapshots": [CHAT[:2], CHAT]}},
        {"reward": 0, "steps": requests(CHAT)},
    ],
    ids=range(9),
)
def test_a_conversation_is_found_by_its_shape(record):
    experience = read(record)
    assert (played(experience), outcomes(experience)) == ([HARP], ["failure"])


@pytest.mark.parametrize("ids", [{}, {"trace_id": "t"}])
def test_the_requests_of_a_conversation_are_one_episode_and_their_status_is_no_outcome(ids):
    first, last = requests(CHAT, **ids)
    timed_out = {**last, "status": "failure", "response": None}
    other = chat("Oil the flute.", "oil")
    experience = read(first, *requests(other), timed_out, last)
    assert played(experience) == [("Oil the flute.", [("oil({})", "in tune"), ("Done.", "")]), HARP]
    assert outcomes(experience) == ["presumed", "presumed"]


def test_tries_that_begin_alike_stay_apart():
    assert played(read(*requests(CHAT), *requests(CHAT))) == [HARP, HARP]
    cut_short = {"messages": CHAT[:3], "reward": 0}
    assert outcomes(read(cut_short, {"messages": CHAT, "reward": 1})) == ["failure", "success"]


def test_requests_that_each_hold_a_part_of_one_conversation_stop_the_run():
    trimmed = [ASK, call("polish", "c2"), result("shiny", "c2"), DONE]
    records = [requests(CHAT, trace_id="t", id=1)[0], requests(trimmed, trace_id="t", id=2)[1]]
    with pytest.raises(MempiError, match=r"line 1 and log\.jsonl, line 2 .* collect\.fields\.conversation"):
        read(*records)


def test_a_session_is_a_task_for_each_side_of_clear():
    def command(name, arguments=""):
        return user(f"<command-name>{name}</command-name>\n  <command-args>{arguments}</command-args>")

    printed = user("<local-command-stdout>Set.</local-command-stdout>")
    turns = [command("/model", "small"), printed, *CHAT, command("/clear"), command("/review", "12"), DONE]
    experience = read(*({"sessionId": "s", "message": message} for message in turns))
    assert played(experience) == [HARP, ("/review 12", [("Done.", "")])]


@pytest.mark.parametrize("label", ["default", "music care"])
def test_a_label_that_records_share_is_not_their_task(label):
    records = [{"task": label, "messages": messages} for messages in (CHAT, chat("Oil the flute.", "oil"))]
    assert [goal for goal, _ in played(read(*records))] == [HARP[0], "Oil the flute."]
    assert hints(read(*records)) == ["Call tune.", "Call oil."]
    assert [goal for goal, _ in played(read(*records, task="task"))] == [label, label]


@pytest.mark.parametrize(("field", "value"), [("task", "Answer what the musician asks."), ("task_id", "music")])
def test_many_requests_under_one_task_stop_the_run(field, value):
    records = [{field: value, "messages": chat(f"Tune string {number}.")} for number in range(20)]
    with pytest.raises(MempiError, match=rf"line 1: 20 different requests .* collect\.fields\.{field}=none"):
        read(*records)
    assert "tasks: 20," in read(*records, **{field: "none"}).summary()
    assert "tasks: 1," in read(*records, **{field: field}).summary()


def test_unmarked_demonstrations_stop_the_run_with_the_option_that_drops_them():
    records = [{"messages": [user("A4"), assistant("440"), user(note), assistant("low")]} for note in "BCD"]
    with pytest.raises(MempiError, match="line 1: 3 conversations begin alike") as refusal:
        read(*records)
    (expression,) = re.findall(r"collect\.fields\.messages='(.*?)'", str(refusal.value))
    assert [goal for goal, _ in played(read(*records, messages=expression))] == ["B", "C", "D"]


def test_tasks_that_stand_in_the_system_prompt_stop_the_run_with_the_option_that_reads_them():
    goals = [f"Tune the {instrument}." for instrument in ("harp", "lute", "viol")]
    records = [{"messages": [{"role": "system", "content": goal}, user("Begin."), DONE]} for goal in goals]
    with pytest.raises(MempiError, match=r"line 1: .* 3 system prompts") as refusal:
        read(*records)
    (expression,) = re.findall(r"collect\.fields\.task='(.*?)'", str(refusal.value))
    assert [goal for goal, _ in played(read(*records, task=expression))] == goals


@pytest.mark.parametrize(
    ("odd", "name"),
    [
        ({"role": "Stage Hand", "content": "Lights."}, "stage_hand"),
        ({"type": "gesture", "hand": "left"}, "gesture"),
        (assistant([{"type": "hum", "pitch": 3}]), "hum"),
        ({**assistant(""), "planned_calls": "tune it"}, "planned_calls"),
        ({"role": "assistant", "body": "Soon."}, "body"),
    ],
)
def test_what_is_not_understood_stops_the_run_until_it_is_settled(odd, name):
    records = [{"messages": CHAT}, {"messages": [ASK, odd, *CHAT[1:]]}]
    with pytest.raises(MempiError, match=rf"line 2: message 2 has .* \+collect\.read_as\.{name} "):
        read(*records)
    assert played(read(*records, read_as={name: "ignore"})) == [HARP, HARP]


def test_an_unknown_role_can_be_read_as_a_known_one():
    assert played(read({"messages": [*CHAT[:3], {**DONE, "role": "tuner"}]}, read_as={"tuner": "assistant"})) == [HARP]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [ASK, assistant("Hm."), RESULT]}, "message 3 is the result of a call that mempi does not find"),
        ({"messages": CHAT[:3], "afterwards": [DONE]}, "afterwards holds replies or calls that messages lacks"),
        ({"messages": [ASK], "said": "Done."}, r"nothing of the assistant's follows.*\(messages, said\)"),
        ({"chosen": [ASK, DONE], "rejected": [ASK, assistant("No.")]}, "both chosen and rejected hold a conversation"),
    ],
)
def test_a_call_or_a_reply_that_would_be_lost_stops_the_run(record, cause):
    with pytest.raises(MempiError, match=f"line 1: {cause}.*collect.fields.messages"):
        read(record)


@pytest.mark.parametrize(
    "bad",
    [
        '{"messages": [{"role": "us',
        "7",
        {"note": "restarted"},
        {"messages": [ASK, None]},
        {"messages": [DONE], "reward": 1},
        {"messages": CHAT, "reward": "splendid"},
        {"messages": CHAT, "reward": None},
        {"messages": CHAT, "reward": float("nan")},
    ],
    ids=range(8),
)
def test_a_bad_or_ungraded_record_is_left_out_and_counted(bad, caplog):
    good = {"messages": CHAT, "reward": 1}
    experience = read(good, bad, good)
    assert outcomes(experience) == ["success", "success"]
    assert experience.summary().endswith("records left out: 1")
    assert "left out: log.jsonl, line " in caplog.text


@pytest.mark.parametrize(
    "ending",
    [
        {"info": {"exit_status": "LimitsExceeded"}},
        {"exit_status": "RuntimeError"},
        {"termination_reason": "max_steps"},
        {"stopReason": "timed out"},
        {"status": "crashed"},
        {"error": "The sandbox died."},
        {"messages": [*CHAT, {"role": "exit", "content": "LimitsExceeded"}]},
    ],
    ids=str,
)
def test_a_run_that_broke_off_is_a_failure_unless_a_grader_says_otherwise(ending):
    finished = {"messages": CHAT, "info": {"exit_status": "Submitted"}, "error": None}
    experience = read(finished, {"messages": CHAT, **ending})
    assert [episode.success for episode in experience.episodes] == [True, False]
    assert outcomes(read({"messages": CHAT, **ending, "reward": 1})) == ["success"]


def numbered(prefix, messages):
    attributes = {}
    for number, message in enumerate(messages):
        fields = {name: value for name, value in message.items() if name != "tool_calls"}
        for tool_call in message.get("tool_calls", ()):
            flat_call = {"id": tool_call["id"], **tool_call["function"]}
            fields |= {f"tool_calls.0.{name}": value for name, value in flat_call.items()}
        attributes |= {f"{prefix.format(number)}.{name}": value for name, value in fields.items()}
    return attributes


def otlp_span(attributes, number=1):
    pairs = [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]
    return {"traceId": "t", "spanId": f"s{number}", "startTimeUnixNano": str(number), "attributes": pairs}


def otlp(*attribute_sets):
    spans = [otlp_span(attributes, number) for number, attributes in enumerate(attribute_sets)]
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


def generation(number, prompt, reply):
    texts = {"input": json.dumps(prompt), "output": json.dumps(reply)}
    return {"id": number, "traceId": "t", "type": "GENERATION", "startTime": f"2031-01-0{number}", **texts}


INDEXED = numbered("gen_ai.prompt.{}", CHAT[:3]) | numbered("gen_ai.completion.{}", [DONE])
TAGS = [{"key": key, "type": "string", "value": value} for key, value in INDEXED.items()]
TRACES = {
    "otlp": otlp(INDEXED),
    "tempo": {"batches": [{"instrumentationLibrarySpans": [{"spans": [otlp_span(INDEXED)]}]}]},
    "jaeger": {"data": [{"spans": [{"traceID": "t", "spanID": "s", "references": [], "tags": TAGS}]}]},
    "openinference": otlp(
        numbered("llm.input_messages.{}.message", CHAT[:3]) | numbered("llm.output_messages.{}.message", [DONE])
    ),
    "langfuse": {"trace": {"id": "t"}, "observations": [generation(2, CHAT[:3], DONE), generation(1, [ASK], CALL)]},
    "only what is new": otlp(
        {"gen_ai.operation.name": "chat", "gen_ai.input.messages": json.dumps([ASK]), "gen_ai.output": "[tune]"},
        {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": "tune",
            "gen_ai.tool.call.arguments": "{}",
            "gen_ai.tool.call.result": "in tune",
        },
        {"gen_ai.operation.name": "chat", "gen_ai.output": "Done."},
    ),
}


@pytest.mark.parametrize("tracer", TRACES)
def test_each_tracers_export_gives_the_conversation(tracer):
    assert played(read(TRACES[tracer])) == [HARP]


def test_the_separate_conversations_of_one_trace_are_all_read():
    flute = numbered("gen_ai.prompt.{}", [user("Oil the flute.")]) | numbered("gen_ai.completion.{}", [DONE])
    assert played(read(otlp(INDEXED, flute))) == [HARP, ("Oil the flute.", [("Done.", "")])]


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_ZSTANDARD])
def test_an_inspect_archive_opens_as_it_is(compression):
    with zipfile.ZipFile("run.eval", "w", compression) as archive:
        archive.writestr("header.json", '{"status": "success"}')
        for number, scores in enumerate([{"match": {"value": "C"}}, {"match": {"value": "I"}}, {}]):
            sample = {"id": number, "epoch": 1, "target": "x", "messages": CHAT, "scores": scores}
            sample["output"] = {"choices": [{"message": DONE}]}
            archive.writestr(f"samples/{number}_epoch_1.json", json.dumps(sample))
    experience = read_logs(Path("run.eval"))
    assert (played(experience), outcomes(experience)) == ([HARP, HARP], ["success", "failure"])
    assert experience.left_out == 1
