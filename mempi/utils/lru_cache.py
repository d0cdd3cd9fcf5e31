"""The one kind of bounded cache."""

from contextlib import suppress
from typing import TypeVar

from cachetools import LRUCache

K = TypeVar("K")
V = TypeVar("V")


class LruCache(LRUCache[K, V]):
    """Forgets what was used longest ago. A value larger than the whole cache is not kept."""

    def __setitem__(self, key: K, value: V) -> None:
        with suppress(ValueError):
            super().__setitem__(key, value)
