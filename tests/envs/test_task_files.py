"""Task files and rubrics, as people save them."""

import gzip
import json
from pathlib import Path

import pytest

from mempi.errors import MempiError
from mempi_envs.reasoning.hotpotqa import HotpotQa
from mempi_envs.reasoning.humaneval import HumanEval
from mempi_envs.reasoning.mathematics import Math
from mempi_envs.terminal.agentbench import AgentbenchDb, AgentbenchOs
from mempi_envs.terminal.lifelong import LifelongDb, LifelongOs
from mempi_envs.writing.rubric import Rubric

HASH = "ab" * 16
TABLE = {"table_name": "t", "table_info": {"columns": [{"name": "a"}], "rows": [[1]]}}
OS = {"description": "Count Zoë's files.", "evaluation": {"match": "3"}}
DB = {"description": "Add 2.", "table": TABLE, "label": ["INSERT …"], "type": ["INSERT"], "answer_md5": HASH}
LIFELONG = {
    "instruction": "Add 2.",
    "table_info": {"name": "t", "column_info_list": [{"name": "a", "type": "INT"}], "row_list": [[1]]},
    "answer_info": {"sql": "INSERT …", "md5": HASH},
}
QUESTION = {"question": "How many?", "answer": "0", "context": [["Zoë", ["She has none."]]]}
CODE = {"prompt": "def one():\n", "entry_point": "one", "test": "def check(f): assert f() == 1"}
RUBRIC = {"task": "mail", "prompt": "Write to Zoë.", "rubric": "contains: refund\nmax_words: 20"}
SUITES = [
    (AgentbenchOs, "tasks", OS),
    (AgentbenchDb, "tasks", DB),
    (LifelongDb, "tasks", LIFELONG),
    (HotpotQa, "problems", QUESTION),
    (HumanEval, "problems", CODE),
    (Rubric, "briefs", RUBRIC),
]


def saved(content, name="tasks.json"):
    Path(name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return name


def upper(record):
    return {name.upper(): value for name, value in record.items()}


@pytest.mark.parametrize(("suite", "held", "record"), SUITES)
def test_the_way_a_file_is_saved_changes_nothing(suite, held, record):
    wanted, line = getattr(suite(saved(record)), held), json.dumps(record, ensure_ascii=False)
    for content in (
        line.encode("utf-8-sig"),
        line.encode("utf-16"),
        line.encode("cp1252"),
        f"\r\n{line}\r\n \r\n".encode(),
        json.dumps([record], indent=2).replace("\n", "\r").encode(),
        gzip.compress(line.encode()),
        upper(record),
        record if suite is Rubric else {"0": upper(record)},
    ):
        assert getattr(suite(saved(content)), held) == wanted


@pytest.mark.parametrize(("suite", "held", "record"), SUITES)
def test_an_odd_field_is_read_or_refused_with_its_line(suite, held, record):
    for name in record:
        for value in (None, "", "cut \ud83d", 10**400, [], [[]], {}, {"match": {"regex": "a{99999999999}"}}):
            lines = f"{json.dumps(record)}\n{json.dumps({**record, name: value})}"
            try:
                outcome = repr(getattr(suite(saved(lines.encode())), held))
            except MempiError as error:
                outcome = str(error)
                assert outcome.startswith("tasks.json, line 2: ")
            assert "\\ud83d" not in outcome


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (b'{"a": 1,}', "line 2: not valid JSON"),
        ('{"a": "пожди'.encode()[:-1], "line 2: not utf-8"),
        (b'{"a": "\0"}', "line 2 has a NUL"),
        (b'{"a": ' + b"[" * 100 + b"]" * 100 + b"}", "line 2: nested too deeply; the limit is 100"),
        (b'{"' + b"9" * 5000 + b'": {}}', "line 2: the field 'description' is missing"),
        (json.dumps({**OS, "evaluation": {"match": None}}).encode(), "line 2: the field 'check' is missing"),
    ],
    ids=["comma", "cut short", "nul", "depth", "long key", "null match"],
)
def test_a_refusal_names_the_line_and_the_cause(second, message):
    with pytest.raises(MempiError, match=message):
        AgentbenchOs(saved(json.dumps(OS).encode() + b"\n" + second))


def test_the_case_of_a_type_or_a_hash_does_not_change_the_task():
    for suite, record in (
        (AgentbenchDb, {**DB, "type": "insert", "answer_md5": HASH.upper()}),
        (LifelongDb, {**LIFELONG, "answer_info": {"sql": "INSERT …", "md5": HASH.upper()}}),
    ):
        assert suite(saved(record)).tasks["tasks/0"].table_hash == HASH


def test_parquet_columns_may_be_in_any_case():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.Table.from_pylist([upper(RUBRIC)]), "rubrics.parquet")
    assert Rubric("rubrics.parquet").briefs == Rubric(saved(RUBRIC)).briefs


@pytest.mark.parametrize("separator", ",;\t|")
def test_rubrics_from_a_spreadsheet(separator):
    rows = [["Our rubrics"], [], upper(RUBRIC), ["", "", ""], [f'"{cell}"' for cell in RUBRIC.values()]]
    table = "\n".join(map(separator.join, rows)).replace("\n", "\r\n")
    assert Rubric(saved(table.encode("utf-16"), "rubrics.csv")).briefs == Rubric(saved(RUBRIC)).briefs


def test_a_folder_of_rubrics_has_gzipped_files_and_no_hidden_ones():
    Path("in/.ipynb_checkpoints").mkdir(parents=True)
    saved({**RUBRIC, "prompt": "Stale."}, "in/.ipynb_checkpoints/a.json")
    saved(gzip.compress(json.dumps({**RUBRIC, "rubric": "avoids: no"}).encode()), "in/b.json.gz")
    assert [brief.rubric for brief in Rubric("in").briefs.values()] == ["avoids: no"]


def test_two_rubrics_for_one_prompt_are_refused():
    Path("in").mkdir()
    saved(RUBRIC, "in/a.json")
    saved({**RUBRIC, "rubric": "avoids: no"}, "in/b.json")
    with pytest.raises(MempiError, match=r"b\.json, line 1 has the task and prompt of in/a\.json"):
        Rubric("in")


def test_drafts_among_agentbench_scripts_are_no_tasks():
    for folder in ("os/data/2", "os/scripts/2", "mine/scripts"):
        Path(folder).mkdir(parents=True)
    saved([OS], "os/data/2/files.json")
    saved([{"description": "A draft.", "evaluation": {"type": "unknown"}}], "os/scripts/2/draft.json")
    saved(b"not JSON", "os/scripts/2/settings.json")
    saved([OS], "mine/scripts/files.json")
    assert list(AgentbenchOs("os").tasks) == ["data/2/files/0"]
    assert list(AgentbenchOs(".").tasks) == ["mine/scripts/files/0"]  # the other is a repeat


def shell_record(number):
    script = {"command_name": "bash", "script": f"test {number}"}
    checks = {"evaluation_command_item": script, "ground_truth_command_item": script}
    return {"instruction": "Do it.", "initialization_command_item": script, "evaluation_info": checks}


@pytest.mark.parametrize(
    ("suite", "make"),
    [
        (LifelongOs, shell_record),
        (LifelongDb, lambda number: {**LIFELONG, "instruction": f"Add {number}."}),
        (AgentbenchOs, lambda number: {**OS, "evaluation": {"match": str(number)}}),
        (AgentbenchDb, lambda number: {**DB, "description": f"Add {number}."}),
    ],
)
def test_a_second_edition_adds_no_task_and_moves_none(suite, make, caplog):
    records = list(map(make, range(20)))
    saved(dict(enumerate(records)), "a.json")
    alone = suite(".")
    saved("\n".join(map(json.dumps, reversed(records))).encode(), "b.jsonl")
    both = suite(".")
    assert len(both.tasks) == 20
    assert [both.task_ids(split) for split in ("train", "test")] == [alone.task_ids("train"), alone.task_ids("test")]
    assert "20 repeats; b/0 is a/19" in caplog.text


def test_a_problem_under_two_ids_is_one_task():
    pytest.importorskip("math_verify")
    problems = [{"problem": f"What is {number} + 0?", "answer": number} for number in range(20)]
    saved([{**problem, "unique_id": f"algebra/{problem['answer']}"} for problem in problems[:5]], "test.json")
    saved(problems, "train.json")
    suite = Math(".")
    assert len(suite.task_ids("all")) == 20
    assert suite.task_ids("test") == [f"algebra/{number}" for number in range(5)]
