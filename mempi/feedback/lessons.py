"""What an update teaches the content head: the hints that work, and guesses where none does.

A server has no critic, and explores only by sampling the guide. A guide that is sure of a failing hint would hardly
ever try another. So it is taught the hints that Stage 2 would play next, and the exploring arm then tries those.
"""

from collections import defaultdict

import torch

from mempi.guide.guide import Guide
from mempi.guide.many_hints import likeliest_hints
from mempi.learner.content import Lesson
from mempi.learner.groups import Valuer
from mempi.utils.secrets import hide_secrets, secrets_in

STUCK_WORTH = 0.5  # of the scores' range; a situation whose best hint is believed to earn less gets guesses
MAX_STUCK = 256  # situations, the last to appear; each costs a beam search and several more hints to train on
GUESS_DRAWS = 4
GUESS_WEIGHT = 0.25  # of a situation's guesses together, where a hint that always works has 1


def live_lessons(guide: Guide, valuer: Valuer, seed: int) -> list[Lesson]:
    """One for each situation that has anything to teach."""
    groups = valuer.groups(list(valuer.evidence.situations))
    targets = {group.situation: defaultdict(float, group.targets()) for group in groups}

    stuck = [group.situation for group in groups if group.worth() < STUCK_WORTH][-MAX_STUCK:]
    beams = likeliest_hints(guide, [situation.shown for situation in stuck])
    searched = {
        situation: [hint for hint in hints if not tells_a_secret(hint, situation.goal, situation.observation)]
        for situation, hints in zip(stuck, beams, strict=True)
    }
    generator = torch.Generator().manual_seed(seed)
    for group in valuer.groups(stuck, searched):
        guesses = [hint for hint in group.worth_playing(GUESS_DRAWS, generator, ruled_out=[None]) if hint]
        for hint in guesses:
            targets[group.situation][hint] += GUESS_WEIGHT / len(guesses)
    return [Lesson(situation, weights) for situation, weights in targets.items() if weights]


def tells_a_secret(hint: str | None, task: str, observation: str) -> bool:
    """A guide may copy a key from a task into its hint. An update on that would put the key in its weights."""
    if not hint:
        return False
    return hide_secrets(hint, secrets_in([task, observation])) != hint
