"""The report's figures, as SVG. Each is left out where there is nothing to draw."""

import io
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from statistics import fmean
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from mempi.rollout.attempts import Trial
from mempi_eval.outcomes import is_graded
from mempi_eval.results import Row

Lines = dict[str, tuple[Sequence[float], Sequence[float]]]

DIFFICULTY_BINS = 4
LABEL_CHARS = 50  # a longer line would squeeze the axes out of the figure
BOUND = "bound"
DASHES = ("-", "--", ":", "-.")  # settings that share a stage have one curve there, and must all show
COLOURS = [matplotlib.colormaps["tab20"](place) for start in (0, 1) for place in range(start, 20, 2)]
STYLE = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "mempi", "font.size": 9}
TRAINING = {
    "Stage 1": ("distill", ["loss"]),
    "Stage 2: training tasks": ("reinforce", ["success_speak", "success_abstain", "speak_rate"]),
    "Stage 2: validation": ("validation", ["success", "success_speak", "success_abstain", "speak_rate"]),
}


def charts(rows: Sequence[Row], trials: Mapping[str, Sequence[Trial]], metrics: Sequence[Row]) -> dict[str, str]:
    """Each figure's SVG by its caption, from the results, the episodes and the lines of `metrics.jsonl`."""
    plans = [
        *_cost(rows),
        *_difficulty(trials),
        *_streams(rows),
        *_forgetting(rows),
        *_sweeps(rows),
        *_training(metrics),
    ]
    names = list(dict.fromkeys(row["memory"] for row in rows))
    with styled():
        return {caption: _draw(lines, x, y, names) for caption, lines, x, y in plans if lines}


def overlaid_curves(curves: Mapping[str, Mapping[str, Mapping[str, Sequence[float]]]]) -> dict[str, str]:
    """A figure for each of merged runs' `curves`, with a line and a band for each setting."""
    names = list(dict.fromkeys(name for by_setting in curves.values() for name in by_setting))
    stages = {stage: caption for caption, (stage, _) in TRAINING.items()}
    figures = {}
    with styled():
        for key, by_setting in curves.items():
            stage, metric = key.split("/")
            lines: Lines = {name: (each["step"], each["mean"]) for name, each in by_setting.items()}
            bands: Lines = {name: (each["low"], each["high"]) for name, each in by_setting.items()}
            figures[f"{stages[stage]}, {metric.replace('_', ' ')}"] = _draw(lines, "step", metric, names, bands)
    return figures


@contextmanager
def styled() -> Iterator[None]:
    """Draw every figure of the report within this."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text
        yield


Plan = tuple[str, Lines, str, str]


def _graded(rows: Sequence[Row]) -> str:
    """Where tasks are graded by degrees, or none counts as a success, the score tells more."""
    scores = {score for row in rows for score in row.get("stream", {}).get("score", ())}
    graded = is_graded(scores, success_varies={row["success"] for row in rows} not in ({0}, {1}))
    return "score" if graded and all("score" in row for row in rows) else "success"


def _cost(rows: Sequence[Row]) -> Iterator[Plan]:
    for suite in dict.fromkeys(row.get("suite") for row in rows if not row.get("varied")):
        part = [row for row in rows if row.get("suite") == suite]
        y = _graded(part)
        where = f" ({suite})" if suite else ""
        costs = [(row.get("agent_tokens") or row["hint_tokens"]) + row.get("memory_tokens", 0) for row in part]
        points: Lines = {row["memory"]: ([cost], [row[y]]) for row, cost in zip(part, costs, strict=True)}
        yield f"{y.capitalize()} against token cost{where}", points, "tokens a task, agent and memory", y


def _difficulty(trials: Mapping[str, Sequence[Trial]]) -> Iterator[Plan]:
    """A task is as difficult as the share of the other memories that fail it at their first attempt."""
    first = {
        name: {t.episode.task.id: t.attempts[0] for t in each if not t.episode.fault} for name, each in trials.items()
    }
    lines: Lines = {}
    for name, episodes in first.items():
        bins = defaultdict(list)
        for task_id, episode in episodes.items():
            if others := [not e[task_id].success for other, e in first.items() if other != name and task_id in e]:
                bins[min(int(fmean(others) * DIFFICULTY_BINS), DIFFICULTY_BINS - 1)].append((fmean(others), episode))
        if any(episode.hints for episode in episodes.values()) and bins:
            groups = [bins[place] for place in sorted(bins)]
            lines[name] = [fmean(d for d, _ in g) for g in groups], [fmean(bool(e.hints) for _, e in g) for g in groups]
    gated = {name: line for name, line in lines.items() if min(line[1]) < 1}  # the rest would lie on one another
    yield "Speak rate against task difficulty", gated or lines, "share of the other memories that fail", "speak rate"


def _streams(rows: Sequence[Row]) -> Iterator[Plan]:
    if not any(row.get("mode") == "online" for row in rows):
        return
    streams = {row["memory"]: row["stream"] for row in rows if "stream" in row}
    y = _graded(rows)
    y = "first_success" if y == "success" and any(row["attempt_budget"] > 1 for row in rows) else y
    curves: Lines = {}
    for name, stream in streams.items():
        window = max(len(stream[y]) // 6, 1)
        values = stream[y]
        ends = range(1, len(values) + 1)
        curves[name] = ends, [fmean(values[max(end - window, 0) : end]) for end in ends]
    yield "Learning curve over the stream", curves, "tasks played", f"recent {y}"
    costs: Lines = {name: (curves[name][0], np.cumsum(each["tokens"]).tolist()) for name, each in streams.items()}
    yield "Cumulative cost", costs, "tasks played", "tokens"


def _forgetting(rows: Sequence[Row]) -> Iterator[Plan]:
    probed: Lines = {}
    for row in rows:
        for kind, scores in row.get("probes", {}).items():
            last = len(row["probes"])
            probed[f"{row['memory']}: {kind}"] = range(last - len(scores) + 1, last + 1), scores
    yield "Forgetting", probed, "blocks played", "success on held-out tasks of the kind"


def _sweeps(rows: Sequence[Row]) -> Iterator[Plan]:
    """Success against each number that merged runs differ in."""
    keys = [key for row in rows for key, value in row.get("varied", {}).items() if type(value) in (int, float)]
    figures = [{"success": row["success"], **row.get("measures", {})} for row in rows]
    bounded = [name.removesuffix("_bound") for its in figures for name in its if name.endswith("_bound")]
    for key, y in product(dict.fromkeys(keys), dict.fromkeys(["success", *bounded])):
        points = defaultdict(list)
        for row, its in zip(rows, figures, strict=True):
            x = row.get("varied", {}).get(key)
            varied = row.get("varied", {})
            rest = "".join(f", {name}={value}" for name, value in varied.items() if name != key)
            for name, figure in {row["memory"]: y, BOUND: f"{y}_bound"}.items():
                if type(x) in (int, float) and figure in its:
                    points[name + rest].append((x, its[figure]))
        lines: Lines = {n: ([x for x, _ in sorted(p)], [y for _, y in sorted(p)]) for n, p in points.items()}
        yield f"Success{'' if y == 'success' else f' ({y})'} against {key}", lines, key, "success"


def _training(metrics: Sequence[Row]) -> Iterator[Plan]:
    for caption, (stage, names) in TRAINING.items():
        lines: Lines = {}
        for name in names:
            if logged := [row for row in metrics if row["stage"] == stage and row.get(name) is not None]:
                lines[name] = [row["step"] for row in logged], [row[name] for row in logged]
        yield caption, lines, "step", ""


def _draw(lines: Lines, x: str, y: str, names: Sequence[str], bands: Lines | None = None) -> str:
    figure = Figure(figsize=(7.5, max(3.4, 0.24 * len(lines))), layout="constrained")
    axes = figure.add_subplot()
    drawn = list[Any]()
    for place, (name, (xs, ys)) in enumerate(lines.items()):
        colour = COLOURS[(names.index(name) if name in names else place) % len(COLOURS)]  # a memory keeps its colour
        style = "--" if name.startswith(BOUND) else "-"
        drawn += axes.plot(
            xs,
            ys,
            color=colour,
            linestyle=DASHES[names.index(name) % len(DASHES)] if bands else style,
            marker="o" if len(xs) < 15 else None,
        )
        if bands:
            axes.fill_between(xs, *bands[name], color=colour, alpha=0.15, linewidth=0)
    if x == "step":
        axes.locator_params("x", integer=True)
    axes.set(xlabel=x, ylabel=y)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if all(len(xs) == 1 for xs, _ in lines.values()):
        spots = defaultdict(list)
        for name, (xs, ys) in lines.items():
            spots[xs[0], ys[0]].append(name[:60])
        for spot, there in spots.items():
            label = textwrap.fill(", ".join(there), LABEL_CHARS)
            axes.annotate(label, spot, (5, 0), textcoords="offset points", fontsize=7, va="center")
    else:
        figure.legend(drawn, [name[:60] for name in lines], loc="outside right upper", frameon=False)
    return as_svg(figure)


def as_svg(figure: Figure) -> str:
    """The figure as an `<svg>` element to put in a page, with no date or other metadata."""
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    return text.getvalue()[text.getvalue().index("<svg") :]
