"""Most experiments belong to one command. Given to the other, one is refused with the way forward."""

from collections.abc import Sequence

from hydra import compose
from hydra.errors import HydraException
from omegaconf.errors import OmegaConfBaseException

from mempi.errors import require

OTHER = {"train": "eval", "eval": "train"}
ADVICE = {
    "eval": "sets options of training. Run mempi-train experiment={name}, which ends with its comparison; "
    "mempi-eval run=<that run's folder> then compares more memories",
    "train": "compares the memories of a finished run, and trains nothing. Run mempi-eval experiment={name}",
}


def check_experiments(config_name: str, overrides: Sequence[str]) -> None:
    """Hydra must be initialised. An experiment that neither command can compose is left for Hydra to explain."""
    chosen = [each.partition("=")[2] for each in overrides if each.lstrip("+").startswith("experiment=")]
    names = [name for choice in chosen for name in choice.split(",")]  # a sweep lists several
    for name in names if config_name in OTHER else ():
        misplaced = not _composes(config_name, name) and _composes(OTHER[config_name], name)
        require(not misplaced, f"experiment={name} {ADVICE[config_name].format(name=name)}")


def _composes(config_name: str, experiment: str) -> bool:
    try:
        compose(config_name, [f"experiment={experiment}"])
    except (HydraException, OmegaConfBaseException):
        return False
    return True
