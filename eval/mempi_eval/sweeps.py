"""Ends a Hydra sweep by merging its runs."""

import glob
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback

from mempi.runtime.process import own_process
from mempi_configs.command import reporting_errors


class MergeSweep(Callback):
    """A Hydra callback that merges the runs in `folder`, and publishes the table in its `merged`."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def on_multirun_end(self, config: Any, **_: Any) -> None:
        from mempi.runtime.metrics import Tracker
        from mempi_eval.merging import find_runs, merge_runs
        from mempi_eval.report.publish import publish

        own_process()
        with reporting_errors():
            target = self._folder / "merged"
            runs = find_runs([f"{glob.escape(str(self._folder))}/*"], target)
            publish(merge_runs(runs, target, list(config.compare.baselines)), target, Tracker())
