"""The slow agent alone, as a memory, so that the frames of its episodes can be kept."""

from collections.abc import Sequence

from mempi.memory.peam.frames import Frames
from mempi.types import Agent, Context, Guidance, Turn


class WatchedSlowAgent:
    """Gives every task the same hint, or none, and shows each turn to `frames`."""

    deterministic = False

    def __init__(self, hint: str | None, frames: Frames) -> None:
        self._hint = hint
        self._frames = frames
        self.end_episode = frames.end_episode

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        return [Guidance(self._hint) for _ in contexts]

    def wrap(self, agent: Agent) -> "WatchedSlowAgent":
        self._agent = agent
        return self

    def act(self, turns: Sequence[Turn]) -> Sequence[str | Exception]:
        for turn in turns:
            self._frames.see(turn)
        return self._agent.act(turns)
