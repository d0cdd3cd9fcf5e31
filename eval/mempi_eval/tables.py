"""Renders tables: on the terminal, and as Markdown, CSV and LaTeX. `cells.py` says what they hold."""

import csv
import io
import re
import textwrap
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from mempi.utils.text import one_line
from mempi_eval.cells import (
    SETTING_COLUMNS,
    TEXT_COLUMNS,
    Lines,
    cells,
    flat,
    kind_cells,
    measure_lines,
    pair_cells,
    parts,
)
from mempi_eval.results import Row

MAX_WIDTH = 100  # of a printed table
COLUMN_GAP = 2
NOT_PRINTED = ("tasks", "by seed", "hint tokens")  # of the settings, so that they fit one table
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": "$<$", ">": "$>$"}
_LATEX |= {"|": "$|$", "[": "{[}", "]": "{]}", "π": r"$\pi$", **{mark: f"\\{mark}" for mark in "&%$#_{}"}}


def as_csv(rows: Sequence[Row]) -> str:
    """Every figure of the rows, unrounded, with text escaped so that no spreadsheet runs it."""

    def inert(value: Any) -> Any:  # a spreadsheet would run it as a formula
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value

    records = [{inert(key): inert(value) for key, value in flat(row).items()} for row in rows]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for each in records for key in each)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def markdown_text(text: str) -> str:
    """The text on one line, escaped so that Markdown makes no tag, link, emphasis, formula or heading of it."""
    marks = r"[\\`*|&~$]|<(?!0)|\](?=[(\[:])|(?<!\w)_|_(?!\w)|^[#>]|^[-+](?![\d.])"
    return re.sub(marks, r"\\\g<0>", one_line(text))


def markdown_table(lines: Lines) -> str:
    """Headings and lines of cells in Markdown."""
    head, *body = lines
    rule = ["---" if heading in TEXT_COLUMNS else "--:" for heading in head]
    return "".join(f"| {' | '.join(line)} |\n" for line in [head, rule, *(map(markdown_text, line) for line in body)])


def as_markdown(rows: Sequence[Row], notes: Sequence[str]) -> str:
    """The table in Markdown, with the notes as paragraphs under it."""
    return markdown_table(cells(rows)) + "".join(f"\n{markdown_text(note)}\n" for note in notes)


def as_latex(rows: Sequence[Row], notes: Sequence[str]) -> str:
    """The table as a booktabs `tabular`, with the notes as comments above it."""
    head, *body = cells(rows)
    first, *others = (
        " & ".join(one_line(cell).translate(str.maketrans(_LATEX)) for cell in line) for line in [head, *body]
    )
    layout = "".join("l" if heading in TEXT_COLUMNS else "r" for heading in head)
    lines = ["% Needs the booktabs package.", *(f"% {one_line(note)}" for note in notes)]
    lines += [rf"\begin{{tabular}}{{{layout}}}", r"\toprule", rf"{first} \\", r"\midrule"]
    return "\n".join([*lines, *(rf"{line} \\" for line in others), r"\bottomrule", r"\end{tabular}", ""])


def settings_markdown(variants: Mapping[str, Any]) -> str:
    """A sweep's table of settings, its findings, and the table of its pairs."""
    settings = markdown_table(cells(variants["rows"], SETTING_COLUMNS))
    findings = [f"{markdown_text(sentence)}\n" for sentence in variants["findings"]]
    pairs = [markdown_table(pair_cells(variants["pairs"]))] if variants["pairs"] else []
    return "\n".join([settings, *findings, *pairs])


def settings_csv(variants: Mapping[str, Any]) -> str:
    """The settings' figures, unrounded."""
    tested = ("baseline", "difference", "interval", "p", "p_holm")
    return as_csv(
        [{**row, "versus": row["versus"] and {key: row["versus"][key] for key in tested}} for row in variants["rows"]]
    )


def title(results: Mapping[str, Any]) -> str:
    """The heading of the results: their environment and split."""
    return f"{results['env']}, {results['split']} split"


def print_table(results: Mapping[str, Any]) -> None:
    """Prints the verdict, then the outcomes, the costs, the breakdown by kind, the endpoints' usage and the notes."""
    console = _console()
    print_verdict(results.get("verdict", ()))
    _print_prose(console, title(results))
    for lines in filter(None, [*parts(results["results"]), kind_cells(results["results"])]):
        _print_cells(console, lines)
    console.print()
    if (usage := results["usage"])["requests"]:
        counts = "{requests:,} requests, {input_tokens:,} tokens in, {output_tokens:,} out, cost {cost:.4f}"
        _print_prose(console, f"Endpoints, over the whole run: {counts.format(**usage)}")
    for note in [*measure_lines(results["results"]), *results["notes"]]:
        _print_prose(console, note)


def print_settings(variants: Mapping[str, Any]) -> None:
    """Prints a sweep's table of settings, and its findings."""
    console = _console()
    console.print("\nSettings against each other")
    columns = {heading: show for heading, show in SETTING_COLUMNS.items() if heading not in NOT_PRINTED}
    _print_cells(console, cells(variants["rows"], columns))
    console.print()
    for sentence in variants["findings"]:
        _print_prose(console, sentence)
    console.print()


def print_verdict(sentences: Sequence[str]) -> None:
    """Prints a line for each, under a heading."""
    if sentences:
        console = _console()
        console.print("\nVerdict", style="bold")
        for sentence in sentences:
            _print_prose(console, sentence, indent=2)
        console.print()


def _console() -> Console:
    console = Console(highlight=False, markup=False, emoji=False)
    console.width = min(console.width, MAX_WIDTH) if console.is_terminal else MAX_WIDTH
    return console


def _print_cells(console: Console, lines: Lines) -> None:
    for head, *body in _within(console.width, lines):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
        for heading in head:
            is_text = heading in TEXT_COLUMNS  # a long name gives way, and never a figure
            side: JustifyMethod = "left" if is_text else "right"
            table.add_column(Text(one_line(heading)), justify=side, overflow="fold", no_wrap=not is_text)
        for line in body:
            table.add_row(*(Text(one_line(cell)) for cell in line))
        console.print()
        console.print(table)


def _print_prose(console: Console, text: str, indent: int = 0) -> None:
    """In a file a sentence stays on one line, so that it can be searched for."""
    margin = " " * indent
    text = one_line(text)
    wrapped = textwrap.wrap(text, console.width - indent, break_long_words=False) if console.is_terminal else [text]
    console.print("\n".join(margin + line for line in wrapped), soft_wrap=True)


def _within(width: int, lines: Lines) -> list[Lines]:
    """The table cut between columns into tables of at most that width, each of which repeats the rows' names."""
    widths = [max(map(cell_len, column)) + COLUMN_GAP for column in zip(*lines, strict=True)]
    names = lines[0].index("memory") + 1
    starts = [names]
    for column in range(names + 1, len(widths)):
        if sum(widths[:names]) + sum(widths[starts[-1] : column + 1]) > width + COLUMN_GAP:
            starts.append(column)
    return [[[*line[:names], *line[start:end]] for line in lines] for start, end in pairwise([*starts, len(widths)])]
