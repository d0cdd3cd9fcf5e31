"""Randomness derived from names, so that no generator state has to be saved or shared."""

import hashlib
import json


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def derive_seed(*parts: object) -> int:
    return int(digest(*parts)[:8], 16)
