"""Whatever a model writes or a log holds, a parser gives a result or its own error."""

import ast
import gzip
import json
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mempi.agents.parsing import parse_reply
from mempi.bank.bank import load_bank
from mempi.errors import MempiError
from mempi.formats.logs.logs import read_logs
from mempi.memory.lessons.files import TOOLS, LessonFiles, ToolError
from mempi.utils.files import json_object
from mempi_envs.reasoning.hotpotqa import HotpotQa
from mempi_envs.reasoning.mathematics import last_boxed
from mempi_envs.terminal.answers import READERS, final_answer, same_rows, same_values
from mempi_envs.web.actions import ALLOWED, checked_call

pytestmark = pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore:invalid .*:DeprecationWarning")

ODD = ("\0", "\ud83d", "\u212a", "é", "\n", "\r", " ", "1", "9" * 5000, "0x" + "f" * 5000, "1e999", *"()[]{}'\",\\")
TOO_BIG_FOR_A_FLOAT = "9" * 400 + "+1j"


def texts(*pieces):
    some = st.sampled_from(pieces)
    return st.lists(st.one_of(some, st.sampled_from(ODD), some), max_size=10).map("".join)


REPLIES = texts("Action: ", "Answer: ", "finish", "Finish[", "```", "**", "</think>", "click(", "\\boxed{", "go east")
TRACES = texts("Task: a\n", "> go\n", "Action: ", "Action Input: ", "Observation: ", "Reflection: ", "STATUS: OK\n")
VALUES = st.one_of(TRACES, st.sampled_from([None, True, 1, 10**400, float("nan"), [], [None], {}, [{"text": 1}]]))
CALLS = st.lists(st.fixed_dictionaries({"name": TRACES}, optional={"id": VALUES, "arguments": VALUES}), max_size=2)
MESSAGES = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "tool"]), "content": VALUES}, optional={"tool_calls": CALLS}
)
RECORDS = st.one_of(
    st.fixed_dictionaries({"messages": st.lists(MESSAGES, max_size=4)}, optional={"reward": VALUES, "task": VALUES}),
    st.fixed_dictionaries({"task": TRACES, "hint": VALUES}, optional={"screenshot": VALUES, "format": VALUES}),
    st.fixed_dictionaries({"log": TRACES}),
)


@given(REPLIES, st.sampled_from(["text", "web", "terminal", "math"]))
def test_any_reply_gives_an_action(reply, family):
    assert len(parse_reply(reply, family, ["go east"])) <= len(reply) + len("answer: ")


@given(st.sampled_from(["click", "goto", "noop", "open"]), texts("'7'", "'http://site/'", "a=", "-", "*"))
@example("click", TOO_BIG_FOR_A_FLOAT)
@example("click", "[" * 198 + "]" * 198)
def test_a_browser_gets_an_allowed_call_or_none(name, arguments):
    with suppress(ValueError):
        assert ast.parse(checked_call(f"{name}({arguments})", ["http://site"])).body[0].value.func.id in ALLOWED


@given(REPLIES)
@example("1\u212a")
@example("0x" + "f" * 5000)
@example(TOO_BIG_FOR_A_FLOAT)
def test_any_answer_is_graded(answer):
    for read in (*READERS.values(), final_answer, last_boxed):
        read(answer)
    assert not same_rows(answer, [["Paris"]])
    assert not same_values(answer, ["Paris"])
    assert not HotpotQa.grade(None, "Paris", answer).won


def assert_read_or_refused(name, content):
    path = Path(name)
    path.write_bytes(content)
    with suppress(MempiError):
        found = read_logs(path)
        for episode in found.episodes:
            "".join([episode.task.goal, episode.observation, *(step.action for step in episode.steps)]).encode()
        "".join(entry.task + entry.hint for entry in found.hints).encode()
    with suppress(MempiError):
        assert load_bank(path)


@given(RECORDS)
@example({"messages": [{"role": "user", "content": "cut \ud83d"}]})
@example({"messages": [], "reward": 10**400})
@example({"task": "a", "hint": "b", "screenshot": "A" * 5000})
@example({"task": "a", "hint": "b", "screenshot": "\0"})
@example({"task": "a", "hint": "b", "format": "9" * 5000})
def test_any_record_is_read_or_refused(record):
    assert_read_or_refused("log.json", json.dumps(record).encode())


@given(TRACES, st.sampled_from(["log.txt", "log.csv", "log.json"]), st.sampled_from(["utf-8", "utf-16"]))
def test_any_text_is_read_or_refused(text, name, encoding):
    assert_read_or_refused(name, ("task,hint\n" * name.endswith("csv") + text).encode(encoding, "surrogatepass"))


def test_a_log_is_read_once_and_may_be_gzipped_in_a_folder(tmp_path, monkeypatch):
    (tmp_path / "a.CSV.gz").write_bytes(gzip.compress(b"task,hint\na,b\n"))
    (tmp_path / "b.json").write_text('{"task": "c", "hint": "d"}')
    opened, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: opened.append(path.name) or read_bytes(path))
    assert [entry.hint for entry in read_logs(tmp_path).hints] == ["b", "d"]
    assert opened == ["a.CSV.gz", "b.json"]


PATHS = st.sampled_from(["a", "a", "a/b", "_", "../b", "a/../../b", "a\0", "\ud83d", "a" * 300, ""])
ARGUMENTS = st.fixed_dictionaries({"path": PATHS, **dict.fromkeys(("content", "query", "old", "new"), texts("a"))})


@given(st.lists(st.tuples(st.sampled_from([*TOOLS, "remove"]), ARGUMENTS.map(json.dumps) | REPLIES), max_size=4))
@example([("write_file", '{"path": "_", "content": ""}'), ("search", '{"query": "a"}'), ("ls", "[" * 100_000)])
def test_any_tool_call_is_answered_within_the_folder(calls):
    with tempfile.TemporaryDirectory() as home:
        files = LessonFiles(Path(home) / "lessons", 5)
        for name, arguments in calls:
            try:
                files.call(name, json_object(arguments)).encode()
            except ToolError as error:
                str(error).encode()
        assert [path.name for path in Path(home).iterdir()] == ["lessons"]
