"""TextWorld's own challenges, Treasure Hunter and Coin Collector, at the levels that their authors define."""

from collections.abc import Sequence
from typing import Any

from mempi.errors import require
from mempi_envs.base import numbered_splits, require_count, require_steps
from mempi_envs.text.textworld import GeneratedGames

TOP_LEVELS = {"treasure_hunter": 30, "coin_collector": 300}


class Challenge(GeneratedGames):
    """`games` generated games at each of the `levels` of one challenge. A task's kind is its level."""

    def __init__(
        self,
        challenge: str = "treasure_hunter",
        levels: Sequence[int] = (1,),
        games: int = 20,
        max_steps: int = 10,
        seed: int = 0,
        cache_dir: str = "outputs/textworld",
    ) -> None:
        require(challenge in TOP_LEVELS, f"env.challenge must be {' or '.join(TOP_LEVELS)}, not {challenge!r}")
        known = range(1, TOP_LEVELS[challenge] + 1)
        require(levels and all(each in known for each in levels), f"env.levels must be from 1 to {known[-1]}")
        require_count("games", games)
        require_steps(max_steps)
        self.name = challenge
        splits = numbered_splits([f"level-{level}/" for level in dict.fromkeys(levels)], games)
        super().__init__(splits, max_steps, seed, challenge, cache_dir)

    def kind(self, task_id: str) -> str:
        return task_id.split("/")[0]

    def make_game(self, task_id: str, options: Any) -> None:
        from textworld.challenges import CHALLENGES
        from textworld.generator import compile_game

        _, make, _ = CHALLENGES[f"tw-{self.name}"]
        compile_game(make({"level": int(self.kind(task_id).removeprefix("level-"))}, options), options)
