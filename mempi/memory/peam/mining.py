"""From episodes to what the fast module is taught."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from mempi.memory.peam.frames import frame_key
from mempi.types import Episode, Step

RECENT_STEPS = 2
MAX_ACTION_CHARS = 200


class Lesson(NamedTuple):
    """A training example for the fast module: the action that a successful episode took in a situation."""

    task: str
    situation: str
    action: str
    mistake: str  # what went wrong in another episode at the same point; empty if none did
    frame: str = ""  # the key of what was on screen


def situation(start: str, history: Sequence[Step]) -> str:
    """What the fast module reads besides the task: the last few actions, and the current observation."""
    done = "".join(f"> {step.action[:MAX_ACTION_CHARS]}\n" for step in history[-RECENT_STEPS:])
    return done + (history[-1].result if history else start)


def mine(episodes: Iterable[Episode]) -> Iterator[Lesson]:
    """Each sound step of a task's best success, paired with the mistake by which another episode left that path."""
    by_task = defaultdict(list)
    for episode in episodes:
        by_task[episode.task.id].append(episode)
    for tries in by_task.values():
        best = max(tries, key=lambda episode: episode.merit)
        for place, step in enumerate(best.steps) if best.success else ():
            if step.admissible and not step.error:
                before = best.steps[:place]
                mistake = next(filter(None, (_mistake(each, best, place) for each in tries)), "")
                frame = frame_key(best.task, best.observation, before)
                yield Lesson(best.task.goal, situation(best.observation, before), step.action, mistake, frame)


def _mistake(episode: Episode, best: Episode, place: int) -> str:
    """The action by which the episode first left the best one's path at `place`, if it or the episode then failed."""
    taken = [step.action for step in episode.steps[: place + 1]]
    path = [step.action for step in best.steps[: place + 1]]
    leaves = len(taken) == len(path) and taken[:-1] == path[:-1] and taken != path
    return taken[-1] if leaves and (episode.outcome == "failure" or episode.steps[place].error) else ""
