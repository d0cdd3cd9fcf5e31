"""From episodes to what the fast module is taught."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from mempi.types import Episode, Step

RECENT_STEPS = 2
MAX_ACTION_CHARS = 200


class Lesson(NamedTuple):
    """A training example for the fast module: the action that a successful episode took in a situation."""

    task: str
    situation: str
    action: str
    mistake: str  # what a failed episode did at the same point; empty if none did


def situation(start: str, history: Sequence[Step]) -> str:
    """What the fast module reads besides the task: the last few actions, and the current observation."""
    done = "".join(f"> {step.action[:MAX_ACTION_CHARS]}\n" for step in history[-RECENT_STEPS:])
    return done + (history[-1].result if history else start)


def mine(episodes: Iterable[Episode]) -> Iterator[Lesson]:
    """Each step of a task's best success, paired with the action by which a failure first left that path."""
    by_task = defaultdict(list)
    for episode in episodes:
        by_task[episode.task.id].append(episode)
    for tries in by_task.values():
        best = max(tries, key=lambda episode: episode.merit)
        failed = [[step.action for step in each.steps] for each in tries if each.outcome == "failure"]
        path = [step.action for step in best.steps]
        for place, step in enumerate(best.steps) if best.success else ():
            left = (
                f[place]
                for f in failed
                if f[:place] == path[:place] and f[place : place + 1] not in ([], [path[place]])
            )
            if step.admissible:
                yield Lesson(
                    best.task.goal, situation(best.observation, best.steps[:place]), step.action, next(left, "")
                )
