"""Making a run longer: a higher `algo.steps` or budget in the same folder goes on from its last checkpoint."""

import logging
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from mempi.errors import MempiError, require
from mempi.runtime.run_folder import CONFIG, TABLE_FILES, existing, move_aside, read_config
from mempi_configs.keys import changed_options
from mempi_configs.schema import TrainConfig
from mempi_train.rl.checkpoints import Checkpoints

log = logging.getLogger(__name__)

STEPS = "algo.steps"


def is_longer(config: TrainConfig, folder: Path) -> bool:
    """Whether the config has more steps than the folder's run."""
    return (folder / CONFIG).is_file() and config.algo.steps > steps_of(folder)


def extend(config: TrainConfig, folder: Path) -> None:
    """Sets the shorter run's guide and table aside, so that Stage 2 resumes. Call it before the config is recorded."""
    latest = Checkpoints(folder / "checkpoints").latest()
    is_finished = (folder / "guide").exists()
    require(
        latest or not (is_finished and steps_of(folder)),
        f"the run in {folder} cannot be made longer, as its checkpoints are gone. {start_from(folder)}",
    )
    if is_finished:
        aside = move_aside(folder, existing(folder, (*TABLE_FILES, "guide")))
        log.info("the shorter run's guide and table are now in %s", aside)
    if latest and config.spending.max_episodes:
        log.info("Stage 2 goes on from step %d, with a learning rate that follows the new budget", latest.step)
    elif latest:
        algo = config.algo
        log.info(
            "Stage 2 goes on from step %d to step %d. The learning rate now follows the longer run's schedule, "
            "so it is %.2g at the next step and %.2g at the last",
            *(latest.step, algo.steps),
            *(algo.learning_rate * algo.rate_share(algo.progress(step)) for step in (latest.step + 1, algo.steps)),
        )


def start_from(folder: Path) -> str:
    """The way forward where a run cannot go on as it is."""
    return f"To train on from its guide, give guide.checkpoint={folder} and another output_dir"


def point_to_shorter_run(config: TrainConfig, folder: Path) -> None:
    """A folder that is named by its options is new for every length and budget, which keeps a sweep's runs apart."""
    if config.output_dir or config.fresh or (folder / "checkpoints").exists():
        return
    for other in sorted(guide.parent for guide in folder.parent.glob("*/guide")):
        with suppress(MempiError, KeyError):  # not a training run of this release or an earlier one
            changed = changed_options(other, asdict(config))
            if changed == [STEPS] and is_longer(config, other):
                log.info("this is a new run. To make the same run with fewer steps longer, give output_dir=%s", other)
            elif changed == ["spending.max_episodes"]:
                log.info(
                    "this is a new run. To go on from the same run with its other budget, give output_dir=%s", other
                )


def steps_of(folder: Path) -> int:
    """The `algo.steps` of the folder's run."""
    return int(read_config(folder / CONFIG)["algo"]["steps"])
