"""Deciding whether a column holds numbers, dates or categories, and refusing one that is in between."""

from __future__ import annotations

import dataclasses
import re
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jbayes.errors import DataError
from jbayes.interop._tables import Table, excerpt

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

# "None", "Na" and "Nan" are not here: they are a treatment, an element and a name.
MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null")

_GROUP_MARKS = {".": ", '’", ",": ". '’"}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T].*)?")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    rf"(\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})([ T].*)?", re.I
)
# What a reader takes for a number: with a currency, a bound, brackets, a trailing sign or a unit.
_NUMERAL = re.compile(r"[-+−(<>~$€£¥ ]*\d[\d.,'’ ]*([-)%$€£¥]|(?<= )[^\d ]{1,4})?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """Floats, or the labels of categories, with NaN or None where missing. ``order`` is that of declared levels."""

    name: str
    values: np.ndarray
    is_categorical: bool
    notes: tuple[str, ...] = ()
    is_date: bool = False
    order: tuple[Any, ...] = ()

    @property
    def missing(self) -> Bool[np.ndarray, " row"]:
        return pd.isna(self.values)

    def levels(self, rows: Bool[np.ndarray, " row"]) -> list[Any]:
        """Those that occur in these rows: sorted unless declared, whatever the order of the rows."""
        found = set(self.values[rows])
        return [level for level in self.order if level in found] or sorted(found)

    def series(self, rows: Bool[np.ndarray, " row"]) -> pd.Series:
        values = self.values[rows]
        return pd.Series(pd.Categorical(values, self.levels(rows)) if self.is_categorical else values)


def read_like(table: Table, name: str, kind: str | Sequence[Any]) -> Column:
    """A column as it was when a model was fitted: ``"numbers"``, ``"dates"``, or categories with these levels."""
    index = table.find(name)
    if isinstance(kind, str):
        column = read_column(dataclasses.replace(table, levels={}), index)
        if column.is_categorical or (column.is_date != (kind == "dates") and not column.missing.all()):
            row = int(np.argmin(column.missing))
            cell = excerpt(str(table.columns[index][row]))
            raise DataError(f"{name!r} held {kind} when the model was fitted, but has {cell} on {table.where(row)}.")
        return column
    cells, by_text = table.columns[index], {str(level): level for level in kind}
    found = cells if cells.dtype == object else _numbers(name, cells, True).values
    if cells.dtype == object and not isinstance(kind[0], str):
        numbers = _numbers(name, _parse_numbers(cells, table.decimal), True).values
        found = np.where(pd.isna(numbers), cells, numbers)
    labels = [by_text.get(str(cell), None if cell is None or cell in MISSING else cell) for cell in found]
    return Column(name, np.array(labels, object), True)


def read_column(table: Table, index: int, as_categories: bool = False) -> Column:
    """A column by what its cells hold, or as categories whatever they hold."""
    name, cells = table.names[index], table.columns[index]
    if cells.dtype != object:
        return _numbers(name, cells, as_categories)
    if index in table.levels:
        return Column(name, np.where(cells == "", np.array(None), cells), True, order=table.levels[index])
    present = ~pd.Series(cells, dtype=object).isin(MISSING).to_numpy()
    codes, distinct = pd.factorize(cells)
    numbers = _parse_numbers(distinct, table.decimal)[codes]
    if not np.isnan(numbers[present]).any():
        if not as_categories:
            _require_known_decimal(table, name, cells)
        return _numbers(name, numbers, as_categories)

    def mostly(flags: Bool[np.ndarray, " distinct"]) -> bool:
        """Half of the rows, or half of the distinct values, so that a common stray word cannot outvote the numbers."""
        return max(flags[codes][present].mean(), flags[np.unique(codes[present])].mean()) >= 0.5

    if not as_categories:
        if mostly(_matches(_DATE, distinct)):
            return _dates(table, name, cells, present)
        if mostly(_matches(_NUMERAL, distinct) | ~np.isnan(_parse_numbers(distinct, table.decimal))):
            raise _not_a_number(table, name, cells, np.flatnonzero(present & np.isnan(numbers)))
    notes = _near_twins(name, cells[present])
    if "NA" in distinct and all(len(label) == 2 and label.isupper() for label in cells[present]):
        notes += (f"NA in {name!r} was taken for a missing value. If it is a code like the others, rename it.",)
    return Column(name, np.where(present, cells, np.array(None)), True, notes)


def quoted(name: str) -> str:
    """A column's name as a formula needs it."""
    return name if name.replace(".", "_").isidentifier() and name[0] != "." else f"`{name}`"


def _matches(pattern: re.Pattern[str], cells: np.ndarray) -> Bool[np.ndarray, " cell"]:
    return np.array([pattern.fullmatch(cell) is not None for cell in cells], dtype=bool)


def _parse_numbers(cells: np.ndarray, decimal: str | None) -> Float[np.ndarray, " cell"]:
    """NaN for what is not a number. Digits may be grouped in threes only once the user has named the decimal mark."""
    point, marks = re.escape(decimal or "."), _GROUP_MARKS[decimal] if decimal else ""
    whole = rf"(\d+|[1-9]\d{{0,2}}(?P<mark>[{marks}])\d{{3}}((?P=mark)\d{{3}})*)" if marks else r"\d+"
    valid = _matches(re.compile(rf"[-+−]?(({whole}({point}\d*)?|{point}\d+)(e[-+]?\d+)?|inf|infinity)", re.I), cells)
    plain = str.maketrans(f"−{decimal or '.'}", "-.", marks)
    numbers = np.full(len(cells), np.nan)
    numbers[valid] = [float(cell.translate(plain)) for cell in cells[valid]]
    return numbers


def _numbers(name: str, values: Float[np.ndarray, " row"], as_categories: bool) -> Column:
    if not as_categories:
        return Column(name, values, False)
    labels = [None if np.isnan(v) else int(v) if v.is_integer() else v for v in values.tolist()]
    return Column(name, np.array(labels, dtype=object), True)


def _require_known_decimal(table: Table, name: str, cells: np.ndarray) -> None:
    """Semicolons come from the countries where 1.234 is a thousand and more."""
    if table.sep == ";" and table.decimal is None:
        rows = np.flatnonzero(["." in cell for cell in cells])
        if len(rows) and _matches(_THOUSANDS, cells[rows]).all():
            raise DataError(
                f"{name!r} has {cells[rows[0]]!r} on {table.where(rows[0])}, where the point may mark decimals or "
                "thousands. Give --decimal . for the first, or --decimal , for the second."
            )


def _not_a_number(table: Table, name: str, cells: np.ndarray, rows: np.ndarray) -> DataError:
    found = f"{name!r} looks numeric, but has {excerpt(cells[rows[0]])} on {table.where(rows[0])}"
    found += f" and {len(rows) - 1:,} more such value(s)" * (len(rows) > 1)
    stray = cells[rows[:1]]
    options = [
        f"--decimal {mark} to read it as {value:.15g}"
        for mark in ",."
        if not np.isnan(value := _parse_numbers(stray, mark)[0])
    ]
    if options:
        return DataError(f"{found}. Give {', or '.join(options)}.")
    return DataError(
        f"{found}. Write a plain number there, or NA if it is missing. For categories, write C({quoted(name)})."
    )


def _dates(table: Table, name: str, cells: np.ndarray, present: Bool[np.ndarray, " row"]) -> Column:
    times = pd.to_datetime(np.where(_matches(_ISO_DATE, cells), cells, ""), format="ISO8601", utc=True, errors="coerce")
    days = ((times - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1)).to_numpy(dtype=float)
    for row in np.flatnonzero(present & np.isnan(days))[:1]:
        raise DataError(
            f"{name!r} looks like dates, but {excerpt(cells[row])} on {table.where(row)} is not a date in the form "
            f"YYYY-MM-DD. Write them so for a trend in time, or write C({quoted(name)}) for categories."
        )
    return Column(name, days, False, (f"{name!r} holds dates, which count as days since 1970-01-01.",), True)


def _near_twins(name: str, labels: np.ndarray) -> tuple[str, ...]:
    """A note on labels that may be one label typed in two ways. They stay apart, as AA and Aa must."""
    seen: dict[str, str] = {}
    for label in sorted(set(labels)):
        first = seen.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if first != label:
            return (f"{first!r} and {label!r} are separate levels of {name!r}. If they are one, spell them alike.",)
    return ()
