"""What every table shares, as text or as a sheet: a header that names the columns, and a record for each row."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from mempi.errors import MempiError, require

HEADER_SEARCH_LINES = 20
_DECORATION = re.compile(r"\s*(:?-{3,}:?|```)\s*")  # a rule, or the end of a code fence

Records = Iterator[tuple[str, dict[str, Any]]]
Required = Sequence[Sequence[str]]  # for each column that a table must have, the names that it may go by


class NoHeaderError(MempiError):
    """No row near the top of the file names the required columns."""

    def __init__(self, name: str, required: Required) -> None:
        columns = " and ".join(names[0] for names in required)
        super().__init__(f"{name} needs a header row with the columns {columns}")


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """A column's or field's name in lower case, with `_` for its spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", name.strip().strip('"').strip().lower())


def is_header(cells: Iterable[str], required: Required) -> bool:
    """Whether the cells name every required column."""
    keys = set(map(column_key, cells))
    return all(keys.intersection(names) for names in required)


def records_of(name: str, header: Sequence[str], rows: Iterable[tuple[str, Sequence[str]]]) -> Records:
    """A record for each row, after its place. Blank rows, rules and repeats of the header are skipped."""
    keys = list(map(column_key, header))
    for key in keys:
        require(not key or keys.count(key) == 1, f"{name} has two columns named {key}")
    for place, row in rows:
        is_empty = all(_DECORATION.fullmatch(cell) for cell in row if cell.strip())
        if not is_empty and list(map(column_key, row)) != keys:
            yield place, dict(zip(keys, row, strict=False))
