"""Ends a Hydra sweep by merging its runs."""

import atexit
import logging
import os
import secrets
import shutil
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from mempi.errors import MempiError
from mempi.runtime.process import own_process
from mempi.runtime.run_folder import MERGE_FILES, RESULTS, SWEEP, keep_table, lock_folder, run_files
from mempi.utils.files import read_json, write_json
from mempi_configs.command import reporting_errors
from mempi_configs.keys import is_incidental
from mempi_configs.plugins import build
from mempi_configs.sweep_jobs import CURRENT_SWEEP, Sweep, SweepJob, unresolved_overrides

log = logging.getLogger(__name__)

MERGED = "merged"


class SweepTable(Callback):
    """The Hydra callback of both commands. It names a sweep's jobs, and puts their results in one table.

    A launcher may run a job in another process, with a copy of this object, so each job reports back in a file.
    """

    _sweep: Sweep | None = None

    def on_multirun_start(self, config: DictConfig, **more: Any) -> None:
        options: Any = OmegaConf.to_container(config, resolve=False)
        self._sweep = Sweep.of(config, more["config_name"], partial(is_incidental, options))
        self._sweeps = Path(config.hydra.sweep.dir)
        self._reports = self._sweeps.absolute() / f".jobs-{secrets.token_hex(8)}"
        atexit.register(shutil.rmtree, self._reports, ignore_errors=True)

    def on_job_start(self, config: DictConfig, **_: Any) -> None:
        CURRENT_SWEEP.set(self._sweep)

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **_: Any) -> None:
        CURRENT_SWEEP.set(None)
        folder = job_return.return_value if job_return.status == JobStatus.COMPLETED else None
        if self._sweep and folder and _is_first_rank():
            job = self._sweep.job(unresolved_overrides(config.hydra))
            with run_files(folder).writing([SWEEP]):
                job.write(folder)
            report = {"folder": str(folder.resolve()), "setting": job.setting}
            write_json(self._reports / f"{int(config.hydra.job.num):09}.json", report)

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        if not self._sweep:
            return
        own_process()
        reports = [read_json(path) for path in sorted(self._reports.glob("*.json"))]
        finished = [report for report in reports if Path(report["folder"], RESULTS).is_file()]
        settings = {Path(report["folder"]): report["setting"] for report in finished}
        if len(settings) < len(finished):
            log.warning("some of the sweep's jobs shared a folder, so the table has only the last of those")
        if len(settings) < 2:
            return
        shared = self._sweep.output_dir
        target = Path(shared, MERGED) if shared else self._sweeps / self._sweep.name
        with reporting_errors():
            try:
                _publish(config, self._sweep, list(settings), target, settings)
            except MempiError as error:
                log.warning("the sweep's runs are finished, but they make no one table: %s", error)


def _is_first_rank() -> bool:
    """Under torchrun every rank runs the whole sweep."""
    return os.environ.get("RANK", "0") == "0"


def _publish(
    config: DictConfig,
    sweep: Sweep,
    runs: Sequence[Path],
    target: Path,
    settings: Mapping[Path, Mapping[str, Any]],
) -> None:
    from mempi_eval.merging import merge_runs  # slow to import, and every command makes the callback
    from mempi_eval.report.publish import publish

    job = SweepJob(sweep.name, {})
    logger: Any = OmegaConf.to_container(config.logger, resolve=True)
    tracker = build("logger", logger, sweep_job=job)
    with lock_folder(target, MERGE_FILES):
        keep_table(target)
        results = merge_runs(runs, target, list(config.compare.baselines), settings)
        job.write(target)
        with tracker.tracking(target, {"merge": results["merged"]}, "merge"):
            publish(results, target, tracker)
