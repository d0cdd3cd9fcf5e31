"""Where a guide that is also asked during an episode gets its groups."""

import random
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from mempi.guide.guide import Guide
from mempi.rollout.base import Advise
from mempi.rollout.scheduler import Scheduler
from mempi.types import Context, Guidance
from mempi.utils.seeding import derive_seed

# A guide that always ruins the first step would never see a later one, so the trunk takes either decision this often.
TRUNK_FLOOR = 0.25


def advice(guide: Guide, threshold: float | None = None) -> Advise:
    """The guide as it would be used."""
    return partial(_advise, guide, threshold)


def fork_points(guide: Guide, scheduler: Scheduler, starts: Sequence[Context], seed: int) -> list[Context]:
    """Plays a trunk for each task, and picks one of the points at which the guide was asked, the start included."""
    asked = defaultdict(list)

    def explore(contexts: Sequence[Context]) -> list[Guidance]:
        given = []
        for context, guidance in zip(contexts, _advise(guide, 0.0, contexts), strict=True):
            asked[context.task.id].append(context)
            probability = min(max(guidance.speak_probability or 0.0, TRUNK_FLOOR), 1 - TRUNK_FLOOR)
            speaks = random.Random(derive_seed(seed, context.task.id, len(context.history))).random() < probability
            given.append(guidance if speaks else Guidance())
        return given

    scheduler.play_advised(starts, explore)
    return [random.Random(derive_seed(seed, start.task.id)).choice(asked[start.task.id]) for start in starts]


def _advise(guide: Guide, threshold: float | None, contexts: Sequence[Context]) -> list[Guidance]:
    return guide.advise_batch([context.shown for context in contexts], threshold)
