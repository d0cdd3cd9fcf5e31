"""`mempi-eval`."""

from mempi_configs.schema import EvalConfig
from mempi_eval.command import importing_libraries, run_command


def compare(config: EvalConfig) -> None:
    with importing_libraries():
        from mempi_eval import job  # slow to import, so only once the config has been checked

    (job.merge if config.merge else job.compare)(config)


def main() -> None:
    run_command("eval", compare)
