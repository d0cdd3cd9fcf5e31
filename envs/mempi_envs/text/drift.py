"""errands with a change of conventions: after the usual test tasks, things move, and every pair is asked for."""

import random
from dataclasses import replace

from mempi.errors import require
from mempi.types import SPLITS
from mempi_envs.base import SplitSuite
from mempi_envs.text.errands import Errands
from mempi_envs.text.errands_world import Errand, generate, move

PERIODS = 4


class Drift(Errands):
    """A stream of errands in which, part of the way, the share `moved` of things and people change their places.

    No place is ever stated, and no pair comes up twice after the change, so looking up a task cannot help.
    """

    name = "drift"
    is_stream = True
    note = "After the change every pair is asked for, also those that were trained on with their old places."

    def __init__(self, seed: int = 0, size: int = 8, places: int = 3, moved: float = 0.5) -> None:
        require(0 < moved <= 1, f"env.moved must be above 0 and at most 1, not {moved}")
        rng = random.Random(seed)
        world = generate(seed, size, places, 2)
        usual = {leg.target: leg for each in world.values() if each.kind == "experience" for leg in each.legs}
        changed = {name: move(rng, usual[name]) for name in rng.sample(sorted(usual), round(moved * len(usual)))}

        def errand(old: Errand, legs: dict, split: str) -> Errand:
            return replace(old, split=split, kind="experience", legs=tuple(legs.get(x.target, x) for x in old.legs))

        self.depth = 2
        self.hall = "You are in the hall."
        self.errands = {f"0 before/{name}": errand(old, usual, old.split) for name, old in world.items()}
        for place, name in enumerate(rng.sample(sorted(world), len(world))):
            self.errands[f"{1 + place * PERIODS // len(world)} after/{name}"] = errand(
                world[name], usual | changed, "test"
            )
        SplitSuite.__init__(self, {s: [i for i, e in self.errands.items() if e.split == s] for s in SPLITS[:3]})

    def kind(self, task_id: str) -> str:
        """The task's period of the stream: `0 before`, then `1 after` to `4 after`."""
        return task_id.partition("/")[0]
