"""`mempi-eval`."""

from importlib import import_module
from pathlib import Path

from mempi.runtime.process import importing_libraries
from mempi_configs.command import run_command
from mempi_configs.schema import EvalConfig
from mempi_eval.api import evaluate


def _evaluate(config: EvalConfig) -> Path | None:
    with importing_libraries():
        import_module("mempi_eval.pipeline")
    result = evaluate(config=config)
    if config.send or config.merge:  # these play nothing
        return None
    result.require_complete()
    return result.folder


def main() -> None:
    """Compares the memories that the command line names."""
    run_command("eval", _evaluate)
