"""The program that turns a workbook on standard input into JSON rows on standard output.

It has a process of its own, with bounded memory. A sheet is held as a full grid, so a tiny file with one far cell can
ask for gigabytes, and the library aborts the process when an allocation fails.
"""

import datetime
import json
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO

from python_calamine import CalamineError, CalamineSheet, SheetVisibleEnum, load_workbook


def _text(value: object) -> str:
    """A cell's value, much as a spreadsheet writes it to CSV."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else f"{value:.15g}"
    if isinstance(value, datetime.date):
        return str(value).removesuffix(" 00:00:00")
    return str(value).replace("\r\n", "\n")


def _rows(sheet: CalamineSheet) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, after their numbers. A cell that is merged down counts in each of its rows."""
    grid = sheet.to_python(skip_empty_area=False)
    filled = {index: row for index, row in enumerate(grid) if row.count("") < len(row)}
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for index in range(top + 1, min(bottom + 1, len(grid))):
            if index in filled and left < len(grid[top]):
                filled[index][left] = grid[top][left]
    return ((index + 1, list(map(_text, row))) for index, row in filled.items())


def _main(memory: int, limit: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # the bound is lower already, or the system takes none
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    workbook = load_workbook(BytesIO(sys.stdin.buffer.read()))
    visible = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    sheets = {name: list(_rows(workbook.get_sheet_by_name(name))) for name in visible}
    # Many cells may share one stored string, so the unpacked size does not bound the text.
    if sum(len(cell) + 1 for rows in sheets.values() for _, cells in rows for cell in cells) > limit:
        sys.exit(f"its cells hold more than the limit of {limit // 2**20} MiB")
    json.dump(sheets, sys.stdout)


if __name__ == "__main__":
    try:
        _main(*map(int, sys.argv[1:]))
    except CalamineError as error:
        sys.exit(str(error))
