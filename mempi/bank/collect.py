"""Gathering trajectories: the agent's best try at each task, then tries that explore."""

from collections.abc import Sequence

from mempi.rollout.gym.live_episode import Request
from mempi.rollout.scheduler import Runner
from mempi.types import Episode
from mempi.utils.seeding import derive_seed


def explore(runner: Runner, task_ids: Sequence[str], tries: int, temperature: float, seed: int) -> list[Episode]:
    """Up to `tries` episodes a task; a task is left alone once it is solved."""
    episodes: list[Episode] = []
    for attempt in range(tries):
        solved = {episode.task.id for episode in episodes if episode.success}
        its_temperature = temperature if attempt else 0.0
        its_seed = derive_seed(seed, attempt) if attempt else 0
        requests = [
            Request(each, temperature=its_temperature, seed=its_seed) for each in task_ids if each not in solved
        ]
        episodes += runner.play(requests, f"collecting, try {attempt + 1} of {tries}")
    return episodes
