"""Episodes that need not be played again: in memory where they are certain, on disk where a run was interrupted."""

import json
from collections import deque
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from mempi.rollout.episode_json import episode_of, episode_record
from mempi.types import Episode, Request
from mempi.utils.lru_cache import LruCache
from mempi.utils.seeding import digest

CACHE_CHARS = 200_000_000


def outcome_cache() -> LruCache[Request, Episode]:
    """For the episodes of a deterministic rollout."""
    return LruCache(CACHE_CHARS, _size)


class Journal:
    """A file to which finished episodes are appended, so that an interruption loses none."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._earlier: dict[str, deque[Episode]] = {}  # a request may be made several times
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(KeyError, TypeError, ValueError):  # the half line of a run that was killed
                key, record = json.loads(line)
                self._earlier.setdefault(key, deque()).append(episode_of(record))

    def take(self, label: str, request: Request) -> Episode | None:
        """An episode that an earlier run played for this request, each only once."""
        waiting = self._earlier.get(digest(label, asdict(request))) if self._earlier else None
        return waiting.popleft() if waiting else None

    def add(self, label: str, request: Request, episode: Episode) -> None:
        """`label` names the piece of work that asked for it."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps([digest(label, asdict(request)), episode_record(episode)]))


def _size(episode: Episode) -> int:
    steps = sum(len(step.action) + len(step.result) + 500 for step in episode.steps)
    return len(episode.observation) + steps + len(str(episode.messages))
