"""What every command does around its job: check the config, set up logging, and report errors in one message."""

import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

import hydra
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mempi.errors import MempiError, first_line, require
from mempi_configs.schema import register

QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "TRANSFORMERS_VERBOSITY": "error", "TOKENIZERS_PARALLELISM": "false"}


def run_command(config_name: str, job: Callable[[Any], None]) -> None:
    for name, value in QUIET.items():
        os.environ.setdefault(name, value)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    register()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it too stops workers and drops drafts

    @hydra.main(config_path="pkg://mempi_configs", config_name=config_name, version_base="1.3")
    def main(raw: DictConfig) -> None:
        _show_logs()
        try:
            job(checked(raw))
        except (MempiError, OSError) as error:
            if os.environ.get("HYDRA_FULL_ERROR"):
                raise
            sys.exit(f"error: {error}")
        except KeyboardInterrupt:
            print("stopped; the same command goes on from what is saved", file=sys.stderr)
            sys.exit(130)

    main()


def checked(raw: DictConfig) -> Any:
    try:
        missing = sorted(OmegaConf.missing_keys(raw))
        require(not missing, f"give a value for {', '.join(missing)}")
        return OmegaConf.to_object(raw)
    except OmegaConfBaseException as error:
        raise MempiError(f"{error.full_key}: {first_line(error)}") from error


def _show_logs() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    for name in ("mempi", "mempi_envs", "mempi_eval", "mempi_train"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)
