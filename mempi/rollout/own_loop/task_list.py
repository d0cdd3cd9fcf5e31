"""A user's tasks, from Python or from a file, as a suite."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mempi.errors import MempiError, require
from mempi.formats.logs.log_tasks import is_label
from mempi.formats.messages import find_request, read_messages
from mempi.formats.messages.chat import json_bytes
from mempi.formats.messages.formats import role_of
from mempi.formats.messages.wrappers import listed_messages
from mempi.formats.tables.tables import read_records
from mempi.rollout.own_loop.twins import twins_of_held_out
from mempi.rollout.suite import SplitSuite, hash_splits
from mempi.types import SPLITS, Task
from mempi.utils.imports import locate
from mempi.utils.plain_content import plain_content
from mempi.utils.seeding import digest
from mempi.utils.text import encodable

log = logging.getLogger(__name__)

# What other tools call the two columns, in order of preference.
GOAL_NAMES = ("goal", "task", "question", "instruction", "prompt")
ID_NAMES = ("id", "task_id")


class TaskList(SplitSuite):
    """`tasks` is a list, a mapping from splits to lists, a file, or the name of a list as `module:name`.

    An item is a `Task`, a mapping with its fields, or a string, which is a goal. Tasks that are given no split get one
    by a hash of their id. A twin of a held-out task is left out of its split, and listed in `twins`.
    """

    def __init__(self, tasks: Any, name: str = "tasks") -> None:
        self.name = name
        self._tasks: dict[str, Task] = {}
        named: dict[str, list[str]] = {split: [] for split in SPLITS[:3]}
        for where, item, split in _items(tasks):
            task, split = _task_of(where, item, split)
            require(task.id not in self._tasks, f"{where}: the task {task.id!r} comes twice; give each its own id")
            require(split is None or split in named, f"{where}: a split is train, validation or test, not {split!r}")
            self._tasks[task.id] = task
            if split:
                named[split].append(task.id)
        require(self._tasks, "there are no tasks")
        count = sum(map(len, named.values()))
        require(
            count in (0, len(self._tasks)),
            f"only {count} of the {len(self._tasks)} tasks name their split; give one to all or to none",
        )
        splits = named if count else hash_splits(self._tasks)
        super().__init__(splits)
        self.twins = twins_of_held_out(self._tasks, splits)
        if self.twins:
            self._leave_out_twins()
        if any(task.kind for task in self._tasks.values()):
            self.kind = lambda task_id: self._tasks[task_id].kind or "other"  # type: ignore[method-assign]

    def private(self, task_id: str) -> Task:
        """The task as it was given, for the user's own function or command."""
        return self._tasks[task_id]

    def public(self, task_id: str) -> Task:
        """The task without what no memory may see."""
        return replace(self._tasks[task_id], data=None, kind="")

    def fingerprint(self) -> str:
        splits = [[self._tasks[task_id] for task_id in self.task_ids(split)] for split in SPLITS[:3]]
        return digest([[(t.id, t.goal, t.observation, t.kind, plain_content(t.data)) for t in each] for each in splits])

    def task_fingerprint(self, task_id: str) -> str:
        task = self._tasks[task_id]
        return digest(task.goal, task.observation, task.kind, plain_content(task.data))[:12]

    def _leave_out_twins(self) -> None:
        for split in ("train", "validation"):
            self._splits[split] = [task_id for task_id in self._splits[split] if task_id not in self.twins]
        twin, original = next(iter(self.twins.items()))
        self.note = (
            f"{len(self.twins)} training or validation tasks are left out, as each has the goal, observation and data "
            f"of a held-out task ({twin} repeats {original})."
        )
        log.warning("%s If they do differ, put what sets them apart in their data.", self.note)


def _items(tasks: Any) -> Iterator[tuple[str, Any, str | None]]:
    """Each item with its place, and its split if that is given beside it."""
    if isinstance(tasks, str) and ":" in tasks and not Path(tasks).exists():
        tasks = locate("env.tasks", tasks)
    if hasattr(tasks, "iterrows"):  # a pandas table, which would iterate over its columns' names
        tasks = tasks.astype(object).where(tasks.notna(), None).to_dict("records")
    if isinstance(tasks, str | Path):
        path = Path(tasks).expanduser()
        yield from ((f"{path}, {place}", record, None) for place, record in read_records(path, [GOAL_NAMES]))
    elif isinstance(tasks, Mapping):
        for split, listed in tasks.items():
            yield from ((f"{split} split, {where}", item, str(split)) for where, item, _ in _items(listed))
    else:
        require(isinstance(tasks, Iterable), f"tasks must be a list, a mapping of splits or a file, not {tasks!r:.60}")
        yield from ((f"task {number}", item, None) for number, item in enumerate(tasks, 1))


def _task_of(where: str, item: Any, split: str | None) -> tuple[Task, str | None]:
    if isinstance(item, str):
        item = {"goal": item}
    elif isinstance(item, Task):
        item = {name: value for name, value in vars(item).items() if name != "family"}
    elif not isinstance(item, Mapping):
        raise MempiError(f"{where}: expected a Task, a mapping or a string, not {item!r:.60}")
    rest = dict(item)

    def take(*names: str) -> str:
        name = next((name for name in names if name in rest), names[0])
        value = rest.pop(name, None)
        require(isinstance(value, str | int | float | None), f"{where}: {name} must be text")
        return "" if value is None else encodable(str(value))

    goal = _request_in_chat(where, rest) or take(*GOAL_NAMES)
    require(goal.strip(), f"{where}: there is no goal")
    task_id = take(*ID_NAMES).strip()
    observation = take("observation")
    kind = take("kind").strip()
    stated_split = take("split").strip().lower()
    data = rest.pop("data", None)
    rest.pop("", None)  # a table's unnamed columns
    if rest:  # the other fields are the user's own too
        data = {**rest, **(data if isinstance(data, Mapping) else {} if data is None else {"data": data})}
    task = Task(task_id or digest(goal, observation)[:12], goal, observation=observation, data=data, kind=kind)
    return task, split or stated_split or None


def _request_in_chat(where: str, fields: Mapping[str, Any]) -> str | None:
    """The user's request, where the goal is given as a list of messages. The list stays in the task's data."""
    # Beside a chat prompt, `task` is often the name of a data set.
    names = [name for name in GOAL_NAMES if name in fields and not (name == "task" and is_label(fields[name]))]
    chat = _chat_in(fields[names[0]]) if names else None
    if not chat:
        return None
    try:
        request = find_request(read_messages(chat))
    except MempiError as error:
        raise MempiError(f"{where}: {error}") from error
    if request is None:
        raise MempiError(f"{where}: its messages have none from the user, so there is no goal")
    return encodable(request.text)


def _chat_in(value: Any) -> list[Any] | None:
    if isinstance(value, list | tuple) or hasattr(value, "tolist"):  # pandas reads a Parquet file's lists as arrays
        value = json_bytes(value).decode()
    items = listed_messages(value) if isinstance(value, str) and value.startswith("[") else None
    return items if items and any(map(role_of, items)) else None
