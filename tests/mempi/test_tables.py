"""Users' files in each encoding, dialect and workbook: every row as it was typed, or a message with the cause."""

import codecs
import csv
import datetime
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import xlsxwriter

from mempi import MempiError
from mempi.bank.bank import MAX_FIELD_CHARS, load_bank
from mempi.formats.logs.logs import read_logs
from mempi.formats.tables import workbooks
from mempi.formats.tables.tables import read_records, read_text
from mempi_envs.writing.rubric import Rubric

HEADER = ["Task", "Hint"]
WESTERN = [
    "é",
    "It\u2019s the \u201cPay\u201d button",
    "Größe wählen, dann „Fuß“",
    "Señor, ¿qué año?",
    "Ação rápida",
    "«\xa0Déjà payé\xa0» à l\u2019hôtel",
    "Hyvää päivää",
    "€5 \u2013 £3…",
]


def saved(content, name="hints.csv"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(name)


def rows_of(path):
    return [(entry.task, entry.hint) for entry in load_bank(Path(path))]


def workbook(name="hints.xlsx", **sheets):
    with xlsxwriter.Workbook(name, {"default_date_format": "dd/mm/yy"}) as book:
        for title, rows in sheets.items():
            sheet = book.add_worksheet(title)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
            if title == "hidden":
                sheet.hide()
    return Path(name)


@pytest.mark.parametrize("text", WESTERN)
@pytest.mark.parametrize("padding", [0, 300])
def test_windows_1252_is_read_and_the_guess_is_shown(text, padding, caplog):
    table = "task;hint\r\n" + "Open the door;Push it\r\n" * padding + f"Pay;{text}\r\n"
    assert rows_of(saved(table.encode("cp1252")))[-1] == ("Pay", text)
    assert f", so line {padding + 2} has 'Pay;" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_unicode_with_a_mark_is_never_guessed_at(encoding, caplog):
    for text in (*WESTERN, "茶", "Ã©", "\x1b[0m\x07§¶±", "🫖" * 50):
        assert read_text(saved(f"\ufeff{text}".encode(encoding))) == text
    assert not caplog.text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Нажмите кнопку", "cp1251"), ("Πατήστε", "cp1253"), ("请按按钮", "gbk"), ("ボタンを押す", "shift_jis")],
)
def test_other_code_pages_are_read(text, encoding, caplog):
    assert rows_of(saved(f"task,hint\nPay,{text}".encode(encoding))) == [("Pay", text)]
    assert f"line 2 has 'Pay,{text}'" in caplog.text


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_utf_8_that_is_cut_short_is_refused_with_its_line(mark):
    cell = "it\u2019s \u2019".encode()[:-1]
    with pytest.raises(MempiError, match=r"(?i)line 3: not utf-8.*save it as UTF-8"):
        load_bank(saved(mark + b"task,hint\nOpen the door,Push it\nPay," + cell))


@pytest.mark.parametrize(
    "table",
    [
        "[v2] Shop hints\ntask,hint\nPay,Use the card",
        "{draft}\n\ntask\thint\nPay\tUse the card",
        "sep=;\ntask;hint;Who, when, where, why\nPay;Use the card;Jo",
        "| Task | Hint |\n|:--|--:|\n| Pay | Use the card |\n",
        "# Hints\n\ntask | hint\n--- | ---\nPay | Use the card\n\nThat is all.\n",
        "'id'\ttask\thint\t~n~\n1\tPay\tUse the card",
        'Task list, May\n"Cost, EUR"\t" Task "\thint\n1\tPay\tUse the card',
        "```csv\ntask,hint\nPay,Use the card\n```",
        "task,hint\n----,----\nPay,Use the card",
    ],
)
def test_what_surrounds_the_rows_is_no_hint(table):
    assert rows_of(saved(table)) == [("Pay", "Use the card")]


def test_markdown_has_no_quoting_and_may_have_several_tables():
    table = (
        '| task | hint |\n|-|-|\n| Count | "Go" runs ls \\| wc |\n\n## More\n\n| task | hint |\n|-|-|\n| Pay | 5" |\n'
    )
    assert rows_of(saved(table, "hints.md")) == [("Count", '"Go" runs ls | wc'), ("Pay", '5"')]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('task\thint\nA\t"Press\nB\tWait\nC\tTake the 9"\n', "line 2: a quote mark joins the lines up to 4"),
        ('task|hint|note\nA|Go\nB|"Press\nC|Take the 9"|x\n', "line 3: a quote mark joins the lines up to 4"),
        ('task\thint\nA\tGo\nB\t"Pay" is on the left\n', "line 3: a cell starts with a quote mark"),
        ('task,hint\nA,"Press\nB,Wait\nC,Go\n', "line 2: a cell starts with a quote mark"),
        ('task,hint\nA,"Go\non"\n,"Then\nstop"\n', "line 4: there is no task"),
        ("task|hint\n-|-\nA|Go on to the\nend\n", "line 4: there is no hint"),
        ("|task|hint|\n|-|-|\n|A|ls | wc|\n", "line 3: more cells than columns"),
        ("|task|hint|\n|-|-|\n|A|Go|\n\n|who|when|\n|-|-|\n|Jo|May|\n", "line 5: a second table has other columns"),
    ],
)
def test_an_unclear_table_is_refused_at_the_line_where_it_goes_wrong(table, message):
    with pytest.raises(MempiError, match=message):
        load_bank(saved(table))


def test_a_json_file_with_a_comment_is_not_blamed_for_its_header():
    with pytest.raises(MempiError, match="line 1: not valid JSON"):
        load_bank(saved('// mine\n{"task": "A", "hint": "Go"}', "hints.jsonl"))


def test_a_quoted_cell_may_span_lines(caplog):
    assert rows_of(saved('task\thint\nA\t"if x:\n\treturn"\n')) == [("A", "if x:\n\treturn")]
    assert not caplog.text
    assert rows_of(saved('task,hint\nA,"Press\nB,Take the 9"\n')) == [("A", "Press\nB,Take the 9")]
    assert "line 2: a quote mark joins the lines up to 3" in caplog.text


def test_a_row_that_is_too_long_is_named_and_the_others_are_read(caplog):
    long = "x" * 2 * MAX_FIELD_CHARS
    bound = csv.field_size_limit()
    rows = [("A", "Go"), ("B", long), ("C", "Stop")]
    lines = "\n".join(json.dumps({"task": task, "hint": hint}) for task, hint in rows)
    for content, line in ((lines, 2), ("\n".join(map(",".join, [HEADER, *rows])), 3)):
        assert rows_of(saved(content, "bank")) == [rows[0], rows[2]]
        assert f"bank, line {line} is left out: its hint is over 100,000 characters" in caplog.text
    assert csv.field_size_limit() == bound


def test_a_logged_task_that_is_too_long_is_named_before_any_hint_is_written(caplog):
    goals = ["Pay.", "x" * (MAX_FIELD_CHARS + 1)]
    reply = {"role": "assistant", "content": "Done."}
    chats = [{"messages": [{"role": "user", "content": goal}, reply], "reward": 1} for goal in goals]
    for name, content, line in (
        ("log.jsonl", "\n".join(map(json.dumps, chats)), 2),
        ("log.txt", "".join(f"Task: {goal}\n> go\nDone.\n" for goal in goals), 4),
    ):
        assert [episode.task.goal for episode in read_logs(saved(content, name)).episodes] == ["Pay."]
        assert f"{name}, line {line} is left out: its task is over" in caplog.text


def test_a_workbook_gives_every_visible_table_as_it_was_typed(caplog):
    shop = [["Our hints"], [], [None, *HEADER], [None, "Café", '"Go"\nthen, stop'], [], [None, 7, 0.1 + 0.2]]
    dates = [HEADER[::-1], [datetime.date(2031, 2, 1), True]]
    path = workbook(notes=[["Read me"]], shop=shop, hidden=[HEADER, ["Old", "Stale"]], dates=dates)
    assert rows_of(path) == [("Café", '"Go"\nthen, stop'), ("7", "0.3"), ("TRUE", "2031-02-01")]
    assert "sheet 'notes' needs a header row" in caplog.text


def test_a_merged_cell_counts_in_each_row_and_an_error_names_the_row():
    with xlsxwriter.Workbook("hints.xlsx") as book:
        sheet = book.add_worksheet("shop")
        sheet.write_row("A2", HEADER)
        sheet.merge_range("A3:A4", "Pay")
        sheet.write_column("B3", ["Use the card", "Keep the slip"])
    assert rows_of("hints.xlsx") == [("Pay", "Use the card"), ("Pay", "Keep the slip")]
    with pytest.raises(MempiError, match="sheet 'shop', row 4: there is no hint"):
        load_bank(workbook(shop=[[], HEADER, ["A", "Go"], ["B"]]))


def test_folders_of_logs_and_rubrics_may_hold_workbooks(caplog):
    Path("in").mkdir()
    workbook("in/a.xlsx", one=[[*HEADER, "prompt", "rubric"], ["mail", "Be brief", "Write.", "max_words: 9"]])
    workbook("in/budget.xlsx", one=[["month", "cost"]])
    saved(b"\x02Jo\0", "in/~$a.xlsx")
    saved(b"", "in/exported.xlsx")
    saved("task,hint,prompt,rubric\n", "in/exported.csv")
    assert [entry.hint for entry in read_logs(Path("in")).hints] == ["Be brief"]
    assert [brief.rubric for brief in Rubric("in").briefs.values()] == ["max_words: 9"]
    assert "budget.xlsx needs a header row" in caplog.text and "exported.xlsx is left out" in caplog.text


def test_a_small_workbook_cannot_ask_for_much(monkeypatch):
    def read(path):
        assert path.stat().st_size < 2**16
        return list(read_records(path, [["task"]], limit=2**20))

    with zipfile.ZipFile(workbook(one=[HEADER]), "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("padding.xml", " " * 2**21)
    with pytest.raises(MempiError, match="unpacks to more than the limit of 1 MiB"):
        read(Path("hints.xlsx"))
    with pytest.raises(MempiError, match="its cells hold more than the limit of 1 MiB"):
        read(workbook(one=[HEADER, *[["x" * 30_000]] * 50]))
    with xlsxwriter.Workbook("far.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "task")
        sheet.write("CA1048576", "stray")
    with pytest.raises(MempiError, match="more than the limit of 2048 MiB of memory"):
        read(Path("far.xlsx"))
    monkeypatch.setattr(workbooks, "MAX_SECONDS", 0)
    with pytest.raises(MempiError, match="takes over 0 seconds"):
        read(workbook(one=[HEADER]))


def test_an_archive_that_is_no_workbook_is_refused():
    with zipfile.ZipFile("hints.xlsx", "w") as archive:
        archive.writestr("hints.csv", "task,hint\nA,Go")
    with pytest.raises(MempiError, match=r"hints.xlsx cannot be read as a workbook \(.+\); save it again"):
        load_bank(Path("hints.xlsx"))


def test_an_interpreter_without_the_libraries_reads_json_and_names_what_else_it_needs():
    files = [saved('{"task": "Café"}', "a.json"), saved("task\nA"), saved(b"\xe9", "b.csv"), workbook(one=[HEADER])]
    program = """
import pathlib, sys
sys.modules.update(dict.fromkeys(["chardet", "clevercsv", "python_calamine"]))
import mempi, mempi_envs.writing.rubric
from mempi.formats.tables.tables import read_records
for name in sys.argv[1:]:
    try:
        print(len(list(read_records(pathlib.Path(name), [["task"]]))))
    except mempi.MempiError as error:
        print(str(error).rpartition("pip install ")[2])
"""
    said = subprocess.run([sys.executable, "-c", program, *files], capture_output=True, text=True, check=True).stdout
    assert said.split() == ["1", "clevercsv", "chardet", "python-calamine"]
