"""Reading a CSV, TSV or Parquet file with DuckDB, or a workbook with openpyxl.

DuckDB takes a path for a glob or a URL, so it never sees the user's: it reads a copy under a fixed name. It is not
asked to guess the types or where the table starts either, as a wrong guess would lose rows or numbers in silence.
"""

from __future__ import annotations

import dataclasses
import shutil
import tempfile
import unicodedata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import duckdb
import numpy as np

from jbayes.errors import DataError
from jbayes.interop._workbooks import read_sheet
from jbayes.models._program import suggest

if TYPE_CHECKING:
    from jaxtyping import Int

_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_DIALECT = """header = false, skip = 0, quote = '"', escape = '"', comment = ''"""
_WORKBOOKS = (".xlsx", ".xlsm")
_UNREADABLE = (".xls", ".ods", ".gz", ".zip", ".json")
# How far down a column's name is looked for, when the first line lacks it.
_TITLE_ROWS = 30


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """A file's columns. Each is text, with "" for an empty cell, or floats if the file itself says so.

    ``positions`` gives each row's line in a text file, or its number in Parquet, and ``unit`` says which. ``sep`` and
    ``decimal`` are None where the file has no separator, or the user has not named the decimal mark. ``levels`` holds
    those of each column that a data frame declares as categories. ``titled`` says that lines may precede the header.
    """

    names: list[str]
    columns: list[np.ndarray]
    positions: Int[np.ndarray, " row"]
    unit: str = "row"
    sep: str | None = None
    decimal: str | None = None
    levels: dict[int, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    titled: bool = False

    def __len__(self) -> int:
        return len(self.positions)

    def where(self, row: int) -> str:
        return f"{self.unit} {self.positions[row]}"

    def find(self, name: str) -> int:
        """The index of the column of this name. Letter case counts only where it tells two columns apart."""
        name = tidy(name)
        found = [k for k, known in enumerate(self.names) if known == name]
        found = found or [k for k, known in enumerate(self.names) if known.casefold() == name.casefold()]
        if len(found) > 1:
            raise DataError(f"Columns {found[0] + 1} and {found[1] + 1} are both named {name!r}. Rename one of them.")
        if not found:
            raise DataError(f"There is no column {name!r}. {self._hint(name)}")
        return found[0]

    def _hint(self, name: str) -> str:
        if self.titled:
            for row, cells in enumerate(zip(*(column[:_TITLE_ROWS] for column in self.columns), strict=True)):
                if name.casefold() in map(str.casefold, cells):
                    return f"If the header is on {self.where(row)}, give --skip {self.positions[row] - 1}."
            if len(self.names) == 1 and self.unit == "line":
                return (
                    f"The file reads as the one column {excerpt(self.names[0])}. If it has more, give --skip for "
                    "lines above the header or --sep for the separator, and check that its quotation marks pair up."
                )
        known = [known for known in self.names if known]
        longer = [other for other in known if _words(other).startswith(_words(name)) and not other.isidentifier()]
        if longer:
            return f"Did you mean `{longer[0]}`? A name with spaces or signs needs those backticks."
        return suggest(name, known)


def _words(name: str) -> str:
    return name.casefold().replace("_", " ")


def tidy(text: str) -> str:
    """One spelling for texts that look alike: composed accents, single spaces, and no padding."""
    return unicodedata.normalize("NFC", " ".join(text.replace("\0", " ").split()))


def excerpt(text: str) -> str:
    """The start of ``text``, in quotes."""
    return repr(text if len(text) <= 50 else f"{text[:47]}...")


def read_table(
    path: Path,
    *,
    sep: str | None = None,
    decimal: str | None = None,
    skip: int = 0,
    encoding: str = "utf-8",
    sheet: str | None = None,
) -> Table:
    """Read a local file: Parquet or xlsx by its name, or else delimited text. ``skip`` lines precede a header."""
    suffix = path.suffix.lower()
    sep = "\t" if sep in ("tab", r"\t") or (sep is None and suffix == ".tsv") else sep
    if suffix in _UNREADABLE:
        raise DataError(f"{path} is a {suffix} file, which jbayes does not read. Save it as CSV, TSV, Parquet or xlsx.")
    if sep is not None and (len(sep) != 1 or sep in '"\r\n'):
        raise DataError(f"--sep must be the one character between fields, such as ';', or the word tab, not {sep!r}.")
    if sheet is not None and suffix not in _WORKBOOKS:
        raise DataError(f"--sheet is for an xlsx file, and {path} is none. Leave it out.")
    if decimal not in (None, ".", ","):
        raise DataError(f"--decimal must be '.' or ',', not {decimal!r}.")
    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config={**_OFFLINE, "temp_directory": folder}) as db:
        copy = Path(folder, "table")
        db.execute("set enable_progress_bar = false")
        try:
            if suffix in (".parquet", ".pq"):
                with path.open("rb") as source, copy.open("wb") as target:
                    shutil.copyfileobj(source, target)
                table = _read_parquet(db, copy)
            elif suffix in _WORKBOOKS:
                cells = [_tidy_all(column[skip:]) for column in read_sheet(path, sheet, decimal or ".").T]
                table = _below_header(cells, skip + 1 + np.arange(len(cells[0])), "row", None)
            else:
                table = _read_text(db, copy, _copy_lines(path, copy, skip, encoding), sep)
        except OSError as error:
            raise DataError(f"Cannot read {path}: {error.strerror}. FILE is the path of one local file.") from None
        except duckdb.Error as error:
            cause = str(error).splitlines()[0].replace(str(copy), str(path))
            raise DataError(f"Cannot read {path} as a table. {cause}") from None
    if not len(table):
        raise DataError(f"{path} has column names but no rows of data.")
    return dataclasses.replace(table, decimal=decimal)


def _copy_lines(path: Path, copy: Path, skip: int, encoding: str) -> Int[np.ndarray, " line"]:
    """Copy the lines that hold something as UTF-8, and return their numbers."""
    try:
        lines = path.read_text(encoding=encoding).removeprefix("\ufeff").split("\n")
    except LookupError:
        raise DataError(f"--encoding {encoding!r} is unknown. Common ones are utf-8, cp1252 and utf-16.") from None
    except UnicodeError:
        raise DataError(
            f"{path} is not {encoding} text. Give --encoding: Excel writes cp1252 for CSV, and utf-16 for Unicode text."
        ) from None
    kept = [k for k in range(skip, len(lines)) if lines[k].strip()]
    if not kept:
        raise DataError(f"{path} is empty" + f" after the {skip} lines that --skip passes over" * bool(skip) + ".")
    copy.write_text("".join(lines[k] + "\n" for k in kept), encoding="utf-8", newline="")
    return np.array(kept) + 1


def _read_text(db: duckdb.DuckDBPyConnection, copy: Path, lines: Int[np.ndarray, " line"], sep: str | None) -> Table:
    given = {} if sep is None else {"sep": sep}
    options = f"{_DIALECT}, all_varchar = true, ignore_errors = true, sample_size = 1" + ", delim = $sep" * len(given)
    sniff = f"select Delimiter, len(Columns) from sniff_csv($file, {options})"
    try:
        [(sep, width)] = db.execute(sniff, {"file": str(copy), **given}).fetchall()
    except duckdb.InvalidInputException:
        odd = lines[[line.count(b'"') % 2 == 1 for line in copy.read_bytes().split(b"\n")[:-1]]]
        where = f" Line {odd[0]} is the first with an odd number." if len(odd) else ""
        raise DataError(f"The file is not valid CSV. Check that its quotation marks pair up.{where}") from None
    read = f"from read_csv(?, {_DIALECT}, delim = ?, columns = ?, auto_detect = false, store_rejects = true)"
    raw = _fetch(db.execute(read, [str(copy), sep, {f"c{k}": "VARCHAR" for k in range(width)}]))

    # A quoted cell may hold line breaks, which move the later records down.
    heights = 1 + sum(np.array([cell.count("\n") for cell in column], dtype=int) for column in raw)
    starts = np.concatenate([[0], np.cumsum(heights)])
    first_reject = "select line, error_type, csv_line from reject_errors order by line limit 1"
    for record, fault, text in db.execute(first_reject).fetchall():
        number = lines[min(starts[record - 1], len(lines) - 1)]
        line = f"Line {number}, {excerpt(text.strip())},"
        if "COLUMNS" not in fault:
            raise DataError(f"{line} is not valid CSV. Check that its quotation marks pair up.")
        may_be_header = "MANY" in fault and record <= _TITLE_ROWS
        skip = f"--skip {number - 1} if it is the header" if may_be_header else "--skip for lines above the header"
        raise DataError(
            f"{line} does not have the {width} field(s) of line {lines[0]}, which was taken for the header. Give "
            f"{skip}, or --sep if the separator is not {sep!r}. Otherwise mend or delete it."
        )

    return _below_header([_tidy_all(column) for column in raw], lines[starts[:-1]], "line", sep)


def _below_header(columns: list[np.ndarray], positions: np.ndarray, unit: str, sep: str | None) -> Table:
    """The first row that holds something is the header, and rows that hold nothing are left out."""
    filled = np.flatnonzero(np.any([column != "" for column in columns], axis=0))
    if not len(filled):
        raise DataError("The file holds only separators, and no column names or data.")
    header, rows = filled[0], filled[1:]
    return Table([c[header] for c in columns], [c[rows] for c in columns], positions[rows], unit, sep, titled=True)


def _read_parquet(db: duckdb.DuckDBPyConnection, copy: Path) -> Table:
    source = db.read_parquet(str(copy), hive_partitioning=False)
    numeric = [kind.id.endswith(("int", "integer", "float", "double", "decimal")) for kind in source.types]
    casts = (f"#{k + 1}::{'double' if flag else 'varchar'} as c{k}" for k, flag in enumerate(numeric))
    raw = _fetch(source.select(", ".join(casts)))
    columns = [column if flag else _tidy_all(column) for column, flag in zip(raw, numeric, strict=True)]
    return Table([tidy(name) for name in source.columns], columns, np.arange(len(columns[0])) + 1)


def _fetch(result: duckdb.DuckDBPyConnection | duckdb.DuckDBPyRelation) -> list[np.ndarray]:
    return [np.ma.filled(v, "" if v.dtype == object else np.nan) for v in result.fetchnumpy().values()]


def _tidy_all(column: np.ndarray) -> np.ndarray:
    return np.array([tidy(cell) for cell in column], dtype=object)
