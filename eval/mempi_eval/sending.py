"""Sends finished runs to Weights & Biases, from what their folders hold."""

from pathlib import Path

from mempi.errors import MempiError, require
from mempi.runtime.metrics import log_artifacts
from mempi.runtime.run_folder import BANK, CONFIG, FORMAT, RESULTS, lock_folder, read_config
from mempi.runtime.training_record import EXPORTED, TrainingRecord
from mempi.utils.files import read_json
from mempi_configs.plugins import build
from mempi_configs.schema import EvalConfig
from mempi_eval.common_hints import common_hints
from mempi_eval.episodes import EPISODES, read_trials
from mempi_eval.merging import folders_named
from mempi_eval.wandb_tracker import WandbTracker


def send_runs(config: EvalConfig) -> Path:
    """Sends each run that `config.send` names, and returns the last one's folder. Nothing is played."""
    folders = []
    for pattern in config.send:
        finished = list(filter(_is_finished, folders_named(pattern)))
        require(finished, f"send: {pattern} is no folder of a finished run, with its {RESULTS} or its guide")
        folders += finished
    for folder in dict.fromkeys(folders):
        tracker = build("logger", config.logger)
        if not isinstance(tracker, WandbTracker):
            raise MempiError("send= sends runs to W&B; give logger=wandb too")
        _send(folder, tracker)
        require(not tracker.has_failed, f"{folder} did not reach W&B whole; the same command sends it again")
    return folders[-1]


def _is_finished(folder: Path) -> bool:
    return (folder / RESULTS).is_file() or ((folder / CONFIG).is_file() and (folder / EXPORTED).is_dir())


def _send(folder: Path, tracker: WandbTracker) -> None:
    with lock_folder(folder):
        options = read_config(folder / CONFIG) if (folder / CONFIG).is_file() else {}
        results = read_json(folder / RESULTS, FORMAT) if (folder / RESULTS).is_file() else {}
        trials = read_trials(folder) if (folder / EPISODES).is_file() and "merged" not in results else {}
        job = "train" if TrainingRecord.read(folder) else "merge" if "merged" in results else "comparison"
        with tracker.tracking(folder, options, job):
            tracker.log_stored_metrics()
            if results:
                run = Path(options.get("run") or folder)
                tracker.results({**results, "hints": common_hints(trials, run)}, trials)
            log_artifacts(tracker, folder / BANK, folder / EXPORTED)
