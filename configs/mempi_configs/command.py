"""What every command does around its job: check the config, set up the process, and report errors in one message."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException
from omegaconf import DictConfig

from mempi.runtime.process import error_message, own_process
from mempi_configs.checking import checked, given_keys
from mempi_configs.experiments import check_experiments
from mempi_configs.schema import register
from mempi_configs.slurm import check_slurm, reporting_failed_jobs, submits_to_slurm
from mempi_configs.sweep_jobs import CURRENT_SWEEP, unresolved_overrides


def run_command(config_name: str, job: Callable[[Any], object]) -> None:
    """Composes the config from the command line, and calls `job` with it, once for each run of a sweep.

    A job that returns a run's folder has that run put in the sweep's table.
    """
    # DeepSpeed's launcher adds this option, which Hydra would refuse.
    sys.argv[1:] = [each for each in sys.argv[1:] if not each.startswith(("--local_rank=", "--local-rank="))]
    register()
    with reporting_errors(), hydra.initialize_config_module("mempi_configs", version_base="1.3"):
        check_experiments(config_name, sys.argv[1:])
        if submits_to_slurm(sys.argv):
            check_slurm()
    if {"-h", "--help"} & set(sys.argv):
        # To list the groups, Hydra copies every schema some 150 times, which takes seconds. Nothing changes them.
        store = ConfigStore.instance()
        vars(store)["__deepcopy__"] = lambda _: store

    @hydra.main(config_path="pkg://mempi_configs", config_name=config_name, version_base="1.3")
    def main(raw: DictConfig) -> object:
        own_process()  # here, as a launcher may run this function alone in another process
        with reporting_errors():
            overrides = unresolved_overrides(HydraConfig.get())
            config = checked(raw, given_keys(overrides))
            _place_in_sweep(config, overrides)
            return job(config)

    with reporting_failed_jobs() if submits_to_slurm(sys.argv) else nullcontext():
        main()


def _place_in_sweep(config: Any, overrides: Sequence[str]) -> None:
    if sweep := CURRENT_SWEEP.get():
        job = sweep.job(overrides)
        vars(config).update(sweep_job=job)
        if sweep.output_dir and config.output_dir == sweep.output_dir:
            config.output_dir = str(Path(sweep.output_dir, job.folder_name))


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Ends the program with one message and a non-zero status."""
    try:
        yield
    except Exception as error:
        message = error_message(error)
        if message is None or os.environ.get("HYDRA_FULL_ERROR"):
            raise
        if os.environ.get("SUBMITIT_EXECUTOR"):  # an exit would leave the launcher without the cause
            raise CompactHydraException(f"error: {message}") from None
        sys.exit(f"error: {message}")
    except KeyboardInterrupt:
        print("stopped; the same command goes on from what is saved", file=sys.stderr)
        sys.exit(130)
