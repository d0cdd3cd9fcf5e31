"""Randomness derived from names, so that no generator state has to be saved or shared."""

import hashlib
import json
import math
import random
from collections.abc import Sequence


def digest(*parts: object) -> str:
    """A hexadecimal SHA-256 of the parts as JSON. What JSON cannot hold counts by its `str`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def derive_seed(*parts: object) -> int:
    """A 32-bit seed that depends on the parts alone."""
    return int(digest(*parts)[:8], 16)


def pick(scores: Sequence[float], temperature: float, seed: int) -> int:
    """The index of the best score, or with a temperature a draw from their softmax."""
    best = max(scores)
    if not temperature:
        return scores.index(best)
    weights = [math.exp((score - best) / temperature) for score in scores]
    return random.Random(seed).choices(range(len(scores)), weights)[0]
