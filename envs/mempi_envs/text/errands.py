"""errands: fetch things and bring them to a person, with one look for each. A wrong place ends the errand."""

from typing import Any

from mempi.types import SPLITS
from mempi_envs.base import Scene, SplitSuite, TextEnv
from mempi_envs.text.errands_world import Leg, generate

SPARE_STEPS = 2  # for commands that the world does not understand


class Errands(SplitSuite):
    """A generated house with `size` items and as many people, each in one of `places` places.

    An errand has `depth` legs: the items to fetch, then the person.
    """

    name = "errands"

    def __init__(self, seed: int = 0, size: int = 20, places: int = 4, depth: int = 2, house: str = "") -> None:
        """Naming the `house` lets an agent tell several worlds apart."""
        self.depth = depth
        self.hall = f"You are in the hall{f' of the {house} house' if house else ''}."
        self.errands = generate(seed, size, places, depth)
        super().__init__({split: [i for i, e in self.errands.items() if e.split == split] for split in SPLITS[:3]})

    def make_env(self) -> "ErrandsEnv":
        return ErrandsEnv(self)

    def solution(self, task_id: str) -> list[str]:
        return [_go(leg.place) for leg in self.errands[task_id].legs]

    def kind(self, task_id: str) -> str:
        return self.errands[task_id].kind


class ErrandsEnv(TextEnv):
    """Plays errands, with an equal share of the reward for each leg. Without a `suite`, `options` make one."""

    shows_outcome = True

    def __init__(self, suite: Errands | None = None, **options: Any) -> None:
        self._suite = suite or Errands(**options)
        self._legs: list[Leg] = []
        super().__init__(self._suite.task_ids("all"), self._suite.depth + SPARE_STEPS)

    def begin(self, task_id: str) -> tuple[str, Scene]:
        errand = self._suite.errands[task_id]
        self._legs = list(errand.legs)
        return errand.goal, Scene(self._suite.hall, self._actions())

    def perform(self, action: str) -> Scene:
        leg = self._legs[0]
        place = next((place for place in leg.choices if _go(place) == action.strip().lower()), None)
        if place is None:
            return Scene("Nothing happens.", self._actions())
        if place != leg.place:
            return Scene(f"You do not find {leg.target} in the {place}.", lost=True)
        self._legs.pop(0)
        found = f"You find {leg.target} in the {place}."
        return Scene(found, self._actions(), reward=1 / self._suite.depth, won=not self._legs)

    def _actions(self) -> list[str]:
        return [_go(place) for place in self._legs[0].choices] if self._legs else []


def _go(place: str) -> str:
    return f"go to the {place}"
