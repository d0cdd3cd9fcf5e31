"""The episodes of a deterministic rollout, which need not be played again."""

from mempi.types import Episode, Request
from mempi.utils.lru_cache import LruCache

CACHE_CHARS = 200_000_000


def outcome_cache() -> LruCache[Request, Episode]:
    """An empty one, of bounded size."""
    return LruCache(CACHE_CHARS, _size)


def _size(episode: Episode) -> int:
    steps = sum(len(step.action) + len(step.result) + 500 for step in episode.steps)
    return len(episode.observation) + steps + len(str(episode.messages))
