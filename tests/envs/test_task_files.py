"""Task files and rubrics, as people save them."""

import gzip
import json
from pathlib import Path

import pytest

from mempi.errors import MempiError
from mempi_envs.reasoning.hotpotqa import HotpotQa
from mempi_envs.reasoning.humaneval import HumanEval
from mempi_envs.terminal.agentbench import AgentbenchDb, AgentbenchOs
from mempi_envs.terminal.lifelong import LifelongDb
from mempi_envs.writing.judges import criteria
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
        (b'{"a": "\xe9"}', "line 2: not UTF-8"),
        (b'{"a": "\0"}', "line 2 has a NUL"),
        (b'{"a": ' + b"[" * 100 + b"]" * 100 + b"}", "line 2: nested too deeply; the limit is 100"),
        (b'{"' + b"9" * 5000 + b'": {}}', "line 2: the field 'description' is missing"),
        (json.dumps({**OS, "evaluation": {"match": None}}).encode(), "line 2: the field 'check' is missing"),
    ],
    ids=["comma", "latin-1", "nul", "depth", "long key", "null match"],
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


def test_a_folder_of_rubrics_has_gzipped_files_and_no_hidden_ones(caplog):
    Path("in/.ipynb_checkpoints").mkdir(parents=True)
    saved({**RUBRIC, "prompt": "Stale."}, "in/.ipynb_checkpoints/a.json")
    saved(RUBRIC, "in/a.json")
    saved(gzip.compress(json.dumps({**RUBRIC, "rubric": "avoids: no"}).encode()), "in/b.json.gz")
    assert [brief.rubric for brief in Rubric("in").briefs.values()] == ["avoids: no"]
    assert "b.json.gz, line 1 replaces an earlier row" in caplog.text


def test_a_criterion_may_have_curly_quotes():
    assert criteria("Contains: \u201crefund\u201d") == [("contains", "refund")]
