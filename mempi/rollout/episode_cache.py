"""The episodes of a deterministic rollout, which need not be played again."""

from dataclasses import asdict
from pathlib import Path
from threading import Lock

from mempi.rollout.episode_json import episode_of, episode_record, request_of
from mempi.types import Episode, Request
from mempi.utils.journal import append_record, read_records
from mempi.utils.lru_cache import LruCache

CACHE_CHARS = 200_000_000


class OutcomeCache:
    """The most recently used episodes, by request. Any thread may use it."""

    def __init__(self) -> None:
        self._known: LruCache[Request, Episode] = LruCache(CACHE_CHARS, _size)
        self._path: Path | None = None
        self._lock = Lock()

    def keep_in(self, path: Path) -> None:
        """Takes in the episodes that the file holds, and appends new ones to it, so that a restart pays for none."""
        self._path = path
        for request, episode in read_records(path):
            self._known[request_of(request)] = episode_of(episode)

    def get(self, request: Request) -> Episode | None:
        """None if it is not known."""
        with self._lock:
            return self._known.get(request)

    def add(self, request: Request, episode: Episode) -> None:
        """A fault is not kept."""
        if episode.fault:
            return
        with self._lock:
            self._known[request] = episode
            if self._path:
                append_record(self._path, asdict(request), episode_record(episode))


def _size(episode: Episode) -> int:
    steps = sum(len(step.action) + len(step.result) + 500 for step in episode.steps)
    return len(episode.observation) + steps + len(str(episode.messages))
