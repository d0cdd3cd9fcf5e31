"""Grades rows where a query leaves their order open, and so, under a LIMIT, which of them are shown.

Each kind of server settles that in its own way, so rows recorded on MySQL are only one of the right answers on MariaDB.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from mempi_envs.terminal.answers import same_row

Row = tuple[object, ...]

_LIMIT = re.compile(r"\s+LIMIT\s+(?:(\d+)\s*,\s*\d+|\d+(?:\s+OFFSET\s+(\d+))?)\Z", re.IGNORECASE)
_QUOTED = re.compile(r"""(['"`])(?:\\.|(?!\1).)*+\1""", re.DOTALL)
_INNERMOST = re.compile(r"\([^()]*\)")
_ORDER_BY = re.compile(r"\bORDER\s+BY\b", re.IGNORECASE)


def places(query: str, columns: int, fetch: Callable[[str], list[Row]]) -> list[list[Row]]:
    """For each place in the query's result, the rows that may stand there. Tied places share one list."""
    query = query.strip().rstrip(";").rstrip()
    limit = _LIMIT.search(query)
    skipped = int(limit[1] or limit[2] or 0) if limit else 0
    whole = _LIMIT.sub("", query)
    whole += "," if _is_ordered(whole) else " ORDER BY"
    # Breaking the ties upwards and then downwards reverses each run of tied rows, and moves no other.
    upwards, downwards = (
        fetch(f"{whole} {', '.join(f'{column + 1} {way}' for column in range(columns))}") for way in ("ASC", "DESC")
    )
    found: list[list[Row]] = []
    for end in range(1, len(upwards) + 1):
        tied = upwards[len(found) : end]
        if Counter(tied) == Counter(downwards[len(found) : end]):
            found += [tied] * len(tied)
    return found[skipped:]


def fits(rows: Sequence[Sequence[object]], allowed: list[list[Row]]) -> bool:
    """Whether each row may stand in its place, with none used more often than the query gives it."""
    unused = {id(tied): list(tied) for tied in allowed}
    for row, tied in zip(rows, allowed, strict=False):
        match = next((each for each in unused[id(tied)] if same_row(row, each)), None)
        if match is None:
            return False
        unused[id(tied)].remove(match)
    return len(rows) <= len(allowed)


def _is_ordered(query: str) -> bool:
    """An ORDER BY in a subquery, a window or a string does not count."""
    outer = _QUOTED.sub(" ", query)
    while _INNERMOST.search(outer):
        outer = _INNERMOST.sub(" ", outer)
    return bool(_ORDER_BY.search(outer))
