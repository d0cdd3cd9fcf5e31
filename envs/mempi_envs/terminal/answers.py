"""How an agent ends a shell or database task, and how its answer is compared."""

import ast
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

MAX_LITERAL_CHARS = 1_000_000
NO_OUTPUT = "(no output)"

_ENDING = re.compile(r"\s*(?:finish\s*|answer[ \t]*:(.*))", re.IGNORECASE | re.DOTALL)
_SIZE = re.compile(r"(\d{1,30})\s*(?:([KMGTP])(?:i?B)?|B|bytes?)?", re.IGNORECASE)


def final_answer(action: str) -> str | None:
    """The text of `answer: …`, empty for `finish`, and None for any other action."""
    ending = _ENDING.fullmatch(action)
    return (ending[1] or "").strip() if ending else None


def _integer(text: str) -> int | None:
    with suppress(ValueError):
        return int(text)
    return None


def _size(text: str) -> int | None:
    found = _SIZE.fullmatch(text.strip())
    return int(found[1]) * 1024 ** " kmgtp".index((found[2] or " ").lower()) if found else None


def _text(text: str) -> str | None:
    return re.sub(r"\r\n?", "\n", text).strip() or None


# Each gives a value to compare, or None for text that has none. Nothing never matches nothing.
READERS: dict[str, Callable[[str], object]] = {"integer": _integer, "size": _size, "string": _text}


def literal(text: str) -> Any:
    """The Python literal that `text` spells, or else `text`."""
    if len(text) <= MAX_LITERAL_CHARS:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, OverflowError, RecursionError):
            value = ast.literal_eval(text.strip())
            repr(value)  # a hexadecimal number may be too long to write out
            return value
    return text


def rows_of(answer: str) -> list[tuple[Any, ...]]:
    """An answer as rows: a list of tuples, one tuple, a list of values, or a single value."""
    value = literal(answer)
    if isinstance(value, tuple) and not any(isinstance(item, tuple | list) for item in value):
        return [value]
    items = value if isinstance(value, list | tuple) else [value]
    return [tuple(item) if isinstance(item, tuple | list) else (item,) for item in items]


def same_value(given: object, expected: object) -> bool:
    """Whether two values are equal as numbers, to within 1e-6, or else as stripped text."""
    with suppress(ValueError, OverflowError):
        if math.isclose(float(str(given)), float(str(expected)), rel_tol=0, abs_tol=1e-6):
            return True
    return str(given).strip() == str(expected).strip()


def same_row(row: Sequence[object], expected: Sequence[object]) -> bool:
    """Whether two rows hold the same values, in order."""
    return len(row) == len(expected) and all(map(same_value, row, expected))


def same_rows(answer: str, expected: Sequence[Sequence[object]]) -> bool:
    """Whether the answer spells the expected rows, in order."""
    rows = rows_of(answer)
    return len(rows) == len(expected) and all(map(same_row, rows, expected))


def same_values(answer: str, expected: Sequence[object]) -> bool:
    """Whether the answer holds just the expected values, in any order. "none" stands for no rows, or NULL."""
    if len(expected) == 1 and same_value(answer, expected[0]):
        return True
    given = ["none" if value is None else value for row in rows_of(answer) for value in row] or ["none"]
    covers = all(any(same_value(value, label) for value in given) for label in expected)
    return covers and all(any(same_value(value, label) for label in expected) for value in given)
