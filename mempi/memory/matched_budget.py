"""The budget of a control: as many of the agent's episodes as Stage 2 played, its validation included."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from mempi.errors import UnavailableError, require
from mempi.runtime.training_record import TrainingRecord
from mempi.types import Context
from mempi.utils.seeding import derive_seed

MAX_VALIDATION_SHARE = 0.5
MIN_EPISODES = 8
MAX_REQUESTS_PER_EPISODE = 4  # a deterministic agent's repeats are free, and a control may come to ask for nothing else


@dataclass(frozen=True)
class MatchedBudget:
    """`given` episodes, or else those of Stage 2 in the run of `record`."""

    given: int | None
    record: TrainingRecord | None

    def __post_init__(self) -> None:
        require(self.given is None or self.given >= MIN_EPISODES, f"episodes must be at least {MIN_EPISODES}")
        if self.given is None and not (self.record and self.record.steps):
            raise UnavailableError(
                "it plays as many episodes as Stage 2 did, and there is no Stage 2 here. "
                "Give the number as its option episodes, or give run=<a training run's folder>"
            )

    def episodes(self, validation_tasks: int) -> int:
        """Ask only once Stage 2 is over. The size of the split serves for a run that did not count its episodes."""
        if self.given is None and self.record:
            return max(self.record.costs(validation_tasks)["stage 2"].episodes, MIN_EPISODES)
        return self.given or 0

    def fingerprint(self) -> str:
        """Changes when the budget does."""
        return str(self.episodes(validation_tasks=1))


def affordable(validation: Sequence[Context], episodes: int, plays: int, seed: int) -> list[Context]:
    """The validation tasks, or a sample of them if playing all `plays` times would take over half of the episodes."""
    require(validation, "it chooses on the validation tasks, and there are none; give some, or leave this memory out")
    count = max(int(episodes * MAX_VALIDATION_SHARE) // plays, 1)
    if count >= len(validation):
        return list(validation)
    return random.Random(derive_seed(seed, "validation")).sample(list(validation), count)
