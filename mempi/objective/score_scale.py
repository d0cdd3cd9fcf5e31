"""The scale of a suite's scores, so that a reward means the same whether they run from 0 to 1 or from -500 to 100."""

import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass

from mempi.types import Episode


@dataclass(frozen=True)
class ScoreScale:
    """Until it is measured, scores are taken to run from 0 to 1."""

    low: float = 0.0
    unit: float = 1.0
    lowest_success: float = math.inf

    @classmethod
    def measured(cls, episodes: Sequence[Episode]) -> "ScoreScale":
        """The unit is the scores' range, widened where the best failure would lie above the middle of it."""
        scores = [episode.score for episode in episodes]
        low = 0.0 if 0 <= min(scores) <= max(scores) <= 1 else min(scores)
        best_failure = max((episode.score for episode in episodes if not episode.success), default=low)
        unit = max(max(scores) - low, 2 * (best_failure - low)) or max(abs(low), 1.0)
        return cls(low, unit, min((episode.score for episode in episodes if episode.success), default=math.inf))

    def share(self, score: float) -> float:
        """0 for the lowest score that was seen, and about 1 for the highest."""
        return (score - self.low) / self.unit

    def margin(self, score: float) -> float:
        """By how many units a success beats the lowest that was seen."""
        return max(score - self.lowest_success, 0.0) / self.unit


class ScoreScales:
    """A scale for each suite of a mixture. They are measured once, so that rewards can be compared across steps."""

    def __init__(self, suite_of: Callable[[str], str] = lambda task_id: "") -> None:
        self._suite_of = suite_of
        self._scales: dict[str, ScoreScale] | None = None

    def of(self, episode: Episode) -> ScoreScale:
        """That of the episode's suite."""
        return (self._scales or {}).get(self._suite_of(episode.task.id), ScoreScale())

    def measure_once(self, episodes: Sequence[Episode]) -> None:
        """Later calls change nothing."""
        if self._scales is None:
            by_suite: dict[str, list[Episode]] = {}
            for episode in episodes:
                by_suite.setdefault(self._suite_of(episode.task.id), []).append(episode)
            self._scales = {name: ScoreScale.measured(its) for name, its in by_suite.items()}

    def state(self) -> dict[str, tuple[float, ...]]:
        """By suite, for a checkpoint."""
        return {name: astuple(scale) for name, scale in (self._scales or {}).items()}

    def load(self, state: dict[str, Sequence[float]]) -> None:
        """A run of an earlier release has none, and goes on with scores from 0 to 1."""
        self._scales = {name: ScoreScale(*values) for name, values in state.items()}
