"""The cells of one sheet of an xlsx file, as the text that a CSV file of it would hold."""

from __future__ import annotations

import datetime
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jbayes.errors import DataError
from jbayes.models import suggest

# The parts of a number format that are only printed. A percent sign elsewhere also multiplies by 100.
_LITERAL = re.compile(r'"[^"]*"|\\.')


class Sheet(NamedTuple):
    """The text of each cell, its days if it is a duration and otherwise NaN, and whether it is shown in percent."""

    cells: np.ndarray
    days: np.ndarray
    in_percent: np.ndarray


def read_sheet(path: Path, name: str | None, decimal: str) -> Sheet:
    """A cell with a formula gives the value that was saved with it."""
    import openpyxl

    def rows_of(values: bool) -> dict[str, list[Any]]:
        # openpyxl warns of styles and extensions that it does not keep.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=values).worksheets
            if name is not None and name not in (titles := [sheet.title for sheet in sheets]):
                raise DataError(f"{path} has no sheet {name!r}. {suggest(name, titles)}")
            chosen = [s for s in sheets if (s.sheet_state == "visible" if name is None else s.title == name)]
            for sheet in chosen:
                # The size that a sheet claims can be too small, or a million empty rows.
                sheet.reset_dimensions()
            return {sheet.title: [[(c.value, c.number_format) for c in row] for row in sheet.rows] for sheet in chosen}

    try:
        values, typed = rows_of(True), rows_of(False)
    except DataError:
        raise
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise DataError(f"Cannot read {path} as a workbook ({error}). Save it again, with no password.") from None
    filled = [title for title, rows in typed.items() if any(cell is not None for row in rows for cell, _ in row)]
    if len(filled) != 1:
        listed = ", ".join(map(repr, filled))
        raise DataError(f"{path} has the sheets {listed}. Name one with --sheet." if filled else f"{path} is empty.")
    rows = values[filled[0]]
    cells = np.full((len(rows), max(map(len, rows))), "", object)
    days, in_percent = np.full(cells.shape, np.nan), np.zeros(cells.shape, bool)
    for i, row in enumerate(rows):
        for j, (cell, form) in enumerate(row):
            cells[i, j] = _text(cell, decimal)
            if isinstance(cell, datetime.timedelta):
                days[i, j] = cell / datetime.timedelta(days=1)
            in_percent[i, j] = isinstance(cell, int | float) and "%" in _LITERAL.sub("", form or "")
    computed = [cells[i, j] for i, row in enumerate(typed[filled[0]]) for j, x in enumerate(row) if x != rows[i][j]]
    if computed and not any(computed):
        raise DataError(f"{path} has formulas that were never computed. Open it in a spreadsheet program, and save it.")
    return Sheet(cells, days, in_percent)


def _text(cell: Any, decimal: str) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", decimal)
    if isinstance(cell, datetime.datetime):
        return cell.isoformat(" ").removesuffix(" 00:00:00")
    return "" if cell is None else str(cell)
