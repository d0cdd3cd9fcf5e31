"""Writes the tables and the figures of the docs from the result files: python eval/results/render.py"""

import re
from pathlib import Path

import matplotlib
import tables
from kept import results, runs, simulated_runs
from matplotlib.figure import Figure

from mempi.utils.files import write_text
from mempi_eval.report.charts import STYLE, as_svg

DOCS = Path(__file__).parents[2] / "docs"
BLOCK = re.compile(r"(<!-- table: (\w+) -->\n)(?:\|.*\n)*")
COLOURS = ("#9aa0a6", "#e0a030", "#8ab4e8", "#1a56b0")
HEADLINE_COLOURS = {
    "none": "#9aa0a6",
    "retrieval": "#e0a030",
    "distilled": "#8ab4e8",
    "expert_iteration": "#8ab4e8",
    "mempi": "#1a56b0",
}


def filled(page: str) -> str:
    """The page with each marked table made anew."""

    def table(marker: re.Match[str]) -> str:
        head, *body = ("| " + " | ".join(map(str, row)) + " |\n" for row in getattr(tables, marker[2])())
        return "".join([marker[1], head, "|---" * (head.count("|") - 1) + "|\n", *body])

    return BLOCK.sub(table, page)


def headline() -> Figure:
    """Mem-π and its controls on the public benchmarks, each at one budget."""
    figure = Figure(figsize=(7.5, 2.5), layout="constrained")
    panels = {
        "Review lengths\nscore after 600 episodes": {n: each.score for n, each in results("review_lengths").items()},
        "TextWorld Commonsense\nsuccess after 950": {n: each.rate for n, each in results("commonsense").items()},
    }
    for axes, (title, found) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        for name, colour in HEADLINE_COLOURS.items():
            mean, low, high, _ = found[name]
            spread = [[mean - low], [high - mean]]
            bars = axes.barh(tables.ONE_BUDGET[name], mean, xerr=spread, color=colour, error_kw={"lw": 0.8})
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        axes.set_title(title, fontsize=9)
        axes.set(xlim=(0, 1.1), ylim=(len(HEADLINE_COLOURS) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def curves() -> Figure:
    """Each simulated agent's exact success at the validations of three seeds."""
    found = simulated_runs()
    agents = list(dict.fromkeys(run["agent"] for run in found))
    figure = Figure(figsize=(7.5, 3.6), layout="constrained")
    for agent, axes in zip(agents, figure.subplots(2, 3, sharex=True, sharey=True).flat, strict=True):
        for run in (run for run in found if run["agent"] == agent):
            points = [(0, run["alone"]), *((point["episodes"], point["value"]) for point in run["curve"])]
            axes.plot(*zip(*points, strict=True), ".-", color=COLOURS[-1], lw=0.8)
            axes.axhline(run["best"], color=COLOURS[0], linestyle=":")
        axes.set_title(f"{agent} (simulated)", fontsize=9)
    figure.supxlabel("episodes paid", fontsize=9)
    figure.supylabel("success", fontsize=9)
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
    for page in (DOCS / name for name in ("results.md", "baselines.md", "feedback.md")):
        write_text(page, filled(page.read_text(encoding="utf-8")))
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        for draw in (headline, curves, compose):
            write_text(DOCS / f"{draw.__name__}.svg", as_svg(draw()))


if __name__ == "__main__":
    main()
