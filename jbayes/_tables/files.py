"""Reading a table from delimited text, a workbook or a Parquet file."""

from __future__ import annotations

import dataclasses
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jbayes._tables.delimited import decode, read_records
from jbayes._tables.layout import HEAD_ROWS, MISSING, excerpt, find_header, is_data, is_units, tidy
from jbayes._tables.numbers import EXACT_BELOW
from jbayes._tables.table import Table
from jbayes._tables.workbooks import Sheet, read_sheet
from jbayes.errors import DataError

if TYPE_CHECKING:
    import duckdb

_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_WORKBOOKS = (".xlsx", ".xlsm")
_UNREADABLE = (".xls", ".ods", ".gz", ".zip", ".json")


def read_table(
    path: Path,
    *,
    sep: str | None = None,
    decimal: str | None = None,
    skip: int = 0,
    encoding: str | None = None,
    sheet: str | None = None,
    expected: Iterable[str] = (),
) -> Table:
    """Read a local file: Parquet or xlsx by its name, or else delimited text.

    The header is looked for below the first ``skip`` lines, and is told from titles by the ``expected`` names.
    """
    suffix, wanted = path.suffix.lower(), {tidy(name).casefold() for name in expected}
    sep = "\t" if sep in ("tab", r"\t") or (sep is None and suffix == ".tsv") else sep
    if suffix in _UNREADABLE:
        raise DataError(f"{path} is a {suffix} file, which jbayes does not read. Save it as CSV, TSV, Parquet or xlsx.")
    if sep is not None and (len(sep) != 1 or sep in '"\r\n'):
        raise DataError(f"--sep must be the one character between fields, such as ';', or the word tab, not {sep!r}.")
    if sheet is not None and suffix not in _WORKBOOKS:
        raise DataError(f"--sheet is for an xlsx file, and {path} is none. Leave it out.")
    if decimal not in (None, ".", ","):
        raise DataError(f"--decimal must be '.' or ',', not {decimal!r}.")
    try:
        if suffix in (".parquet", ".pq"):
            table = _read_parquet(path)
        elif suffix in _WORKBOOKS:
            table = _read_workbook(read_sheet(path, sheet, decimal or "."), skip, wanted)
        else:
            table = _read_text(path, encoding, skip, sep, wanted)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. FILE is the path of one local file.") from None
    if not len(table):
        raise DataError(f"{path} has column names but no rows of data.")
    return dataclasses.replace(table, decimal=decimal)


def _read_text(path: Path, encoding: str | None, skip: int, sep: str | None, wanted: set[str]) -> Table:
    try:
        text, notes = decode(path, encoding)
    except LookupError:
        raise DataError(f"--encoding {encoding!r} is unknown. Common ones are utf-8, cp1252 and utf-16.") from None
    except UnicodeError:
        raise DataError(f"{path} is not {encoding} text. Give its --encoding, or save it as UTF-8.") from None
    records = read_records(path, text, skip, sep, wanted)
    table = _below_header(records.rows, records.lines, records.header, "line")
    return dataclasses.replace(table, sep=records.sep, notes=(*notes, *table.notes))


def _read_workbook(sheet: Sheet, skip: int, wanted: set[str]) -> Table:
    numbered = ((k + 1, [tidy(cell) for cell in row]) for k, row in enumerate(sheet.cells) if k >= skip)
    rows = {number: row for number, row in numbered if any(row)}
    if not rows:
        raise DataError(f"The sheet is empty after the {skip} rows that --skip passes over.")
    cells = list(rows.values())
    table = _below_header(cells, list(rows), find_header(cells[:HEAD_ROWS], wanted), "row")
    days, in_percent = sheet.days[table.positions - 1].T, sheet.in_percent[table.positions - 1].T
    durations, percentages = dict[int, np.ndarray](), set[int]()
    for k, column in enumerate(table.columns):
        if (present := np.array([cell not in MISSING for cell in column])).any():
            durations |= {} if np.isnan(days[k, present]).any() else {k: days[k]}
            percentages |= {k} if in_percent[k, present].all() else set()
    return dataclasses.replace(table, durations=durations, percentages=frozenset(percentages))


def _below_header(rows: list[list[str]], positions: list[int], header: int, unit: str) -> Table:
    """The table under ``rows[header]``, with a note on each part of the file that is passed over."""
    notes, first, body = [], header + 1, rows[header + 1 : header + HEAD_ROWS]
    if header:
        above, where = positions[header - 1], f"{unit} {positions[header]}"
        if above + 1 == positions[header] and is_data(rows[header - 1], body):
            raise DataError(
                f"The header seems to be on {where}, but {unit} {above} looks like a row of data. Move the header to "
                f"the top, or give --skip {above} to leave out what is above it."
            )
        skipped = f"{unit} {above}" if header == 1 else f"{unit}s {positions[0]} to {above}"
        notes.append(f"The header is on {where}. Skipped as a title or notes: {skipped}, {_quote(rows[0])}.")
    if body and is_units(body[0], body[1:]):
        notes.append(f"Skipped as a row of units: {unit} {positions[first]}, {_quote(body[0])}.")
        first += 1
    columns = [np.array(column, object) for column in zip(*rows[first:], strict=True)]
    return Table(rows[header], columns, np.array(positions[first:], int), unit, notes=tuple(notes))


def _quote(row: list[str]) -> str:
    return excerpt(", ".join(filter(None, row)))


def _read_parquet(path: Path) -> Table:
    """DuckDB takes a path for a glob or a URL, so it never sees the user's: it reads a copy under a fixed name."""
    import duckdb

    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config={**_OFFLINE, "temp_directory": folder}) as db:
        copy = shutil.copyfile(path, Path(folder, "table"))
        db.execute("set enable_progress_bar = false")
        try:
            return _parquet_columns(db.read_parquet(str(copy), hive_partitioning=False))
        except duckdb.Error as error:
            cause = str(error).splitlines()[0].replace(str(copy), str(path))
            raise DataError(f"Cannot read {path} as a table. {cause}") from None


def _parquet_columns(source: duckdb.DuckDBPyRelation) -> Table:
    def fetch(code: str) -> np.ndarray:
        (found,) = source.select(code).fetchnumpy().values()
        if found.dtype != object:
            return np.ma.filled(found, np.nan)
        return np.array([tidy(cell) for cell in np.ma.filled(found, "")], object)

    columns, durations, kinds = [], {}, [kind.id for kind in source.types]
    for k, kind in enumerate(kinds):
        is_number = kind.endswith(("int", "integer", "float", "double", "decimal"))
        column = fetch(f"#{k + 1}::{'double' if is_number else 'varchar'}")
        if is_number and kind not in ("float", "double") and (np.abs(column) >= EXACT_BELOW).any():
            # Whole numbers that a float would round are kept as text.
            column = fetch(f"#{k + 1}::varchar")
        if kind == "interval":
            durations[k] = fetch(f"epoch(#{k + 1}) / 86400")
        columns.append(column)
    names, float32 = [tidy(name) for name in source.columns], frozenset(k for k, x in enumerate(kinds) if x == "float")
    return Table(names, columns, np.arange(len(columns[0])) + 1, durations=durations, float32=float32)
