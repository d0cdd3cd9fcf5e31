"""`mempi-train`, `mempi-export` and `mempi-serve`. Each loads torch only once its config has been checked."""

from mempi_configs.schema import ExportConfig, ServeConfig, TrainConfig
from mempi_eval.command import importing_libraries, run_command


def _train(config: TrainConfig) -> None:
    if config.dry_run:
        from mempi_train.preflight import dry_run

        return dry_run(config)
    with importing_libraries():
        from mempi_train.pipeline import train

    train(config)


def _export(config: ExportConfig) -> None:
    with importing_libraries():
        from mempi_train.export import export

    export(config)


def _serve(config: ServeConfig) -> None:
    with importing_libraries():
        from mempi_train.serve import serve

    serve(config)


def main() -> None:
    run_command("train", _train)


def export_main() -> None:
    run_command("export", _export)


def serve_main() -> None:
    run_command("serve", _serve)
