"""Gathering trajectories: the agent's best try at each task, then tries that explore."""

from collections.abc import Sequence

from mempi.rollout.episode import Request
from mempi.rollout.runner import Runner
from mempi.seeding import derive_seed
from mempi.types import Episode


def explore(runner: Runner, task_ids: Sequence[str], tries: int, temperature: float, seed: int) -> list[Episode]:
    """Up to `tries` episodes a task; a task is left alone once it is solved."""
    episodes: list[Episode] = []
    for attempt in range(tries):
        solved = {episode.task.id for episode in episodes if episode.success}
        heat, its_seed = (temperature, derive_seed(seed, attempt)) if attempt else (0.0, 0)
        requests = [Request(each, temperature=heat, seed=its_seed) for each in task_ids if each not in solved]
        episodes += runner.play(requests, f"collecting, try {attempt + 1} of {tries}")
    return episodes
