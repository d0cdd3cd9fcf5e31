"""What `mempi-eval` does."""

from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from mempi.bank.bank import Bank
from mempi.bank.corrupting import corrupt
from mempi.errors import MempiError, require
from mempi.utils.spending import Meter
from mempi_configs.plugins import build
from mempi_configs.schema import EvalConfig
from mempi_eval.assembly import open_bank, open_runner
from mempi_eval.comparison import Comparison
from mempi_eval.merging import find_runs, merge_runs
from mempi_eval.ranks import playing
from mempi_eval.ranks.launch import run_on_ranks
from mempi_eval.ranks.team import Team
from mempi_eval.report.publish import publish
from mempi_eval.run_folder import BANK, USAGE, claim, folder_for, record_run
from mempi_eval.time_report import report_time, timekeeping
from mempi_eval.tracking import METRICS, Tracker, log_artifacts


def compare(config: EvalConfig) -> None:
    run_on_ranks(config, _compare, playing.follow)


def _compare(config: EvalConfig, team: Team) -> None:
    run = Path(config.run) if config.run else None
    require(run is None or run.is_dir(), f"run={run} is not a folder")
    meter = Meter(**asdict(config.spending))
    tracker = build("logger", config.logger)
    with timekeeping(), open_runner(config, [config.split], meter, team.players) as runner:
        playing.lead(team, runner, [config.split], meter)
        source = Path(config.bank) if config.bank else run / BANK if run else None

        @cache
        def bank() -> Bank:
            if not source:
                raise MempiError("a bank is needed: give bank=<a file of hints>, or run=<a training run's folder>")
            return corrupt(open_bank(source, runner), config.corrupt_bank, config.seed)

        comparison = Comparison(config, config.compared, run, runner.agent, meter)
        folder = folder_for(config, f"eval-{runner.suite.name}")
        # Any evaluation may replace an earlier one; a training run has other keys, and is refused.
        with claim(folder, config, may_change=asdict(config)), tracker.tracking(folder, asdict(config), "comparison"):
            meter.keep_in(folder / USAGE)

            def hand_over(results: dict[str, Any]) -> None:
                record_run(folder, config)
                publish(results, folder, tracker, run / METRICS if run else None)
                log_artifacts(tracker, source, run / "guide" if run else None)

            comparison.run(runner, bank, folder, hand_over)
            report_time(folder, tracker)


def merge(config: EvalConfig) -> None:
    tracker: Tracker = build("logger", config.logger)
    folder = folder_for(config, "merged")
    runs = find_runs(config.merge, folder)
    with claim(folder, config, may_change=asdict(config)), tracker.tracking(folder, asdict(config), "merge"):
        results = merge_runs(runs, folder, config.compare.baselines)
        record_run(folder, config)
        publish(results, folder, tracker)
