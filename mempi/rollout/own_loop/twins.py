"""Finds twins: tasks that differ in their ids, and have the same goal, observation and data."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from mempi.types import Task
from mempi.utils.plain_content import plain_content
from mempi.utils.seeding import digest


def twins_of_held_out(tasks: Mapping[str, Task], splits: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """The ids of the tasks that repeat one of a more closely held split, each with the id of the task it repeats."""
    held_out = defaultdict[str, list[Task]](list)
    twins = {}
    for split in ("test", "validation", "train"):
        kept = []
        for task in map(tasks.__getitem__, splits[split]):
            content = digest(task.goal.split(), task.observation.split(), plain_content(task.data))
            original = next((other for other in held_out[content] if _are_equal(task.data, other.data)), None)
            if original:
                twins[task.id] = original.id
            else:
                kept.append((content, task))
        for content, task in kept:
            held_out[content].append(task)
    return twins


def _are_equal(data: Any, other: Any) -> bool:
    """For data with the same plain content, in which any two objects of one class look alike."""
    try:
        return bool(data == other)
    except (RuntimeError, ValueError):  # arrays, whose values are in the plain content
        return True
