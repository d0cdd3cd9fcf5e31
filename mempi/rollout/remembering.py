"""Steps that need not be taken again. Different hints often lead an agent through the same actions."""

from collections import OrderedDict
from threading import Lock
from typing import Any

REMEMBERED_STEPS = 10_000

Path = tuple[Any, ...]  # a task, its seed, and the actions so far


class StepMemory:
    """What a deterministic suite answered at the end of each path. Its environments share it across threads."""

    def __init__(self) -> None:
        self._answers: OrderedDict[Path, Any] = OrderedDict()
        self._lock = Lock()

    def get(self, path: Path) -> Any:
        with self._lock:
            if path in self._answers:
                self._answers.move_to_end(path)
            return self._answers.get(path)

    def put(self, path: Path, answer: Any) -> None:
        with self._lock:
            self._answers[path] = answer
            if len(self._answers) > REMEMBERED_STEPS:
                self._answers.popitem(last=False)

    def forget(self, task_id: str) -> None:
        with self._lock:
            for path in [path for path in self._answers if path[0] == task_id]:
                del self._answers[path]


class RememberingEnv:
    """Answers from memory, and wakes the real environment only when an episode leaves the known paths."""

    def __init__(self, env: Any, memory: StepMemory) -> None:
        self._env, self._memory = env, memory
        self._path: Path = ()
        self._shown: list[str] = []  # at each point of the path
        self._awake = self._troubled = False

    def reset(self, *, seed: int | None, options: dict[str, Any]) -> Any:
        self._shown, self._awake, self._troubled = [], False, False
        return self._arrive((options["task_id"], seed))

    def step(self, action: str) -> Any:
        return self._arrive((*self._path, action))

    def close(self) -> None:
        self._env.close()

    def _arrive(self, path: Path) -> Any:
        answer = None if self._awake else self._memory.get(path)
        if answer is None:
            if not self._awake:
                self._catch_up(path)
            answer = self._ask(path)
            self._troubled |= bool(answer[-1].get("error"))  # a time-out, and what follows it, may not happen again
            if not self._troubled:
                self._memory.put(path, answer)
        self._path = path
        self._shown.append(answer[0]["text"])
        return answer

    def _catch_up(self, path: Path) -> None:
        for length, shown in enumerate(self._shown, 2):
            if self._ask(path[:length])[0]["text"] != shown:
                self._memory.forget(path[0])
                raise RuntimeError("the same actions gave another result; set env.remember_steps=false")
        self._awake = True

    def _ask(self, path: Path) -> Any:
        task_id, seed, *actions = path
        return self._env.step(actions[-1]) if actions else self._env.reset(seed=seed, options={"task_id": task_id})
