"""`mempi-train`, `-export`, `-serve` and `-feedback`. Each loads torch only once its config has been checked."""

from importlib import import_module
from pathlib import Path

from mempi.runtime.process import importing_libraries
from mempi_configs.command import run_command
from mempi_configs.schema import ExportConfig, FeedbackConfig, ServeConfig, TrainConfig
from mempi_train.api import train


def _train(config: TrainConfig) -> Path | None:
    with importing_libraries():
        import_module("mempi_train.launching")
    result = train(config=config)
    result.require_complete()
    return None if config.dry_run else result.folder


def _export(config: ExportConfig) -> None:
    with importing_libraries():
        from mempi_train.commands.export import export

    export(config)


def _serve(config: ServeConfig) -> None:
    with importing_libraries():
        from mempi_train.commands.serve import serve

    serve(config)


def _feedback(config: FeedbackConfig) -> None:
    with importing_libraries():
        from mempi_train.commands.feedback import run_feedback

    run_feedback(config)


def main() -> None:
    """`mempi-train`"""
    run_command("train", _train)


def export_main() -> None:
    """`mempi-export`"""
    run_command("export", _export)


def serve_main() -> None:
    """`mempi-serve`"""
    run_command("serve", _serve)


def feedback_main() -> None:
    """`mempi-feedback`"""
    run_command("feedback", _feedback)
