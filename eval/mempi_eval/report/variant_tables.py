"""The table of a sweep's settings, and that of their pairs, as lines of text."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mempi.utils.text import one_line
from mempi_eval.results import Row
from mempi_eval.tables import COLUMNS, as_csv, label, markdown_table, markdown_text

TEXT_COLUMNS = ("setting", "memory", "against")
NOT_PRINTED = ("tasks", "by seed", "hint tokens")  # so that it fits WIDTH
WIDTH = 100
TITLE = "Settings against each other"


def setting_cells(rows: Sequence[Row]) -> list[list[str]]:
    """The headings, then a line for each setting."""
    columns = {
        "setting": lambda row: row["setting"],
        "memory": label,
        **{heading: COLUMNS[heading] for heading in ("tasks", "seeds", "success")},
        "by seed": lambda row: ", ".join(f"{each:.2f}" for each in row["by_seed"]),
        "from the best": lambda row: "best" if row["best"] else COLUMNS["difference"](row),
        **{heading: COLUMNS[heading] for heading in ("p (Holm)", "speak rate", "hint tokens")},
    }
    return [list(columns), *([show(row) for show in columns.values()] for row in rows)]


def pair_cells(pairs: Sequence[Row]) -> list[list[str]]:
    """The headings, then a line for each pair of settings that was tested."""
    shared = ("memory", "tasks", "seeds", "against", "difference", "p (Holm)")
    lines = [[pair["setting"], *(COLUMNS[each]({**pair, "versus": pair}) for each in shared)] for pair in pairs]
    return [["setting", *shared], *lines]


def variants_markdown(variants: Mapping[str, Any]) -> str:
    """The settings' table, the findings, and the table of the pairs."""
    findings = [f"{markdown_text(sentence)}\n" for sentence in variants["findings"]]
    settings = markdown_table(setting_cells(variants["rows"]), TEXT_COLUMNS)
    pairs = [markdown_table(pair_cells(variants["pairs"]), TEXT_COLUMNS)] if variants["pairs"] else []
    return "\n".join([settings, *findings, *pairs])


def variants_csv(variants: Mapping[str, Any]) -> str:
    """The settings' figures, unrounded."""
    tested = ("baseline", "difference", "interval", "p", "p_holm")
    return as_csv(
        [{**row, "versus": row["versus"] and {key: row["versus"][key] for key in tested}} for row in variants["rows"]]
    )


def print_variants(variants: Mapping[str, Any]) -> None:
    """Prints the settings' table and the findings."""
    console = Console(highlight=False, markup=False, emoji=False)
    console.width = min(console.width, WIDTH) if console.is_terminal else WIDTH
    columns = [each for each in zip(*setting_cells(variants["rows"]), strict=True) if each[0] not in NOT_PRINTED]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    for heading, *cells in columns:
        if heading in TEXT_COLUMNS:
            table.add_column(heading, overflow="fold")
        else:  # the names give way, and never a figure
            table.add_column(heading, justify="right", width=max(map(len, [*heading.split(), *cells])) + 1)
    for line in list(zip(*columns, strict=True))[1:]:
        table.add_row(*(Text(one_line(cell)) for cell in line))
    console.print(f"\n{TITLE}\n")
    console.print(table)
    console.print("", *map(one_line, variants["findings"]), "", sep="\n", soft_wrap=True)
