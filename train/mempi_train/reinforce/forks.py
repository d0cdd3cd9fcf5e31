"""Where a guide that is also asked during an episode gets its groups."""

import random
from collections import defaultdict
from collections.abc import Sequence

from mempi.guide.guide import Guide
from mempi.rollout.episode import Request
from mempi.rollout.runner import Runner
from mempi.types import Context, Episode, Guidance


def play_guided(
    guide: Guide, runner: Runner, starts: Sequence[Context], threshold: float
) -> tuple[list[Episode], dict[str, list[Context]]]:
    """Plays each task with the guide's greedy advice. Also returns every point at which it was asked, by task."""
    asked = defaultdict(list)

    def advise(contexts: Sequence[Context]) -> list[Guidance]:
        for context in contexts:
            asked[context.task.id].append(context)
        return guide.advise_batch([context.shown for context in contexts], threshold)

    requests = [Request(start.task.id, guidance.text) for start, guidance in zip(starts, advise(starts), strict=True)]
    return runner.play(requests, advise=advise), asked


def fork_points(guide: Guide, runner: Runner, starts: Sequence[Context], rng: random.Random) -> list[Context]:
    """For each task, one of the points at which the guide is asked, the start included."""
    _, asked = play_guided(guide, runner, starts, guide.threshold)
    return [rng.choice(asked[start.task.id]) for start in starts]
