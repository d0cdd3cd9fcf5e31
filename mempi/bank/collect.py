"""Gathering trajectories: the agent's best try at each task, then tries that explore."""

from collections.abc import Sequence
from dataclasses import replace

from mempi.rollout.episode import Request
from mempi.rollout.runner import Runner
from mempi.seeding import derive_seed
from mempi.types import Agent, Episode, Turn


class _Exploring:
    deterministic = False

    def __init__(self, agent: Agent, temperature: float, seed: int) -> None:
        self._agent, self._temperature, self._seed = agent, temperature, seed

    def act(self, turns: Sequence[Turn]) -> Sequence[str | Exception]:
        seeds = [derive_seed(self._seed, turn.task.id, len(turn.history)) for turn in turns]
        return self._agent.act(
            [replace(turn, temperature=self._temperature, seed=seed) for turn, seed in zip(turns, seeds, strict=True)]
        )


def explore(runner: Runner, task_ids: Sequence[str], tries: int, temperature: float, seed: int) -> list[Episode]:
    """Up to `tries` episodes a task; a task is left alone once it is solved."""
    episodes: list[Episode] = []
    for attempt in range(tries):
        solved = {episode.task.id for episode in episodes if episode.success}
        requests = [Request(task_id) for task_id in task_ids if task_id not in solved]
        agent = _Exploring(runner.agent, temperature, derive_seed(seed, attempt)) if attempt else None
        episodes += runner.play(requests, f"collecting, try {attempt + 1} of {tries}", agent)
    return episodes
