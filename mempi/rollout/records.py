"""Episodes that need not be played again: in memory where they are certain, on disk where a run was interrupted."""

import json
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from mempi.rollout.gym.live_episode import Request
from mempi.types import Episode, Step, Task
from mempi.utils.lru_cache import LruCache
from mempi.utils.seeding import digest

CACHE_CHARS = 200_000_000


def outcome_cache() -> LruCache[Request, Episode]:
    return LruCache(CACHE_CHARS, _size)


class Journal:
    """Scratch for one piece of work, removed when that is done."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._earlier: dict[str, deque[Episode]] = {}  # a request may be made several times
        for line in path.read_bytes().splitlines() if path.exists() else ():
            with suppress(KeyError, TypeError, ValueError):  # the half line of a run that was killed
                key, record = json.loads(line)
                self._earlier.setdefault(key, deque()).append(episode_of(record))

    def take(self, label: str, request: Request) -> Episode | None:
        waiting = self._earlier.get(digest(label, asdict(request))) if self._earlier else None
        return waiting.popleft() if waiting else None

    def add(self, label: str, request: Request, episode: Episode) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps([digest(label, asdict(request)), asdict(episode)]))


def episode_of(record: Mapping[str, Any]) -> Episode:
    """The inverse of `asdict`. Other fields of the record are ignored."""
    known = {each.name: record[each.name] for each in fields(Episode) if each.name in record}
    nested: dict[str, Any] = {"task": Task(**record["task"]), "steps": tuple(Step(**step) for step in record["steps"])}
    return Episode(**known | nested)


def _size(episode: Episode) -> int:
    return len(episode.observation) + sum(len(step.action) + len(step.result) + 500 for step in episode.steps)
