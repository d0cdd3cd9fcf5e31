"""Hands a comparison's results to their readers: files in its folder, the logger and the terminal."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mempi.runtime.metrics import MetricsLog, Tracker
from mempi.runtime.run_folder import RESULTS
from mempi.utils.files import write_text
from mempi_eval import tables
from mempi_eval.common_hints import common_hints
from mempi_eval.episodes import EPISODES, read_trials
from mempi_eval.report.page import page
from mempi_eval.verdict import verdict_of

REPORT = "report.html"


def publish(results: Mapping[str, Any], folder: Path, tracker: Tracker, metrics: Path | None = None) -> None:
    """Prints the table and the verdict, writes them and the report in `folder`, and tells the tracker.

    `metrics` is a training run's `metrics.jsonl`, whose curves go into the report.
    """
    run = metrics.parent if metrics else None
    results = {**results, "verdict": verdict_of(results, folder, run)}
    rows = results["results"]
    notes = [*results["verdict"], *results["notes"]]
    tables.print_table(results)
    if variants := results.get("variants"):
        tables.print_settings(variants)
        write_text(folder / "settings.md", tables.settings_markdown(variants))
        write_text(folder / "settings.csv", tables.settings_csv(variants))
    else:  # an earlier merge into this folder may have left them
        for name in ("settings.md", "settings.csv") if "merged" in results else ():
            (folder / name).unlink(missing_ok=True)
    trials = read_trials(folder) if (folder / EPISODES).exists() and "merged" not in results else {}
    write_text(folder / "table.md", tables.as_markdown(rows, notes))
    write_text(folder / "table.csv", tables.as_csv(rows))
    write_text(folder / "table.tex", tables.as_latex(rows, notes))
    results["hints"] = common_hints(trials, run)
    write_text(folder / REPORT, page(results, trials, list(MetricsLog(metrics).read()) if metrics else []))
    tracker.results(results, trials)
    print(f"results: {folder / RESULTS}\nreport: {folder / REPORT}")
