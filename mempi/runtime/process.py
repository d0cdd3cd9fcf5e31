"""Setting up the process: for good in a command, and only for the time of a call from Python."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from mempi.errors import MempiError, describe, user_location
from mempi.models.cpu.allocator import keep_freed_memory
from mempi.utils.secrets import hide_secrets

LOGGERS = ("mempi", "mempi_configs", "mempi_envs", "mempi_eval", "mempi_train")
QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}


def own_process() -> None:
    """For a command or a rank, where the whole process is mempi's."""
    keep_freed_memory()
    for name, value in QUIET.items():
        os.environ.setdefault(name, value)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # submitit has a handler of its own
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it too stops workers and drops drafts
    for logger in map(logging.getLogger, LOGGERS):
        _show_progress(logger)
    # TRL imports DeepSpeed wherever it is installed, and that warns on standard output.
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)


@contextmanager
def borrowed_process() -> Iterator[None]:
    """For a call from Python. Progress is shown unless the caller has set up logging, which is left as it was."""
    with ExitStack() as stack:
        stack.enter_context(_restored(logging.getLogger()))  # some libraries configure it as they are imported
        for logger in map(logging.getLogger, LOGGERS):
            stack.enter_context(_restored(logger))
            if not logger.hasHandlers() and logger.level == logging.NOTSET:
                _show_progress(logger)
        yield


@contextmanager
def importing_libraries() -> Iterator[None]:
    """For a command. A third of the imports' time would go to garbage collection, and more at every later one."""
    if "torch" in sys.modules:  # in a sweep, an earlier job's garbage must still be collected
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def error_message(error: BaseException) -> str | None:
    """What to tell the user in place of a traceback. None for an error that can only be a bug in mempi."""
    if isinstance(error, MempiError):
        return str(error)
    if user_location(error):
        return f"{describe(error)}. HYDRA_FULL_ERROR=1 shows the traceback"
    return hide_secrets(str(error)) if isinstance(error, OSError) else None


class ConsoleHandler(logging.Handler):
    """Writes to whatever `sys.stderr` is now, so that lines go above a live view while there is one."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(hide_secrets(self.format(record)) + "\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


def _show_progress(logger: logging.Logger) -> None:
    handler = ConsoleHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)


@contextmanager
def _restored(logger: logging.Logger) -> Iterator[None]:
    handlers = list(logger.handlers)
    level = logger.level
    propagate = logger.propagate
    try:
        yield
    finally:
        logger.handlers = handlers
        logger.setLevel(level)
        logger.propagate = propagate
