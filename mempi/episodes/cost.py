"""What a piece of work cost, in the agent's episodes and tokens."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Cost:
    """Episodes of the agent, and the tokens that it read and wrote in them."""

    episodes: int = 0
    tokens: int | None = 0  # None: they were not recorded
    estimated: bool = False  # the episodes are worked out from a config, and were not counted


def total(costs: Iterable[Cost]) -> Cost:
    """Their sum. Its tokens are unknown if those of any part are."""
    episodes = 0
    tokens: int | None = 0
    estimated = False
    for cost in costs:
        episodes += cost.episodes
        tokens = None if tokens is None or cost.tokens is None else tokens + cost.tokens
        estimated |= cost.estimated
    return Cost(episodes, tokens, estimated)
