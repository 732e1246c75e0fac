"""The cells of one sheet of an xlsx file, as the text that a CSV file of it would hold."""

from __future__ import annotations

import datetime
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from jbayes.errors import DataError
from jbayes.models._program import suggest


def read_sheet(path: Path, name: str | None, decimal: str) -> np.ndarray:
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
            return {sheet.title: list(sheet.iter_rows(values_only=True)) for sheet in chosen}

    try:
        values, typed = rows_of(True), rows_of(False)
    except DataError:
        raise
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise DataError(f"Cannot read {path} as a workbook ({error}). Save it again, with no password.") from None
    filled = [title for title, rows in typed.items() if any(cell is not None for row in rows for cell in row)]
    if len(filled) != 1:
        listed = ", ".join(map(repr, filled))
        raise DataError(f"{path} has the sheets {listed}. Name one with --sheet." if filled else f"{path} is empty.")
    rows = values[filled[0]]
    cells = np.full((len(rows), max(map(len, rows))), "", object)
    for number, row in enumerate(rows):
        cells[number, : len(row)] = [_text(cell, decimal) for cell in row]
    computed = [cells[i, j] for i, row in enumerate(typed[filled[0]]) for j, x in enumerate(row) if x != rows[i][j]]
    if computed and not any(computed):
        raise DataError(f"{path} has formulas that were never computed. Open it in a spreadsheet program, and save it.")
    return cells


def _text(cell: Any, decimal: str) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", decimal)
    if isinstance(cell, datetime.datetime):
        return cell.isoformat(" ").removesuffix(" 00:00:00")
    return "" if cell is None else str(cell)
