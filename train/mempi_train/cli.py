"""`mempi-train`."""

from mempi_configs.schema import TrainConfig
from mempi_eval.command import run_command


def _train(config: TrainConfig) -> None:
    from mempi_train.pipeline import train  # loads torch, so only once the config has been checked

    train(config)


def main() -> None:
    run_command("train", _train)
