"""Steps that need not be taken again. Different hints often lead an agent through the same actions."""

from threading import Lock
from typing import Any

from mempi.utils.lru_cache import LruCache

CACHE_BYTES = 2**28
ANSWER_BYTES = 2000  # what an answer and its trail take, beside the text and the screenshot

Trail = tuple[Any, ...]  # a task, its seed, and the actions so far


class StepCache:
    """What a deterministic suite answered at the end of each trail. Its environments share it across threads."""

    def __init__(self) -> None:
        self._answers: LruCache[Trail, Any] = LruCache(CACHE_BYTES, _size)
        self._lock = Lock()

    def get(self, trail: Trail) -> Any:
        """What `reset` or `step` returned at the end of the trail, or None if that is not cached."""
        with self._lock:
            return self._answers.get(trail)

    def put(self, trail: Trail, answer: Any) -> None:
        """Caches an answer, evicting the least recently used past `CACHE_BYTES`."""
        with self._lock:
            self._answers[trail] = answer

    def forget(self, task_id: str) -> None:
        """Drops every cached step of the task."""
        with self._lock:
            for trail in [trail for trail in self._answers if trail[0] == task_id]:
                del self._answers[trail]


class StepCachingEnv:
    """Answers from the step cache, and calls the real environment only once an episode leaves the cached trails."""

    def __init__(self, env: Any, memory: StepCache) -> None:
        self._env = env
        self._cache = memory
        self._trail: Trail = ()
        self._shown: list[str] = []  # at each point of the trail
        self._in_sync = False  # the real environment is at the end of the trail
        self._had_error = False

    def reset(self, *, seed: int | None, options: dict[str, Any]) -> Any:
        """Starts an episode. If its first observation is cached, the real environment is not reset yet."""
        self._shown = []
        self._in_sync = False
        self._had_error = False
        return self._arrive((options["task_id"], seed))

    def step(self, action: str) -> Any:
        """The action's result. The first cache miss replays the episode so far, and raises if it goes otherwise."""
        return self._arrive((*self._trail, action))

    def close(self) -> None:
        """Closes the real environment, and leaves the shared cache as it is."""
        self._env.close()

    def _arrive(self, trail: Trail) -> Any:
        answer = None if self._in_sync else self._cache.get(trail)
        if answer is None:
            if not self._in_sync:
                self._catch_up(trail)
            answer = self._ask(trail)
            self._had_error |= bool(answer[-1].get("error"))  # a time-out, and what follows it, may not happen again
            if not self._had_error:
                self._cache.put(trail, answer)
        self._trail = trail
        self._shown.append(answer[0]["text"])
        return answer

    def _catch_up(self, trail: Trail) -> None:
        for length, shown in enumerate(self._shown, 2):
            if self._ask(trail[:length])[0]["text"] != shown:
                self._cache.forget(trail[0])
                raise RuntimeError("the same actions gave another result; set env.remember_steps=false")
        self._in_sync = True

    def _ask(self, trail: Trail) -> Any:
        task_id, seed, *actions = trail
        return self._env.step(actions[-1]) if actions else self._env.reset(seed=seed, options={"task_id": task_id})


def _size(answer: Any) -> int:
    seen = answer[0]
    return ANSWER_BYTES + sum(map(len, [seen["text"], seen.get("screenshot") or b"", *seen.get("actions", ())]))
