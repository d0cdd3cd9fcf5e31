"""Where a guide that is also asked during an episode gets its groups."""

import random
from collections.abc import Iterator, Sequence
from functools import partial

from mempi.guide.guide import Guide
from mempi.rollout.base import Advise
from mempi.rollout.scheduler import Scheduler
from mempi.types import Context, Episode, Guidance
from mempi.utils.seeding import derive_seed

# A guide that always ruins the first step would never see a later one, so the trunk takes either decision this often.
TRUNK_FLOOR = 0.25


def advice(guide: Guide, threshold: float | None = None) -> Advise:
    """The guide as it would be used."""
    return partial(_advise, guide, threshold)


def fork_points(guide: Guide, scheduler: Scheduler, starts: Sequence[Context], seed: int) -> list[Context]:
    """Plays a trunk for each task, and picks one of the points at which the guide was asked, the start included."""
    screenshots = {}  # by task and step; the table keeps none

    def explore(contexts: Sequence[Context]) -> list[Guidance]:
        given = []
        for context, guidance in zip(contexts, _advise(guide, 0.0, contexts), strict=True):
            screenshots[context.task.id, len(context.history)] = context.screenshot
            probability = min(max(guidance.speak_probability or 0.0, TRUNK_FLOOR), 1 - TRUNK_FLOOR)
            speaks = random.Random(derive_seed(seed, context.task.id, len(context.history))).random() < probability
            given.append(guidance if speaks else Guidance())
        return given

    def points_of(start: Context, trunk: Episode) -> Iterator[Context]:
        """From its steps, since a resumed run finds the trunk in the table."""
        yield start
        for taken in range(1, len(trunk.steps)):
            history = trunk.steps[:taken]
            screenshot = screenshots.get((start.task.id, taken))
            if scheduler.rollout.asks_after(history) and (screenshot or not start.screenshot):
                yield Context(start.task, history[-1].result, history=history, screenshot=screenshot)

    trunks = scheduler.play_advised(starts, explore)
    return [
        random.Random(derive_seed(seed, start.task.id)).choice(list(points_of(start, trunk)))
        for start, trunk in zip(starts, trunks, strict=True)
    ]


def _advise(guide: Guide, threshold: float | None, contexts: Sequence[Context]) -> list[Guidance]:
    return guide.advise_batch([context.shown for context in contexts], threshold)
