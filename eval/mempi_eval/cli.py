"""`mempi-eval`."""

from importlib import import_module

from mempi.runtime.process import importing_libraries
from mempi_configs.command import run_command
from mempi_configs.schema import EvalConfig
from mempi_eval.api import evaluate


def _evaluate(config: EvalConfig) -> None:
    with importing_libraries():
        import_module("mempi_eval.pipeline")
    evaluate(config=config).require_complete()


def main() -> None:
    """Compares the memories that the command line names."""
    run_command("eval", _evaluate)
