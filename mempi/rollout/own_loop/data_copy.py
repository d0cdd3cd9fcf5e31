"""A copy of a task's data for one episode, so that what its tools change reaches no other episode."""

import sys
from collections import deque
from copy import copy
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

from mempi.errors import is_users_module

# By name, as these libraries need not be installed. The value is the method that makes a copy.
ARRAY_TYPES = {
    ("numpy", "ndarray"): "copy",
    ("pandas", "DataFrame"): "copy",
    ("pandas", "Series"): "copy",
    ("torch", "Tensor"): "clone",
}


def copy_plain_data(data: Any) -> Any:
    """Copies containers, arrays, and the user's own dataclasses and pydantic models, at any depth.

    Anything else, such as a client or a lock, is passed on as it is. `deepcopy` would clone those, or fail on them.
    """
    return _copy(data, {})


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    """`copies` holds those made so far, by the original's id, so that shared and circular parts stay so."""
    if isinstance(value, str | int | float | None):
        return value
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, tuple):
        return _copy_tuple(value, copies)
    if method := ARRAY_TYPES.get((type(value).__module__.split(".")[0], type(value).__name__)):
        return copies.setdefault(id(value), getattr(value, method)())
    field_names = _field_names(value)
    if not (field_names or isinstance(value, dict | list | deque | set | bytearray)):
        return value
    duplicate = copies[id(value)] = copy(value)
    if isinstance(value, dict):
        for key, item in value.items():
            dict.__setitem__(duplicate, key, _copy(item, copies))  # a subclass may forbid changes
    elif isinstance(value, list | deque):
        for index, item in enumerate(value):
            duplicate[index] = _copy(item, copies)
    for name in field_names:
        object.__setattr__(duplicate, name, _copy(getattr(value, name), copies))  # a frozen one does
    return duplicate


def _copy_tuple(value: tuple[Any, ...], copies: dict[int, Any]) -> Any:
    items = [_copy(item, copies) for item in value]
    if hasattr(value, "_make"):  # a named tuple
        return value._make(items)
    return tuple(items) if type(value) is tuple else value


def _field_names(value: Any) -> list[str]:
    """The fields of a record. Libraries build their clients and agents from the same parts, so theirs have none."""
    if isinstance(value, SimpleNamespace):
        return list(vars(value))
    if is_dataclass(type(value)):
        names = [field.name for field in fields(value) if hasattr(value, field.name)]
    elif hasattr(type(value), "model_fields"):
        names = list(vars(value))
    else:
        return []
    module = sys.modules.get(type(value).__module__)
    return names if module is None or is_users_module(vars(module)) else []
