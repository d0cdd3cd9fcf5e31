"""Hides the secrets in `multirun.yaml`, where Hydra records a sweep's options and its command line."""

from pathlib import Path
from typing import Any

import yaml
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from mempi.utils.files import write_text
from mempi.utils.secret_options import without_secrets


class HideSecrets(Callback):
    """A Hydra callback. Hydra writes the file after `on_multirun_start`, so a job's start is the first chance."""

    def on_job_start(self, config: DictConfig, **_: Any) -> None:
        if config.hydra.mode.name == "MULTIRUN":
            _rewrite_record(config)

    def on_multirun_end(self, config: DictConfig, **_: Any) -> None:
        _rewrite_record(config)


def _rewrite_record(config: DictConfig) -> None:
    path = Path(config.hydra.sweep.dir, "multirun.yaml")
    record = yaml.safe_load(path.read_bytes()) if path.is_file() else None
    if isinstance(record, dict) and (hidden := without_secrets(record)) != record:
        write_text(path, yaml.safe_dump(hidden, sort_keys=False))
