"""The base class of an agent in the Gymnasium loop."""

import inspect
from collections.abc import Awaitable, Sequence
from typing import Any

from mempi.llm.threads import in_threads
from mempi.types import Episode, LanguageModel, Turn
from mempi.utils.background import run_on_event_loop
from mempi.utils.hooks import HasHooks


class BaseAgent(HasHooks):
    """An `Agent` with its optional hooks. One that keeps state keys it by `turn.episode_id`, as episodes interleave."""

    deterministic: bool = False  # the same turn always gives the same action, so episodes can be reused
    language_model: LanguageModel | None = None  # lent to the memories that reflect, unless `llm` is set
    turns_at_once: int | None = None  # the most calls of `act_alone` under way; None: `rollout.batch_size`

    def act(self, turns: Sequence[Turn]) -> Sequence[str | Exception]:
        """An action for each turn. An exception in its place makes that episode alone a fault."""
        return in_threads(self._act_now, turns, self.turns_at_once or len(turns))

    def act_alone(self, turn: Turn) -> str | Awaitable[str]:
        """One turn's action. Define it in place of `act`, and no episode waits for another's reply.

        It is called from many threads at once, or on one event loop if it is async.
        """
        raise NotImplementedError

    def end_episode(self, episode_id: str, episode: Episode) -> None:
        """Called once for each episode in which the agent had a turn, however it ended. One cut short is a fault."""

    def _act_now(self, turn: Turn) -> str:
        action: Any = self.act_alone(turn)
        return run_on_event_loop(action).result() if inspect.iscoroutine(action) else action
