"""Writes the tables of docs/results.md, and the figures, from the result files: python eval/results/render.py"""

import re
from pathlib import Path

import matplotlib
import numpy as np
import tables
from kept import results, runs
from matplotlib.figure import Figure

from mempi.utils.files import write_text
from mempi_eval.report.charts import STYLE, as_svg

DOCS = Path(__file__).parents[2] / "docs"
BLOCK = re.compile(r"(<!-- table: (\w+) -->\n)(?:\|.*\n)*")
COLOURS = ("#9aa0a6", "#e0a030", "#8ab4e8", "#1a56b0")


def filled(page: str) -> str:
    """The page with each marked table made anew."""

    def table(marker: re.Match[str]) -> str:
        head, *body = ("| " + " | ".join(map(str, row)) + " |\n" for row in getattr(tables, marker[2])())
        return "".join([marker[1], head, "|---" * (head.count("|") - 1) + "|\n", *body])

    return BLOCK.sub(table, page)


def headline() -> Figure:
    figure = Figure(figsize=(7.5, 2.7), layout="constrained")
    axes = figure.add_subplot()
    found = [results(experiment) for experiment in tables.SUITES]
    for place, (name, label) in enumerate(tables.HEADLINE.items()):
        rates = [each[name].rate for each in found]
        spread = [[rate.mean - rate.low for rate in rates], [rate.high - rate.mean for rate in rates]]
        xs = np.arange(len(found)) + 0.21 * (place - 1.5)
        heights = [rate.mean for rate in rates]
        bars = axes.bar(xs, heights, 0.2, yerr=spread, color=COLOURS[place], label=label, error_kw={"lw": 0.8})
        axes.bar_label(bars, fmt="%.2f", padding=1, fontsize=8)
    axes.set_xticks(range(len(found)), tables.SUITES.values())
    axes.set(ylabel="success on unseen tasks", ylim=(0, 1.1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def compose() -> Figure:
    figure = Figure(figsize=(7.5, 2.7), layout="constrained")
    found = runs("compose")
    lines = {"retrieval bound": ("none", "unseen_bound"), "retrieval": ("retrieval", "unseen")}
    lines |= {"weights": ("distilled", "unseen")}
    for axes, k in zip(figure.subplots(1, 2, sharey=True), ("k12", "k16"), strict=True):
        its = {int(name.split("-")[1][1:]): run["memories"] for name, run in found.items() if name.startswith(k)}
        for colour, (label, (memory, measure)) in zip(COLOURS, lines.items(), strict=False):
            axes.plot(
                list(its), [each[memory]["measures"][measure] for each in its.values()], "o-", color=colour, label=label
            )
        axes.set(title=f"k = {k[1:]}", xlabel="pairs seen, n", ylabel="accuracy on unseen pairs", xticks=list(its))
        axes.label_outer()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return figure


def main() -> None:
    write_text(DOCS / "results.md", filled((DOCS / "results.md").read_text(encoding="utf-8")))
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        for draw in (headline, compose):
            write_text(DOCS / f"{draw.__name__}.svg", as_svg(draw()))


if __name__ == "__main__":
    main()
