"""Telling whether a user's function or class has changed between two runs."""

import dis
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from mempi.errors import is_users_code
from mempi.utils.seeding import digest

CONSTANT = str | int | float | None


def code_fingerprint(value: Any) -> str:
    """Covers its code, the user's functions and classes that it names, and the strings and numbers that those read.

    Of an object it covers the class and the plain arguments that it keeps. It cannot see into the objects that the code
    uses, nor into files or services.
    """
    return digest(list(_parts(value, set())), _kept_arguments(getattr(value, "__self__", value)))


def _kept_arguments(value: Any) -> dict[str, object]:
    """Other attributes may be state, which changes as the object is used."""
    code = getattr(type(value).__init__, "__code__", None)
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
    attributes = getattr(value, "__dict__", {})
    return {name: kept for name, kept in attributes.items() if name.lstrip("_") in names and isinstance(kept, CONSTANT)}


def _parts(value: Any, seen: set[int]) -> Iterator[object]:
    if isinstance(value, CONSTANT):
        yield value
    elif id(value) in seen:
        return
    elif isinstance(value, partial):
        for each in (value.func, *value.args, *value.keywords.values()):
            yield from _parts(each, seen)
    elif inspect.ismethod(value):
        yield from _parts(value.__self__, seen)
    elif isinstance(value, FunctionType):
        seen.add(id(value))
        yield from _function_parts(inspect.unwrap(value), seen)
    elif inspect.isclass(value):
        seen.add(id(value))
        for base in value.__mro__:
            for member in vars(base).values():
                if isinstance(member, FunctionType):
                    yield from _parts(member, seen)
    elif not inspect.ismodule(value):
        yield from _parts(type(value), seen)


def _function_parts(function: Any, seen: set[int]) -> Iterator[object]:
    if not isinstance(function, FunctionType) or not is_users_code(function.__code__, function.__globals__):
        return
    instructions = list(_instructions(function.__code__))
    # Neither comments nor line numbers count, and nor do counters that the function itself sets.
    yield [(each.opname, _argument(each.argval)) for each in instructions]
    written = {each.argval for each in instructions if each.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    scope = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet set
            scope[name] = cell.cell_contents
    read = dict.fromkeys(each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_DEREF"))
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for value in [*defaults, *(scope[name] for name in read if name in scope and name not in written)]:
        yield from _parts(value, seen)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from _instructions(instruction.argval)


def _argument(value: object) -> object:
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    return value.co_name if isinstance(value, CodeType) else repr(value)
