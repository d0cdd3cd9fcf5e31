"""The plain data that a user's function holds, without what playing has done to it.

A function may close over its settings, which say what it is, and over a list of its calls, which does not. They are
told apart by watching: data that changed while a run was playing is later read as it was before.
"""

import hashlib
import os
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, is_dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

from mempi.utils.secret_options import without_secret
from mempi.utils.seeding import digest

COLLECTION = list | tuple | set | frozenset | deque
LITERAL = bytes | PurePath | date | Decimal | Enum | range


@dataclass(frozen=True)
class HeldData:
    """What some plain data held."""

    digest: str  # of its content, without secrets
    objects: list[Any]  # the parts that are not plain data, such as functions and clients


@dataclass(frozen=True)
class _Watched:
    value: Any  # kept, so that its id stays its own
    before_play: HeldData
    last_digest: str


_in_play: dict[int, _Watched] = {}  # by id: the data that the run under way has read
_changed_by_play: dict[int, _Watched] = {}


def is_plain_data(value: Any) -> bool:
    """Whether it is a container, a record or a literal, whose content says all there is to know of it."""
    return isinstance(value, COLLECTION | LITERAL) or _fields(value) is not None or _is_array(value)


def read_before_play(value: Any) -> HeldData:
    """The data as it is, or as it was before playing changed it, if nothing else has changed it since."""
    now = _read(value)
    earlier = _changed_by_play.get(id(value))
    if earlier and earlier.last_digest == now.digest:
        before_play = earlier.before_play
    elif (fields := _fields(value)) is not None:  # a new record may hold a list that was played with before
        lists = {name: read_before_play(part) for name, part in fields.items() if isinstance(part, list | set | deque)}
        rest = _read({**fields, **{name: held.digest for name, held in lists.items()}})
        in_lists = [part for held in lists.values() for part in held.objects]
        before_play = HeldData(rest.digest, [*rest.objects, *in_lists])
    else:
        before_play = now
    _in_play[id(value)] = _Watched(value, before_play, now.digest)
    return before_play


@contextmanager
def playing() -> Iterator[None]:
    """Notes, as it ends, which of the data that `read_before_play` was given has changed meanwhile."""
    _in_play.clear()
    try:
        yield
    finally:
        while _in_play:
            address, watched = _in_play.popitem()
            now = _read(watched.value)
            if now.digest != watched.last_digest:
                _changed_by_play[address] = _Watched(watched.value, watched.before_play, now.digest)


def _read(value: Any) -> HeldData:
    objects: list[Any] = []

    def content(part: Any, name: str, holders: tuple[int, ...]) -> Any:
        """The part as JSON can hold it. `holders` are the ids of the containers around it, as one may hold itself."""
        if isinstance(part, LITERAL):
            return str(part)
        if isinstance(part, str | int | float | None):
            return without_secret(name, part)
        if id(part) in holders:
            return "itself"
        if not is_plain_data(part):
            objects.append(part)
            return type(part).__name__
        if _is_array(part):
            return _array_digest(part)
        holders = (*holders, id(part))
        if (fields := _fields(part)) is not None:
            return {key: content(field, key, holders) for key, field in fields.items()}
        items = [content(item, name, holders) for item in list(part)]
        return sorted(map(digest, items)) if isinstance(part, set | frozenset) else items

    return HeldData(digest(content(value, "", ())), objects)


def _fields(value: Any) -> dict[str, Any] | None:
    """The parts of a mapping or a record by name, and None for anything else."""
    if isinstance(value, Mapping) and value is not os.environ:
        return {str(key): part for key, part in list(value.items())}
    if is_dataclass(value) and not isinstance(value, type):
        return {name: getattr(value, name, None) for name in value.__dataclass_fields__}
    is_pydantic = hasattr(type(value), "model_fields")
    return dict(vars(value)) if is_pydantic or isinstance(value, Namespace | SimpleNamespace) else None


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "tolist")


def _array_digest(array: Any) -> str:
    has_bytes = hasattr(array, "tobytes") and getattr(array, "dtype", None) != "O"  # objects' bytes are addresses
    return hashlib.sha256(array.tobytes()).hexdigest() if has_bytes else digest(array.tolist())
