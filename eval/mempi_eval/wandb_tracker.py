"""Weights & Biases: a run for the job, and one for each memory, in one group. Nothing here may stop a run."""

import logging
import os
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mempi.errors import first_line, require, require_extra
from mempi.memory.base import NO_EXTRACTION
from mempi.rollout.attempts import Trial
from mempi.runtime.metrics import METRICS, MetricsLog, Tracker
from mempi.utils.files import write_text
from mempi.utils.secret_options import without_secrets
from mempi.utils.seeding import digest
from mempi_configs.sweep_jobs import SweepJob, described
from mempi_eval.cells import SETTING_COLUMNS, cells, flat, label, pair_cells
from mempi_eval.learning import COMPARED, learning_points

log = logging.getLogger(__name__)

MODES = ("auto", "online", "offline")
ARTIFACT_TYPES = {"guide": "model", "bank": "dataset"}
MAX_ROWS = 10_000
MAX_CHARS = 2000


class WandbTracker(Tracker):
    """Logs to Weights & Biases, and turns its errors into warnings.

    The mode `auto` follows WANDB_MODE, or else is online if you are logged in. `timeout` is the seconds to wait for
    a W&B run to start or finish. A job of a sweep is named by what sets it apart, and `group` defaults to the sweep's
    name. Otherwise both are the run folder's name.
    """

    def __init__(
        self,
        project: str = "mempi",
        entity: str | None = None,
        group: str | None = None,
        tags: Sequence[str] = (),
        mode: str = "auto",
        timeout: float = 60.0,
        sweep_job: SweepJob | None = None,
    ) -> None:
        require_extra("wandb", "wandb")
        require(mode in MODES, f"logger.mode must be one of {', '.join(MODES)}, not {mode!r}")
        require(timeout > 0, "logger.timeout must be above 0")
        self._where: dict[str, Any] = {"project": project, "entity": entity, "tags": list(tags)}
        self._group = group
        self._timeout = timeout
        self._mode: Any = mode
        self._run: Any = None
        self._stages: set[str] = set()
        self._complaints: set[str] = set()
        self._sweep_job = sweep_job
        self._has_history = False
        self.has_failed = False  # something was not logged, or not where it was meant to be

    @contextmanager
    def tracking(self, folder: Path, config: Mapping[str, Any], job: str) -> Iterator[None]:
        self._folder = folder.resolve()
        self._config = without_secrets(config)
        self._name = self._folder.name
        is_new = False
        exit_code = 1
        with self._guarded("start"):
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            # The folder keeps its identity, so that a resumed run goes on in the same W&B run.
            identity = folder / "wandb" / "id"
            if is_new := not identity.exists():
                write_text(identity, secrets.token_hex(8))
            self._id = identity.read_text()
            self._mode = self._mode if self._mode != "auto" else os.environ.get("WANDB_MODE") or _default_mode()
            if sweep_job := self._sweep_job or SweepJob.read(folder):
                self._name = sweep_job.name
                self._group = self._group or sweep_job.group
                self._config["setting"] = described(sweep_job.setting)  # to average over the seeds by
            self._run = self._start(self._name, job, self._config, self._id)
        if is_new:  # the run may have begun, or ended, with another logger
            self.log_stored_metrics()
        try:
            yield
            exit_code = 0
        finally:
            if self._run:
                self._finish(self._run, exit_code)
            if self._mode == "offline":
                log.info("W&B ran offline. To upload: wandb login && wandb sync %s/wandb/offline-run-*", folder)

    def log(self, stage: str, step: int, values: Mapping[str, Any]) -> None:
        with self._guarded("log metrics"):
            if self._run:
                self._curve(self._run, stage, step, values, first=stage not in self._stages)
                self._stages.add(stage)

    def log_stored_metrics(self) -> None:
        """Logs every step in the folder's metrics.jsonl, unless that has been done."""
        if self._has_history:
            return
        self._has_history = True
        with self._guarded("log metrics"):
            for line in MetricsLog(self._folder / METRICS).read():
                self.log(line["stage"], line["step"], {key: line[key] for key in line if key != "format"})

    def artifact(self, kind: str, path: Path) -> None:
        with self._guarded(f"store the {kind}"):
            if self._run:
                name = re.sub(r"[^\w.-]", "-", f"{self._folder.name}-{kind}", flags=re.ASCII)[-128:]
                self._run.log_artifact(
                    _guide_artifact(path, name) if kind == "guide" else str(path), name, ARTIFACT_TYPES[kind]
                )

    def results(self, results: Mapping[str, Any], trials: Mapping[str, Sequence[Trial]]) -> None:
        """Logs the tables to the job's run, then makes a W&B run for each memory, so that they can be overlaid."""
        if not self._run:
            return
        rows = results["results"]
        points = list(learning_points(rows))
        with self._guarded("log the tables"):
            tables = {"comparison": _table(list(map(flat, rows)))}
            if trials:
                tables["episodes"] = _table(_episodes(trials, MAX_ROWS // len(trials)))
            if variants := results.get("variants"):
                tables["settings"] = _text_table(cells(variants["rows"], SETTING_COLUMNS))
            if variants and variants["pairs"]:
                tables["pairs"] = _text_table(pair_cells(variants["pairs"]))
            if points:
                tables["learning"] = _table(points)
            if hints := results.get("hints"):
                tables["hints"] = _table(list(map(_hint_record, hints)))
            self._run.log(tables)
        for row in rows:
            with self._guarded("log the memories"):
                # Other marks vary from run to run, and a memory's runs are found by their name.
                memory = label(row) if row.get("caveat") == NO_EXTRACTION else row["memory"]
                name = " ".join(filter(None, [self._group and self._name, row.get("suite"), memory]))
                config = {**self._config, "memory_name": row["memory"], "settings": row.get("settings", {})}
                run = self._start(name, "memory", config, digest(self._id, row)[:16], light=True)
                solved = 0
                tokens = 0
                stream = row.get("stream", {"success": [], "tokens": []})
                for count, (success, cost) in enumerate(zip(stream["success"], stream["tokens"], strict=True), 1):
                    solved = solved + success
                    tokens = tokens + cost
                    self._curve(run, "eval", count, {"success": solved / count, "tokens": tokens}, first=count == 1)
                _log_learning(run, [point for point in points if _is_of(point, row)], results["split"])
                run.summary.update({key: value for key, value in flat(row).items() if value is not None})
                self._finish(run, 0)

    def _start(self, name: str, job: str, config: Mapping[str, Any], run_id: str, light: bool = False) -> Any:
        import wandb

        # The command line and the console may hold keys, so neither is sent.
        private = {"x_disable_meta": True, "console": "off", "save_code": False, "disable_git": True}
        patience = {"init_timeout": self._timeout, "finish_timeout": self._timeout, "finish_timeout_raises": True}
        brief = {"x_disable_stats": True, "x_save_requirements": False} if light else {}
        try:
            run = wandb.init(
                **self._where,
                name=name,
                job_type=job,
                group=self._group or self._folder.name,
                config=dict(config),
                id=run_id,
                resume="allow",  # offline too, or syncing a restart overwrites what came before it
                dir=self._folder,
                mode=self._mode,
                reinit="create_new",
                settings=wandb.Settings(silent=True, **private, **patience, **brief),
            )
        except Exception as error:
            if self._mode != "online":
                raise
            log.warning("W&B cannot be reached (%s); going on offline", first_line(error))
            self.has_failed = True
            self._mode = "offline"
            return self._start(name, job, config, f"{run_id}-offline", light)  # the client still holds the first id
        if self._mode == "online" and not light:
            log.info("W&B: %s", run.url)
        return run

    def _finish(self, run: Any, exit_code: int) -> None:
        with self._guarded(
            f"finish uploading; `wandb sync --include-online {self._folder}/wandb/run-*` sends the rest"
        ):
            try:
                run.finish(exit_code)
            except TimeoutError:
                self._mode = "offline"  # or each further run would wait as long
                raise

    @staticmethod
    def _curve(run: Any, stage: str, step: int, values: Mapping[str, Any], first: bool) -> None:
        # Each stage has its own axis: W&B's step only rises, and would drop what a resumed run logs again.
        if first:
            run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")
        numbers = {name: value for name, value in values.items() if isinstance(value, int | float)}
        run.log({f"{stage}/{name}": value for name, value in {**numbers, "step": step}.items()})

    @contextmanager
    def _guarded(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if doing not in self._complaints:
                log.warning("W&B could not %s (%s); the run folder has everything", doing, first_line(error))
            self._complaints.add(doing)
            self.has_failed = True


def _default_mode() -> str:
    import wandb

    try:
        return "online" if wandb.login(prompt=False, verify=False) else "offline"
    except wandb.Error:
        return "offline"


def _guide_artifact(folder: Path, name: str) -> Any:
    """The files that mempi wrote, without what else the user keeps in its folder."""
    import wandb

    from mempi.guide.storage import guide_files  # loads torch

    artifact = wandb.Artifact(name, ARTIFACT_TYPES["guide"])
    for file_name in guide_files(folder).names():
        artifact.add_file(str(folder / file_name), file_name)
    return artifact


def _is_of(point: Mapping[str, Any], row: Mapping[str, Any]) -> bool:
    return all(point.get(key) == row.get(key) for key in ("suite", "memory"))


def _log_learning(run: Any, points: Sequence[Mapping[str, Any]], split: str) -> None:
    """The table's success has a name of its own, so that W&B never joins it to the validation curve."""
    if points:
        run.define_metric("learning/*", step_metric="learning/episodes_paid")
    for point in points:
        if point["measured_in"] == COMPARED:
            successes = {f"final_{split}_success": point["success"]}
        else:
            successes = {"validation_success": point["success"], "best_validation_success": point["best_so_far"]}
        values = {"episodes_paid": point["episodes_paid"], **successes}
        run.log({f"learning/{name}": value for name, value in values.items()})


def _hint_record(row: Mapping[str, Any]) -> dict[str, Any]:
    return {**row, "hint": row["hint"][:MAX_CHARS], "unknown_tools": ", ".join(row["unknown_tools"])}


def _table(records: Sequence[Mapping[str, Any]]) -> Any:
    import wandb

    columns = list(dict.fromkeys(key for record in records for key in record))
    return wandb.Table(columns, [[record.get(key) for key in columns] for record in records], allow_mixed_types=True)


def _text_table(lines: Sequence[Sequence[str]]) -> Any:
    import wandb

    return wandb.Table(list(lines[0]), [list(line) for line in lines[1:]])


def _episodes(trials: Mapping[str, Sequence[Trial]], limit: int) -> list[dict[str, Any]]:
    return [
        {
            "memory": name,
            "task_id": trial.episode.task.id,
            "task": trial.episode.task.goal[:MAX_CHARS],
            "hint": "\n".join(trial.episode.hints)[:MAX_CHARS],
            "actions": "\n".join(step.action for step in trial.episode.steps)[:MAX_CHARS],
            "outcome": trial.episode.outcome,
            "score": trial.episode.score,
            "attempts": len(trial.attempts),
        }
        for name, each in trials.items()
        for trial in each[:limit]
    ]
