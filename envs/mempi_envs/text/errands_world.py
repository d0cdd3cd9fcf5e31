"""Generates the errands: a house where things and people have usual places that nobody writes down."""

import random
from dataclasses import dataclass

from mempi.errors import require
from mempi.types import SPLITS

ITEMS = (
    "kettle", "lamp", "hammer", "basket", "blanket", "candle", "ladder", "mirror", "pillow", "bucket", "broom",
    "clock", "guitar", "helmet", "jacket", "map", "rope", "spoon", "towel", "vase", "wallet", "whistle", "camera",
    "drum", "flag", "glove", "kite", "key", "brush", "plate", "rug", "scarf",
)  # fmt: skip
PEOPLE = (
    "Omar", "Alice", "Bruno", "Clara", "Diego", "Elena", "Felix", "Grace", "Hugo", "Irene", "Jonas", "Karen",
    "Liam", "Maya", "Noah", "Olga", "Pablo", "Rosa", "Sam", "Tina", "Victor", "Wendy", "Yusuf", "Zoe", "Adam",
    "Bella", "Carl", "Dora", "Emil", "Fiona", "Hana", "Ivan",
)  # fmt: skip
STORES = ("attic", "cellar", "garage", "shed", "pantry", "closet", "barn", "loft")
ROOMS = ("studio", "kitchen", "garden", "library", "office", "bedroom", "lounge", "gym")

# Five tasks in a row hold the 60/20/20 mix exactly.
KINDS = ("experience", "explained", "experience", "misleading", "experience")
VALIDATION_SHARE = 0.15
TEST_SHARE = 0.4
MAX_DEPTH = 4


@dataclass(frozen=True)
class Leg:
    """One thing or person to find: where it is, and the places that the agent may try."""

    target: str  # "the kettle" or "Omar"
    place: str
    choices: tuple[str, ...]


@dataclass(frozen=True)
class Errand:
    """One task, whose `kind` says what the goal tells.

    `experience` states no places, `explained` states the usual ones, and `misleading` states true but unusual ones, so
    that a remembered place is wrong.
    """

    split: str
    kind: str
    legs: tuple[Leg, ...]

    @property
    def goal(self) -> str:
        """The request as the agent reads it, with the places unless the kind is `experience`."""
        *items, person = (leg.target for leg in self.legs)
        request = f"Bring {' and '.join(items)} to {person}."
        if self.kind == "experience":
            return request
        # Usual and unusual places are stated alike, so the wording does not give the kind away.
        places = (f"{leg.target[0].upper()}{leg.target[1:]} is in the {leg.place}." for leg in self.legs)
        return " ".join([request, *places])


def generate(seed: int, size: int, places: int, depth: int) -> dict[str, Errand]:
    """One errand for each pair of a first item and a person, so no pair occurs in two splits."""
    require(4 <= size <= len(ITEMS), f"env.size must be from 4 to {len(ITEMS)}, not {size}")
    require(2 <= places <= len(STORES), f"env.places must be from 2 to {len(STORES)}, not {places}")
    require(2 <= depth <= MAX_DEPTH, f"env.depth must be from 2 to {MAX_DEPTH}, not {depth}")
    rng = random.Random(seed)
    items = _settle(rng, [f"the {item}" for item in rng.sample(ITEMS, size)], STORES[:places])
    people = _settle(rng, rng.sample(PEOPLE, size), ROOMS[:places])

    # A round pairs every item with another person, so each split meets every item and person equally often.
    rounds = rng.sample(range(size), size)
    validation = max(round(size * VALIDATION_SHARE), 1)
    test = round(size * TEST_SHARE)
    by_split = rounds[validation + test :], rounds[:validation], rounds[validation : validation + test]
    errands = {}
    for split, shifts in zip(SPLITS, by_split, strict=False):
        pairs = [(items[index], people[(index + shift) % size]) for shift in shifts for index in range(size)]
        rng.shuffle(pairs)
        kinds = [KINDS[index % len(KINDS)] for index in range(len(pairs))]
        for (item, person), kind in zip(pairs, kinds, strict=True):
            legs = [item, *rng.sample([other for other in items if other != item], depth - 2), person]
            if kind == "misleading":
                legs = [move(rng, leg) for leg in legs]
            errands[f"{item.target.removeprefix('the ')}-{person.target.lower()}"] = Errand(split, kind, tuple(legs))
    return errands


def _settle(rng: random.Random, targets: list[str], choices: tuple[str, ...]) -> list[Leg]:
    legs = [Leg(target, choices[index % len(choices)], choices) for index, target in enumerate(targets)]
    return rng.sample(legs, len(legs))


def move(rng: random.Random, leg: Leg) -> Leg:
    """The leg with its target in another of its places, drawn at random."""
    return Leg(leg.target, rng.choice([place for place in leg.choices if place != leg.place]), leg.choices)
