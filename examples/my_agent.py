"""mempi-train agent=custom agent._target_=my_agent.WordMatcher, from this folder."""

import random
import re
from collections.abc import Sequence

from mempi import Turn


class WordMatcher:
    """Takes the listed action that shares the most words with its hint and its task."""

    deterministic = True

    def act(self, turns: Sequence[Turn]) -> list[str]:
        return [self._choose(turn) for turn in turns]

    def _choose(self, turn: Turn) -> str:
        actions = turn.observation.actions or ("look",)
        if turn.temperature:  # the bank is being collected, so try something else
            return random.Random(turn.seed).choice(actions)
        known = set(re.findall(r"\w+", f"{turn.hint or ''} {turn.task.goal}".lower()))
        return max(actions, key=lambda action: len(known & set(action.lower().split())))
