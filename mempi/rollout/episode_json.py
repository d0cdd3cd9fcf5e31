"""Episodes to JSON records and back."""

from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

from mempi.types import Episode, Request, Step, Task

# Most episodes have none of these. Left out where empty, they change no other run's files or hashes.
OPTIONAL = ("messages", "reported_tokens", "outcome_source", "fault_kind", "cost")


def task_record(task: Task) -> dict[str, Any]:
    """What a memory may know of the task, which leaves out its `data` and `kind`."""
    record = {"id": task.id, "goal": task.goal, "family": task.family}
    return {**record, "observation": task.observation} if task.observation else record


def episode_record(episode: Episode) -> dict[str, Any]:
    """The episode as it is stored, or sent to another rank."""
    record = {**asdict(episode), "task": task_record(episode.task)}
    del record["key"]  # the table's row has it
    return {name: value for name, value in record.items() if value or name not in OPTIONAL}


def episode_of(record: Mapping[str, Any]) -> Episode:
    """The inverse of `episode_record`. Other fields of the record are ignored."""
    known = {each.name: record[each.name] for each in fields(Episode) if each.name in record}
    known["task"] = Task(**record["task"])
    known["steps"] = tuple(Step(**step) for step in record["steps"])
    return Episode(**known)


def request_of(record: Mapping[str, Any]) -> Request:
    """The inverse of `asdict`."""
    return Request(**{**record, "prefix": tuple(Step(**step) for step in record["prefix"])})
