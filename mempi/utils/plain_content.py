"""A user's data in a form that can be hashed."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any

from mempi.utils.seeding import digest


def plain_content(data: Any) -> Any:
    """What can be told of data in any process. An object's repr may hold its address."""
    if isinstance(data, Mapping):
        return {str(key): plain_content(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return list(map(plain_content, data))
    if isinstance(data, set | frozenset):
        return sorted(digest(plain_content(each)) for each in data)
    if is_dataclass(data) and not isinstance(data, type):
        return plain_content({each.name: getattr(data, each.name) for each in fields(data)})
    for as_plain in ("model_dump", "tolist"):  # pydantic; NumPy and torch
        if hasattr(data, as_plain) and not isinstance(data, type):
            return plain_content(getattr(data, as_plain)())
    if isinstance(data, bytes | PurePath | date | Decimal | Enum):
        return str(data)
    return data if isinstance(data, str | int | float | None) else type(data).__name__
