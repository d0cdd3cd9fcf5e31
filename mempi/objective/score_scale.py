"""The scale of a suite's scores, so that a reward means the same whether they run from 0 to 1 or from -500 to 100."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass

from mempi.types import Episode


@dataclass(frozen=True)
class ScoreScale:
    """The extremes that have been seen. Until there are any, scores are taken to run from 0 to 1."""

    lowest: float = 0.0
    highest: float = 1.0
    best_failure: float = -math.inf
    lowest_success: float = math.inf

    def widened(self, episode: Episode) -> "ScoreScale":
        """This scale, once it has seen the episode."""
        score = episode.score
        return ScoreScale(
            min(self.lowest, score),
            max(self.highest, score),
            self.best_failure if episode.success else max(self.best_failure, score),
            min(self.lowest_success, score) if episode.success else self.lowest_success,
        )

    def share(self, score: float) -> float:
        """0 for the lowest score, and at most 1 for the highest."""
        return (score - self._zero) / self._unit

    def margin(self, score: float) -> float:
        """By how many units a success beats the lowest one."""
        return max(score - self.lowest_success, 0.0) / self._unit

    @property
    def _zero(self) -> float:
        return 0.0 if 0 <= self.lowest <= self.highest <= 1 else self.lowest

    @property
    def _unit(self) -> float:
        """The scores' range, widened where the best failure would lie above the middle of it."""
        return max(self.highest - self._zero, 2 * (self.best_failure - self._zero)) or 1.0


NOTHING_SEEN = ScoreScale(math.inf, -math.inf)


class ScoreScales:
    """A scale for each suite of a mixture."""

    def __init__(self, suite_of: Callable[[str], str] = lambda task_id: "") -> None:
        self._suite_of = suite_of
        self._scales: dict[str, ScoreScale] = {}
        self._first = NOTHING_SEEN

    def of(self, episode: Episode) -> ScoreScale:
        """That of the episode's suite."""
        return self._scales.get(self._suite_of(episode.task.id), ScoreScale())

    def observe(self, episodes: Sequence[Episode]) -> bool:
        """Widens the scales to hold these episodes, and says whether any changed."""
        before = dict(self._scales)
        for episode in episodes:
            name = self._suite_of(episode.task.id)
            self._scales[name] = self._scales.get(name, self._first).widened(episode)
        return self._scales != before

    def state(self) -> dict[str, tuple[float, ...]]:
        """By suite, for a checkpoint."""
        return {name: astuple(scale) for name, scale in self._scales.items()}

    def load(self, state: Mapping[str, Sequence[float]]) -> None:
        """A run of an earlier release has none, and goes on from a scale of 0 to 1."""
        self._scales = {name: ScoreScale(*values) for name, values in state.items()}
        self._first = NOTHING_SEEN if state else ScoreScale()
