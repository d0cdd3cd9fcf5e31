"""Submitting through `hydra/launcher=slurm`: a missing tool or a refused job ends in one message."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from subprocess import CalledProcessError
from typing import Any

from hydra.core.plugins import Plugins
from hydra.errors import CompactHydraException
from hydra.plugins.launcher import Launcher

from mempi.errors import require, require_extra

LAUNCHERS = {"hydra/launcher=slurm", "hydra/launcher=submitit_slurm"}


def submits_to_slurm(arguments: Sequence[str]) -> bool:
    """Whether the command line asks for it. Without `--multirun`, Hydra uses no launcher."""
    return bool(LAUNCHERS & set(arguments) and {"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))


def check_slurm() -> None:
    """Raises unless SLURM's commands and the launcher are installed."""
    for program in ("srun", "sbatch"):
        require(
            shutil.which(program),
            f"hydra/launcher=slurm needs SLURM, and there is no {program} on PATH; submit from a login node",
        )
    require_extra("slurm", "hydra_plugins.hydra_submitit_launcher")


@contextmanager
def reporting_failed_jobs() -> Iterator[None]:
    """Has the launcher raise the one kind of error that Hydra prints without a traceback.

    Hydra has no hook around a launch, and takes a launcher's subclass only from a package of plugins.
    """
    from submitit.core.utils import FailedSubmissionError, UncompletedJobError

    launcher: Any = next(each for each in Plugins.instance().discover(Launcher) if each.__name__ == "SlurmLauncher")
    launch = launcher.launch

    def reporting_launch(*arguments: Any, **options: Any) -> Any:
        try:
            return launch(*arguments, **options)
        except (FailedSubmissionError, OSError, UncompletedJobError) as error:
            raise CompactHydraException(f"error: {_message(error)}") from error

    launcher.launch = reporting_launch
    try:
        yield
    finally:
        launcher.launch = launch


def _message(error: Exception) -> str:
    if isinstance(error.__cause__, CalledProcessError):
        cause = " ".join(str(error).split()) or f"exit status {error.__cause__.returncode}"
        return (
            f"sbatch refused the job ({cause}). Give what your cluster has under hydra.launcher: partition, account, "
            "gpus_per_node, cpus_per_task, mem_gb and timeout_min"
        )
    return f"the SLURM job did not finish, or was not submitted: {error}"
