"""The `update.*` options."""

from dataclasses import dataclass
from typing import Any

from mempi.utils.checks import check_range


@dataclass
class UpdateConfig:
    """`update.*`: how a guide learns from feedback."""

    records: int = 4000  # the newest that have a score
    half_life: float = 1000.0  # a record counts half as much after this many newer ones, as the world may have changed
    epochs: float = 3.0  # over those records
    learning_rate: float = 3e-4  # the peak, as in Stage 1
    batch_size: int = 8  # contexts, each with all its hints
    significance: float = 0.05  # how often the gate may pass an update from scores that mean nothing
    margin: float = 0.02  # the share of the scores' range that the gate's cautious estimate may fall by
    seed: int = 0  # of the batches' order

    def __post_init__(self) -> None:
        check_range(self, "update.", "records half_life epochs learning_rate batch_size", 0, above=True)
        check_range(self, "update.", "significance margin", 0, 1)

    @property
    def schedule(self) -> dict[str, Any]:
        """The options of the training loop, as its keywords."""
        return {name: getattr(self, name) for name in ("epochs", "learning_rate", "batch_size", "seed")}
