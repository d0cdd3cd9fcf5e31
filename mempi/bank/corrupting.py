"""A stress test: wrong advice in the bank."""

import random
from dataclasses import replace

from mempi.errors import require
from mempi.types import Bank
from mempi.utils.seeding import derive_seed

CORRUPTED = "corrupted"


def corrupt(bank: Bank, share: float, seed: int) -> Bank:
    """That share of the hints is swapped for other tasks' hints. A larger share corrupts the same ones, and more."""
    own: dict[tuple[str, str], set[str]] = {}
    for entry in bank:
        own.setdefault((entry.task, entry.observation), set()).add(entry.hint)
    hints = sorted({entry.hint for entry in bank})
    spoiled = list(bank)
    # A task's hints go together, or its sound ones would outvote the wrong one.
    order = sorted(range(len(bank)), key=lambda place: derive_seed(seed, bank[place].task, bank[place].observation))
    for place in order[: round(share * len(bank))]:
        entry = bank[place]
        rng = random.Random(derive_seed(seed, place))
        right = own[entry.task, entry.observation]
        require(len(hints) > len(right), "corrupt_bank needs a bank with different hints for different tasks")
        while (wrong := rng.choice(hints)) in right:
            pass
        spoiled[place] = replace(entry, hint=wrong, hinter=CORRUPTED)
    return spoiled
