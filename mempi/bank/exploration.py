"""Gathering trajectories: the agent's best try at each task, then tries that explore."""

import math
from collections.abc import Callable, Iterator, Sequence

from mempi.rollout.scheduler import Scheduler
from mempi.types import Episode, Request
from mempi.utils.seeding import derive_seed


def request_of_try(task_id: str, attempt: int, temperature: float, seed: int) -> Request:
    """The first try, number 0, is the agent's best guess."""
    return Request(task_id, temperature=temperature, seed=derive_seed(seed, attempt)) if attempt else Request(task_id)


def explore(
    scheduler: Scheduler,
    task_ids: Sequence[str],
    tries: int,
    temperature: float,
    seed: int,
    new_episodes: Callable[[], float] = lambda: math.inf,
) -> Iterator[list[Episode]]:
    """The episodes of each of `tries` rounds. A task is left alone once it is solved.

    `new_episodes` says before each round how many it may pay for. Those that have been played before are free.
    """
    unsolved = list(task_ids)
    for attempt in range(tries):
        requests = [request_of_try(task_id, attempt, temperature, seed) for task_id in unsolved]
        requests = scheduler.affordable(requests, new_episodes())
        episodes = scheduler.play(requests, f"collecting, try {attempt + 1}")
        unsolved = [request.task_id for request, episode in zip(requests, episodes, strict=True) if not episode.success]
        yield episodes
