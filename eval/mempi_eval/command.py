"""What every command does around its job: check the config, set up logging, and report errors in one message."""

import gc
import logging
import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import CompactHydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mempi.errors import MempiError, first_line, require
from mempi.models.cpu.allocator import keep_freed_memory
from mempi_configs.schema import register

LOGGERS = ("mempi", "mempi_envs", "mempi_eval", "mempi_train")
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "TRANSFORMERS_VERBOSITY": "error", "TOKENIZERS_PARALLELISM": "false"}
QUIET |= {"TORCH_CPP_LOG_LEVEL": "ERROR"}


def run_command(config_name: str, job: Callable[[Any], None]) -> None:
    # DeepSpeed's launcher adds this option, which Hydra would refuse.
    sys.argv[1:] = [each for each in sys.argv[1:] if not each.startswith(("--local_rank=", "--local-rank="))]
    if "hydra/launcher=slurm" in sys.argv and {"-m", "--multirun"} & set(sys.argv) and not shutil.which("srun"):
        sys.exit("error: hydra/launcher=slurm needs SLURM, and there is no srun on PATH")
    register()
    if {"-h", "--help"} & set(sys.argv):
        # To list the groups, Hydra copies every schema some 150 times, which takes seconds. Nothing changes them.
        store = ConfigStore.instance()
        vars(store)["__deepcopy__"] = lambda _: store

    @hydra.main(config_path="pkg://mempi_configs", config_name=config_name, version_base="1.3")
    def main(raw: DictConfig) -> None:
        prepare_process()  # here, as a launcher may run this function alone in another process
        with reporting_errors():
            job(checked(raw))

    main()


def prepare_process() -> None:
    keep_freed_memory()
    for name, value in QUIET.items():
        os.environ.setdefault(name, value)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # submitit has a handler of its own
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it too stops workers and drops drafts
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    for name in LOGGERS:
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(logging.INFO)
    # TRL imports DeepSpeed wherever it is installed, and that warns on standard output.
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)


@contextmanager
def importing_libraries() -> Iterator[None]:
    """A third of that time would go to searching their objects for garbage, and more at every later search."""
    if "torch" in sys.modules:  # in a sweep, an earlier job's garbage must still be collected
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def reporting_errors(quiet: bool = False) -> Iterator[None]:
    """`quiet` is for a rank whose parent tells the user."""
    try:
        yield
    except (MempiError, OSError) as error:
        if os.environ.get("HYDRA_FULL_ERROR"):
            raise
        if os.environ.get("SUBMITIT_EXECUTOR") and not quiet:  # an exit would leave the launcher without the cause
            raise CompactHydraException(f"error: {error}") from None
        sys.exit(1 if quiet else f"error: {error}")
    except KeyboardInterrupt:
        if not quiet:
            print("stopped; the same command goes on from what is saved", file=sys.stderr)
        sys.exit(130)


def checked(raw: DictConfig) -> Any:
    try:
        missing = sorted(OmegaConf.missing_keys(raw))
        require(not missing, f"give a value for {', '.join(missing)}")
        return OmegaConf.to_object(raw)
    except OmegaConfBaseException as error:
        raise MempiError(f"{error.full_key}: {first_line(error)}") from error
