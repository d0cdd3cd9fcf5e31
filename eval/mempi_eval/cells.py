"""What the tables of memories, settings, pairs and hints hold, as lines of text. `tables.py` renders them."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from mempi.memory.base import NO_EXTRACTION
from mempi.utils.text import clipped
from mempi_eval.results import MOSTLY, Row

Lines = list[list[str]]  # the headings, then a line for each row
Columns = Mapping[str, Callable[[Row], str]]  # by heading

TEXT_COLUMNS = ("suite", "setting", "memory", "against", "played in", "hint", "unknown tools")
UNKNOWN = "?"
MAX_HINT_CHARS = 600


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
    "score": _plain("score", ".2f"),
    "against": _versus("{baseline}"),
    "difference": _versus("{difference:+.3f} [{interval[0]:+.2f}, {interval[1]:+.2f}]"),
    "p (Holm)": _p,
    "helped": _versus("{helped}"),
    "harmed": _versus("{harmed}"),
    "first play": _plain("first_play_success", ".3f"),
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


def _from_the_best(row: Row) -> str:
    return "best" if row["best"] else COLUMNS["difference"](row)


def _hint_gain(row: Row) -> str:
    if "difference" not in row:
        return ""
    return "{difference:+.2f} [{difference_low:+.2f}, {difference_high:+.2f}]".format(**row)


def _columns(*headings: str) -> Columns:
    return {heading: COLUMNS[heading] for heading in headings}


SETTING_COLUMNS: Columns = {
    "setting": _plain("setting", ""),
    **_columns("memory", "tasks", "seeds", "success"),
    "by seed": lambda row: ", ".join(f"{success:.2f}" for success in row["by_seed"]),
    "from the best": _from_the_best,
    **_columns("p (Holm)", "speak rate", "hint tokens"),
}
PAIR_COLUMNS: Columns = {
    "setting": _plain("setting", ""),
    **_columns("memory", "tasks", "seeds", "against", "difference", "p (Holm)"),
}
HINT_COLUMNS: Columns = {
    "played in": _plain("played_in", ""),
    "hint": lambda row: clipped(row["hint"], MAX_HINT_CHARS),
    "uses": _plain("uses", ",d"),
    "tasks": _plain("tasks", ",d"),
    "success": _plain("success", ".2f"),
    "without a hint": _plain("success_without", ".2f"),
    "difference": _hint_gain,
    "unknown tools": lambda row: ", ".join(row["unknown_tools"]),
}


def cells(rows: Sequence[Row], columns: Columns = COLUMNS) -> Lines:
    """The headings, then a line a row. A column with nothing in it is left out."""
    filled = [[heading, *map(show, rows)] for heading, show in columns.items()]
    return [list(line) for line in zip(*(column for column in filled if any(column[1:])), strict=True)]


def pair_cells(tests: Sequence[Row]) -> Lines:
    """A line for each pair of settings that was tested."""
    return cells([{**test, "versus": test} for test in tests], PAIR_COLUMNS)


def parts(rows: Sequence[Row]) -> list[Lines]:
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


def kind_cells(rows: Sequence[Row]) -> Lines:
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
