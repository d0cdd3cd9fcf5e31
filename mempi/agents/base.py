"""The base class of an agent in the Gymnasium loop."""

from collections.abc import Sequence

from mempi.types import Episode, LanguageModel, Turn
from mempi.utils.hooks import HasHooks


class BaseAgent(HasHooks):
    """An `Agent` with its optional hooks. One that keeps state keys it by `turn.episode_id`, as episodes interleave."""

    deterministic: bool = False  # the same turn always gives the same action, so episodes can be reused
    language_model: LanguageModel | None = None  # lent to the memories that reflect, unless `llm` is set

    def act(self, turns: Sequence[Turn]) -> Sequence[str | Exception]:
        """An action for each turn. An exception in its place makes that episode alone a fault."""
        raise NotImplementedError

    def end_episode(self, episode_id: str, episode: Episode) -> None:
        """Called once for each episode in which the agent had a turn, however it ended. One cut short is a fault."""
