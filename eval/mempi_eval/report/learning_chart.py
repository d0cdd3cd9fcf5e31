"""The figure of success against episodes paid. Validation curves and the table's points have a panel each."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from mempi_eval.learning import COMPARED, learning_points
from mempi_eval.report.charts import COLOURS, as_svg, styled
from mempi_eval.results import Row

MARKERS = "osD^vP"  # memories often share a spot, and must all show there


def learning_charts(rows: Sequence[Row], split: str) -> dict[str, str]:
    """A figure for each environment, by its name. A single comparison's has no name."""
    rows_by_env = defaultdict(list)
    for row in rows:
        env = row.get("suite", "").partition(" ")[0]  # a merged section's name goes on with its options
        rows_by_env[env].append(row)
    memories = list(dict.fromkeys(row["memory"] for row in rows))
    looks = {
        memory: {"color": colour, "marker": marker}
        for memory, colour, marker in zip(memories, cycle(COLOURS), cycle(MARKERS))
    }
    attempts = {row["memory"]: row.get("attempt_budget", 1) for row in rows}
    labels = {memory: f"{memory} ({count} attempts)" if count > 1 else memory for memory, count in attempts.items()}
    figures = {}
    with styled():
        for env, env_rows in rows_by_env.items():
            if points := list(learning_points(env_rows)):
                figures[env] = _draw(points, split, looks, labels)
    return figures


def _draw(points: Sequence[Row], split: str, looks: Mapping[str, dict[str, Any]], labels: Mapping[str, str]) -> str:
    memories = list(dict.fromkeys(point["memory"] for point in points))
    validations = [point for point in points if point["measured_in"] != COMPARED]
    figure = Figure(figsize=(10 if validations else 7.5, max(3.6, 0.24 * len(memories))), layout="constrained")
    panels = figure.subplots(1, 2 if validations else 1, sharex=True, sharey=True, squeeze=False)[0]
    if validations:
        panels[0].set_title("Validation tasks, while learning")
        for memory in memories:
            _draw_curve(panels[0], [point for point in validations if point["memory"] == memory], looks[memory])
    panels[-1].set_title(f"{split.capitalize()} split, at the end")
    for point in points:
        if point["measured_in"] == COMPARED:
            _draw_result(panels[-1], point, looks[point["memory"]])
    for panel in panels:
        panel.set(xlabel="episodes paid", ylim=(-0.03, 1.03))
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("success")
    handles = [Line2D([], [], linestyle="", **looks[memory]) for memory in memories]
    figure.legend(handles, [labels[memory][:60] for memory in memories], loc="outside right upper", frameon=False)
    return as_svg(figure)


def _draw_curve(panel: Axes, points: Sequence[Row], look: dict[str, Any]) -> None:
    """A method keeps its best candidate, so a line through all of them would show a fall that it never has."""
    episodes = [point["episodes_paid"] for point in points]
    panel.step(episodes, [point["best_so_far"] for point in points], where="post", color=look["color"])
    panel.plot(episodes, [point["success"] for point in points], linestyle="", markerfacecolor="none", **look)


def _draw_result(panel: Axes, point: Row, look: dict[str, Any]) -> None:
    panel.vlines(point["episodes_paid"], point["success_low"], point["success_high"], color=look["color"], alpha=0.6)
    panel.plot(point["episodes_paid"], point["success"], markersize=7, alpha=0.85, **look)
