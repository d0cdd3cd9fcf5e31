"""The table of results: on the terminal, and as Markdown, CSV and LaTeX."""

import csv
import io
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from mempi.memory.base import NO_EXTRACTION
from mempi.utils.text import one_line
from mempi_eval.results import MOSTLY, Row

TEXT_COLUMNS = ("suite", "memory", "against")
MAX_WIDTH = 100  # of a printed table
COLUMN_GAP = 2
UNKNOWN = "?"
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": "$<$", ">": "$>$"}
_LATEX |= {"|": "$|$", "[": "{[}", "]": "{]}", "π": r"$\pi$", **{mark: f"\\{mark}" for mark in "&%$#_{}"}}


def label(row: Row) -> str:
    """The memory's name, marked with its k and with whatever makes the row other than its name suggests."""
    marks = [f"k={row['settings']['k']}"] if "k" in row.get("settings", {}) else []
    marks += ["step 0"] * (row.get("guide_step") == 0)
    marks += ["no extraction"] * (row.get("caveat") == NO_EXTRACTION)
    marks += ["online"] * (row.get("mode") == "online") + ["unusable"] * ((row.get("unusable_share") or 0) > MOSTLY)
    return str(row["memory"]) + (f" ({', '.join(marks)})" if marks else "")


def _plain(key: str, shape: str) -> Callable[[Row], str]:
    return lambda row: "" if row.get(key) is None else format(row[key], shape)


def _fit_cost(key: str) -> Callable[[Row], str]:
    return lambda row: "" if key not in row else UNKNOWN if row[key] is None else _count(row[key])


def _count(number: float) -> str:
    return f"{number / 1e6:,.1f}M" if number >= 1e6 else f"{number:,.0f}"


def _versus(shape: str) -> Callable[[Row], str]:
    return lambda row: shape.format(**row["versus"]) if row.get("versus") else ""


def _success(row: Row) -> str:
    return f"{row['success']:.3f}" + (" [{:.2f}, {:.2f}]".format(*row["interval"]) if "interval" in row else "")


def _p(row: Row) -> str:
    p = row["versus"]["p_holm"] if row.get("versus") else None
    return "" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"


COLUMNS: dict[str, Callable[[Row], str]] = {
    "suite": _plain("suite", ""),
    "memory": label,
    "tasks": _plain("tasks", "d"),
    "seeds": _plain("seeds", "d"),
    "success": _success,
    "at first": lambda row: f"{row['first_success']:.3f}" if row.get("attempt_budget", 1) > 1 else "",
    "first play": _plain("first_play_success", ".3f"),
    "score": _plain("score", ".2f"),
    "against": _versus("{baseline}"),
    "difference": _versus("{difference:+.3f} [{interval[0]:+.2f}, {interval[1]:+.2f}]"),
    "p (Holm)": _p,
    "helped": _versus("{helped}"),
    "harmed": _versus("{harmed}"),
    "forgetting": _plain("forgetting", ".2f"),
    "speak rate": _plain("speak_rate", ".2f"),
    "hint tokens": _plain("hint_tokens", ".1f"),
    "agent tokens": _plain("agent_tokens", ".0f"),
    "memory tokens": _plain("memory_tokens", ".0f"),
    "attempts": lambda row: f"{row['attempts']:.1f} of {row['attempt_budget']}" if "attempts" in row else "",
    "fit episodes": _fit_cost("total_fit_episodes"),
    "fit tokens": _fit_cost("total_fit_tokens"),
    "memory s": _plain("memory_seconds", ".2f"),
    "episode s": _plain("episode_seconds", ".2f"),
    "faults": _plain("faults", "d"),
}


def cells(rows: Sequence[Row]) -> list[list[str]]:
    """The headings, then a line a row. A column with nothing in it is left out."""
    columns = [[heading, *map(show, rows)] for heading, show in COLUMNS.items()]
    return [list(line) for line in zip(*(column for column in columns if any(column[1:])), strict=True)]


def parts(rows: Sequence[Row]) -> list[list[list[str]]]:
    """The columns in up to three groups, as tables that each fit a screen."""
    lines = cells(rows)
    head = lines[0]
    names = head.index("memory") + 1
    breaks = ["helped" if "helped" in head else "speak rate", "fit episodes"]
    starts = [names, *(head.index(heading) for heading in breaks if heading in head), len(head)]
    return [[line[:names] + line[start:end] for line in lines] for start, end in pairwise(starts)]


def flat(row: Row) -> dict[str, Any]:
    """A row's figures, each as one number or name."""
    versus = row.get("versus") or {}
    figures = {key: value for key, value in {**row, **versus}.items() if not isinstance(value, dict | list)}
    figures.pop("versus", None)
    for prefix, bounds in {"success": row.get("interval"), "difference": versus.get("interval")}.items():
        figures |= {f"{prefix}_low": bounds[0], f"{prefix}_high": bounds[1]} if bounds else {}
    return figures | {"label": label(row)} | row.get("measures", {})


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


def markdown_table(lines: Sequence[Sequence[str]], text_columns: Sequence[str] = TEXT_COLUMNS) -> str:
    """Headings and lines of cells in Markdown."""
    head, *body = lines
    rule = ["---" if heading in text_columns else "--:" for heading in head]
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


def kind_cells(rows: Sequence[Row]) -> list[list[str]]:
    """Success and speak rate for each kind of task; empty where there are no kinds, or too many to show."""
    kinds = list(dict.fromkeys(kind for row in rows for kind in row.get("by_kind", {})))
    if not 1 < len(kinds) <= 12:
        return []

    def shown(row: Row, kind: str) -> str:
        cell = row["by_kind"].get(kind)
        retried = row.get("attempt_budget", 1) > 1
        first = f" ({cell['first_success']:.2f} at first)" if cell and retried else ""
        return f"{cell['success']:.2f}{first}, speaks {cell['speak_rate']:.2f}" if cell else ""

    return [["memory", *kinds]] + [
        [f"{row.get('suite', '')} {row['memory']}".lstrip(), *(shown(row, kind) for kind in kinds)]
        for row in rows
        if row.get("by_kind")
    ]


def measure_lines(rows: Sequence[Row]) -> list[str]:
    """A line of text for each row that has numeric measures beyond the table's columns."""
    return [
        f"{row.get('suite', '')} {row['memory']}: ".lstrip()
        + ", ".join(
            f"{key} {_count(value) if value >= 1000 else format(value, '.3g')}" for key, value in measures.items()
        )
        for row in rows
        if (measures := {k: v for k, v in row.get("measures", {}).items() if isinstance(v, int | float)})
    ]


def title(results: Mapping[str, Any]) -> str:
    """The heading of the results: their environment and split."""
    return f"{results['env']}, {results['split']} split"


def print_table(results: Mapping[str, Any]) -> None:
    """Prints the verdict, then the outcomes, the costs, the breakdown by kind, the endpoints' usage and the notes."""
    console = _console()
    print_verdict(results.get("verdict", ()))
    _print_prose(console, title(results))
    for lines in filter(None, [*parts(results["results"]), kind_cells(results["results"])]):
        for head, *body in _within(console.width, lines):
            table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
            for heading in head:
                side: JustifyMethod = "left" if heading in TEXT_COLUMNS else "right"
                table.add_column(Text(one_line(heading)), justify=side, overflow="fold")
            for line in body:
                table.add_row(*(Text(one_line(cell)) for cell in line))
            console.print()
            console.print(table)
    console.print()
    if (usage := results["usage"])["requests"]:
        counts = "{requests:,} requests, {input_tokens:,} tokens in, {output_tokens:,} out, cost {cost:.4f}"
        _print_prose(console, f"Endpoints, over the whole run: {counts.format(**usage)}")
    for note in [*measure_lines(results["results"]), *results["notes"]]:
        _print_prose(console, note)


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


def _print_prose(console: Console, text: str, indent: int = 0) -> None:
    """In a file a sentence stays on one line, so that it can be searched for."""
    margin = " " * indent
    text = one_line(text)
    wrapped = textwrap.wrap(text, console.width - indent, break_long_words=False) if console.is_terminal else [text]
    console.print("\n".join(margin + line for line in wrapped), soft_wrap=True)


def _within(width: int, lines: Sequence[Sequence[str]]) -> list[list[list[str]]]:
    """The table cut between columns into tables of at most that width, each of which repeats the rows' names."""
    widths = [max(map(cell_len, column)) + COLUMN_GAP for column in zip(*lines, strict=True)]
    names = lines[0].index("memory") + 1
    starts = [names]
    for column in range(names + 1, len(widths)):
        if sum(widths[:names]) + sum(widths[starts[-1] : column + 1]) > width + COLUMN_GAP:
            starts.append(column)
    return [[[*line[:names], *line[start:end]] for line in lines] for start, end in pairwise([*starts, len(widths)])]
