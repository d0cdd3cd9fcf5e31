"""Gathering trajectories: the agent's best try at each task, then tries that explore."""

from collections.abc import Iterator, Sequence

from mempi.rollout.scheduler import Scheduler
from mempi.types import Episode, Request
from mempi.utils.seeding import derive_seed


def explore(
    scheduler: Scheduler, task_ids: Sequence[str], tries: int, temperature: float, seed: int
) -> Iterator[list[Episode]]:
    """The episodes of each of `tries` rounds. A task is left alone once it is solved."""
    solved: set[str] = set()
    for attempt in range(tries):
        its_temperature = temperature if attempt else 0.0
        its_seed = derive_seed(seed, attempt) if attempt else 0
        requests = [
            Request(each, temperature=its_temperature, seed=its_seed) for each in task_ids if each not in solved
        ]
        episodes = scheduler.play(requests, f"collecting, try {attempt + 1}")
        solved |= {episode.task.id for episode in episodes if episode.success}
        yield episodes
