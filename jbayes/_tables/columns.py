"""Deciding whether a column holds numbers, dates, durations or categories, and refusing one that is in between."""

from __future__ import annotations

import dataclasses
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jbayes._tables.dates import are_durations, as_date, date_readings, looks_like_date, parse_durations
from jbayes._tables.layout import MISSING, excerpt
from jbayes._tables.numbers import (
    CURRENCY,
    EXACT_BELOW,
    as_label,
    fitting_marks,
    parse_labels,
    parse_numbers,
    split_sign,
    without_sign,
)
from jbayes._tables.table import Table
from jbayes.errors import DataError

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

_BOOLEANS = {"false": 0, "true": 1}
# Labels that some people use for a missing value, and others for a level.
_DOUBTFUL = ("Na", "Nan", "-", "--", "–", "—", "?", ".", "..")
# What a reader takes for a number: with a currency, a bound, brackets, a trailing sign or a unit.
_NUMERAL = re.compile(rf"[-+−(<>~{CURRENCY} ]*\d[\d.,'’ ]*([-)%{CURRENCY}]|(?<= )[^\d ]{{1,4}})?")
_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2}\.\d{3}")
# Spreadsheets separate fields by these in the countries that write a decimal comma.
_CONTINENTAL = (";", "\t")
# The rows of each other column that are asked which decimal mark the file uses.
_SAMPLED_ROWS = 1000
# A column with up to this many distinct values may well hold classes.
_FEW_CLASSES = 20
_PERCENT, _FRACTIONS = "numbers in %", "fractions"


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """Floats, or the labels of categories, with NaN or None where missing. ``order`` is that of declared levels.

    ``kind`` says what the floats are: ``"numbers"``, ``"dates"``, ``"durations"``, numbers that had a sign, such as
    ``"numbers in %"``, or the ``"fractions"`` that a workbook shows as percentages.
    """

    name: str
    values: np.ndarray
    is_categorical: bool
    notes: tuple[str, ...] = ()
    kind: str = "numbers"
    order: tuple[Any, ...] = ()

    @property
    def missing(self) -> Bool[np.ndarray, " row"]:
        return pd.isna(self.values)

    def levels(self, rows: Bool[np.ndarray, " row"]) -> list[Any]:
        """Those that occur in these rows: sorted unless declared, whatever the order of the rows."""
        found = set(self.values[rows])
        return [level for level in self.order if level in found] or sorted(found)

    def series(self, rows: Bool[np.ndarray, " row"], levels: Sequence[Any] | None = None) -> pd.Series:
        """A category has the given ``levels``, or else those of these rows."""
        values = self.values[rows]
        if not self.is_categorical:
            return pd.Series(values)
        index = level_index(self.levels(rows) if levels is None else levels)
        return pd.Series(pd.Categorical(pd.Series(values, dtype=object), index))


def level_index(levels: Sequence[Any]) -> pd.Index:
    """Left to itself, pandas rounds long whole numbers that are among fractions."""
    long = any(isinstance(level, int) and abs(level) >= EXACT_BELOW for level in levels)
    return pd.Index(list(levels), dtype=object if long else None)


def as_numbers(values: Any) -> Any:
    """A series of the categories True and False as 1 and 0, and anything else as it is."""
    if isinstance(getattr(values, "dtype", None), pd.CategoricalDtype):
        numbers = [_BOOLEANS.get(str(level).lower()) for level in values.cat.categories]
        if None not in numbers:
            return pd.Series(np.array([*numbers, np.nan], float)[values.cat.codes], values.index)
    return values


def quoted(name: str) -> str:
    """A column's name as a formula needs it."""
    return name if name.replace(".", "_").isidentifier() and name[0] != "." else f"`{name}`"


def read_column(table: Table, index: int, as_categories: bool = False) -> Column:
    """A column by what its cells hold, or as categories whatever they hold."""
    name, cells = table.names[index], table.columns[index]
    if cells.dtype != object:
        return Column(name, _number_labels(table, index) if as_categories else cells, as_categories)
    if index in table.levels:
        return Column(name, np.where(cells == "", np.array(None), cells), True, order=table.levels[index])
    text = _Text(table, index)
    if as_categories:
        return text.numbered_categories() or text.categories()
    if index in table.durations:
        return _durations(name, table.durations[index])
    if column := text.numbers() or text.times():
        return column
    text.require_words()
    return text.categories()


def read_labels(table: Table, index: int) -> Column:
    """The labels of groups or categories, as the user wrote them: a frame's text stays text, and 1.1 is not 1.10."""
    column = read_column(table, index, as_categories=True)
    if index in table.levels:
        numbers = parse_labels(np.array(column.order, object), None)
        if index in table.strings or pd.isna(numbers).any():
            return column
        values = np.array(list(map(dict(zip(column.order, numbers, strict=True)).get, column.values)), object)
        return dataclasses.replace(column, values=values, order=tuple(numbers))
    if table.columns[index].dtype != object:
        return column
    text = _Text(table, index)
    merged = len(set(column.values) - {None}) < len(text.distinct)
    return text.categories() if merged or index in table.strings else column


def read_like(table: Table, name: str, kind: str | Sequence[Any], exact_levels: bool = True) -> Column:
    """A column as it was when a model was fitted: of a ``Column.kind``, or categories with these levels.

    Without ``exact_levels``, the fit's whole-number levels were rounded to float64.
    """
    index = table.find(name)
    if not isinstance(kind, str):
        return Column(name, _match_levels(table, index, kind, exact_levels), True)
    if kind == "durations" and table.columns[index].dtype == object and index not in table.durations:
        text = _Text(table, index)
        if not np.isnan(days := parse_durations(text.distinct)).any():
            return Column(name, text.spread(days), False, kind=kind)
    column = read_column(dataclasses.replace(table, levels={}), index)
    if column.is_categorical:
        numbers = as_numbers(pd.Series(column.values, dtype="category"))
        column = Column(name, numbers.to_numpy(), False) if numbers.dtype == float else column
    kinds = {kind, column.kind}
    if kinds == {_PERCENT, _FRACTIONS}:
        return Column(name, column.values * (100 if kind == _PERCENT else 0.01), False, kind=kind)
    agrees = len(kinds) == 1 or ("numbers" in kinds and kinds.isdisjoint(("dates", "durations")))
    if column.is_categorical or not (agrees or column.missing.all()):
        row = int(np.argmin(column.missing))
        cell = excerpt(str(table.columns[index][row]))
        raise DataError(f"{name!r} held {kind} when the model was fitted, but has {cell} on {table.where(row)}.")
    return dataclasses.replace(column, notes=()) if kind in ("dates", "durations") else column


class _Text:
    """A column of text. The work is done on ``distinct``, each value that is present, once."""

    def __init__(self, table: Table, index: int) -> None:
        self.table, self.index, self.name, self.cells = table, index, table.names[index], table.columns[index]
        found = set(self.cells)
        others = found.difference(MISSING)
        # Among codes such as eu and us, na is one more.
        codes = bool(others) and all(len(label) == 2 and label.isalpha() and label.islower() for label in others)
        self.marks = found - others - ({"na"} if codes else set())
        absent = pd.Series(self.cells, dtype=object).isin(self.marks)
        self.codes, self.distinct = pd.factorize(np.where(absent, np.array(None), self.cells))

    def spread(self, values: np.ndarray) -> np.ndarray:
        """From one for each distinct value to one for each row."""
        return np.append(values, np.array([None], values.dtype))[self.codes]

    def cite(self, flags: Bool[np.ndarray, " distinct"]) -> str:
        """The first cell that is flagged, and its place."""
        row = int(np.argmax(self.codes == np.argmax(flags)))
        return f"{excerpt(self.cells[row])} on {self.table.where(row)}"

    def mostly(self, test: Callable[[str], Any]) -> bool:
        """Half of the rows, or half of the distinct values, so that a common stray word cannot outvote the numbers."""
        flags = np.array([bool(test(cell)) for cell in self.distinct])
        return max(flags[self.codes[self.codes >= 0]].mean(), flags.mean()) >= 0.5

    def decimal_marks(self, bare: np.ndarray) -> list[str]:
        """The marks that make numbers of all the cells: none, one, or two that give different numbers.

        Where the column leaves that open, as 1.234 does, the file's other columns may settle it.
        """
        table, marks = self.table, fitting_marks(bare)
        if table.decimal is not None:
            return [mark for mark in marks if mark == table.decimal]
        if table.sep is None and any(map(_THOUSANDS.fullmatch, bare)):
            # Outside a text file, 1.234 may be a number that was stored as one.
            return [mark for mark in marks if mark == "."]
        if len(marks) < 2 or not any("." in cell or "," in cell for cell in bare):
            return marks[:1]
        shown = set() if table.sep is None else {_shown_mark(cells) for cells in table.columns} - {None}
        if shown != {","} and table.sep != ";" and not any("," in cell for cell in bare):
            return ["."]
        if table.sep == ";" and not shown and all("," in cell for cell in bare):
            return [","]
        settled = shown == {"."} or (shown == {","} and table.sep != ",")
        return [mark for mark in marks if mark in shown or not settled]

    def numbers(self) -> Column | None:
        bare, sign = without_sign(self.distinct)
        if not (marks := self.decimal_marks(bare)):
            return None
        values = parse_numbers(bare, marks[0])
        if len(marks) > 1:
            other = parse_numbers(bare, marks[1])
            k = np.argmax(differ := values != other)
            raise DataError(
                f"{self.name!r} has {self.cite(differ)}, where the mark may be for decimals or for thousands. Give "
                f"--decimal , to read it as {other[k]:.15g}, or --decimal . to read it as {values[k]:.15g}."
            )
        kind, notes = "numbers", self._guessed(bare, values, marks[0])
        if sign:
            kind = f"numbers in {sign}"
            notes += (f"{self.name!r} is read without its {sign} signs: {self.distinct[0]!r} is {values[0]:.15g}.",)
        elif self.index in self.table.percentages:
            kind = _FRACTIONS
            notes += (f"{self.name!r} is shown in percent, and read as it is stored: 50% is 0.5.",)
        if len(long := bare[np.abs(values) >= EXACT_BELOW]) > 1:
            labels = set(parse_labels(long, marks[0]))
            if len(set(map(float, labels))) < len(labels):
                remedy = f"If they are labels, write C({quoted(self.name)}). Otherwise subtract a constant from them."
                notes += (f"The values of {self.name!r} have more digits than a number holds. {remedy}",)
        return Column(self.name, self.spread(values), False, notes, kind)

    def _guessed(self, bare: np.ndarray, values: np.ndarray, mark: str) -> tuple[str, ...]:
        """A note on a value that would be another number, or no number in this kind of file, under the other mark."""
        if self.table.decimal is not None or (mark == "." and not any("," in cell for cell in bare)):
            return ()
        other = parse_numbers(bare, "," if mark == "." else ".")
        flags = ~np.isnan(other) & (other != values)
        if mark == "," and self.table.sep in _CONTINENTAL:
            # A decimal comma is expected there, unless no value shows that it is one.
            flags &= np.array(["." in cell for cell in bare]) | flags.all()
        elif mark == ",":
            flags = np.array(["," in cell for cell in bare])
        read = f"{self.cite(flags)} is read as {values[np.argmax(flags)]:.15g}"
        return (f"In {self.name!r}, {read}, with {mark!r} as the decimal mark.",) * bool(flags.any())

    def times(self) -> Column | None:
        """Dates or durations. A column that is mostly dates must be so throughout."""
        if self.mostly(looks_like_date):
            return self._dates()
        if are_durations(self.distinct):
            return _durations(self.name, self.spread(parse_durations(self.distinct)))
        return None

    def _dates(self) -> Column:
        days, *others = date_readings(self.distinct)
        remedy = f"Write them so for a trend in time, or write C({quoted(self.name)}) for categories."
        flags, cause = np.isnan(days), ""
        if others and not flags.any():
            k = np.argmax(flags := days != others[0])
            cause = f", and may be {as_date(days[k])} or {as_date(others[0][k])}"
        if flags.any():
            raise DataError(
                f"{self.name!r} looks like dates, but {self.cite(flags)} is not a date in the form YYYY-MM-DD{cause}. "
                + remedy
            )
        note = f"{self.name!r} holds dates, which count as days since 1970-01-01."
        if not re.search(r"\d{4}", self.distinct[0]):
            note += f" {self.distinct[0]!r} is {as_date(days[0])}."
        return Column(self.name, self.spread(days), False, (note,), "dates")

    def numbered_categories(self) -> Column | None:
        """Levels that are numbers, so that they sort as numbers, and 2 and 2.0 are one."""
        marks = self.decimal_marks(self.distinct)
        # In a file of commas, 1,2 is more often a list than a number.
        mark = marks[0] if len(marks) == 1 and self.table.sep in _CONTINENTAL else self.table.decimal
        if pd.isna(labels := parse_labels(self.distinct, mark)).any():
            return None
        notes: tuple[str, ...] = ()
        if (repeated := pd.Series(labels, dtype=object).duplicated().to_numpy()).any():
            first, second = self.distinct[labels == labels[np.argmax(repeated)]][:2]
            notes = (f"{first!r} and {second!r} are one level of {self.name!r}, as they are the same number.",)
        return Column(self.name, self.spread(labels), True, notes)

    def categories(self) -> Column:
        name, labels = self.name, set(self.distinct)
        notes = _near_twins(name, labels)
        if "NA" in self.marks and all(len(label) == 2 and label.isupper() for label in labels):
            notes += (f"NA in {name!r} was taken for a missing value. If it is a code like the others, rename it.",)
        if "na" in self.marks:
            notes += (f"'na' in {name!r} was taken for a missing value. If it is a level, rename it.",)
        for label in sorted(labels.intersection(("na", *_DOUBTFUL)) - ({"-"} if "+" in labels else set())):
            notes += (f"{label!r} is a level of {name!r}. If it marks a missing value, write NA or nothing there.",)
        return Column(name, self.spread(self.distinct), True, notes)

    def require_words(self) -> None:
        """Refuse a column that is mostly numbers, at the first value that its most likely reading fails on."""
        if not self.mostly(lambda cell: _NUMERAL.fullmatch(cell) or fitting_marks(np.array([split_sign(cell)[0]]))):
            return
        bare, signs = (np.array(part, object) for part in zip(*map(split_sign, self.distinct), strict=True))
        marks = [self.table.decimal] if self.table.decimal else [".", ","]
        unread = min((np.isnan(parse_numbers(bare, mark)) for mark in marks), key=np.count_nonzero)
        others = fitting_marks(stray := bare[[np.argmax(unread)]])
        if not unread.any():
            unread = signs != pd.Series(signs).mode()[0]
            remedy = "Give all its values the same currency or percent sign, or none."
        elif others and self.table.decimal:
            remedy = f"Give --decimal {others[0]} to read it as {parse_numbers(stray, others[0])[0]:.15g}."
        elif others:
            remedy = "Write all its values with the same decimal mark."
        elif self.table.sep and unread[0] and self.codes[0] == 0:
            remedy = "Write a plain number there, or NA if it is missing, or delete that line if it holds no data."
        else:
            remedy = "Write a plain number there, or NA if it is missing."
        found = f"{self.name!r} looks numeric, but has {self.cite(unread)}"
        more = np.count_nonzero(unread[self.codes[self.codes >= 0]]) - 1
        found += f" and {more:,} more such value(s)" * bool(more)
        categories = f"C({quoted(self.name)})"
        # A typing mistake is rare, while a class such as 3+ is one of a few values that each recur.
        recurs = np.bincount(self.codes[self.codes >= 0])[unread].max() > 1
        if recurs and not others and len(self.distinct) <= _FEW_CLASSES:
            otherwise = f"If it holds numbers, {remedy[0].lower()}{remedy[1:]}"
            raise DataError(f"For categories, write {categories}. The column {found}. {otherwise}")
        raise DataError(f"{found}. {remedy} For categories, write {categories}.")


def _shown_mark(cells: np.ndarray) -> str | None:
    """The decimal mark of a column of numbers that fits only one."""
    sample = np.array([cell for cell in dict.fromkeys(cells[:_SAMPLED_ROWS]) if cell not in MISSING], object)
    marks = fitting_marks(without_sign(sample)[0])
    return marks[0] if len(marks) == 1 else None


def _durations(name: str, days: Float[np.ndarray, " row"]) -> Column:
    return Column(name, days, False, (f"{name!r} holds durations, which count in days.",), "durations")


def _number_labels(table: Table, index: int) -> np.ndarray:
    """A float32 level is the number that it prints as: 0.1, and not 0.10000000149."""
    codes, distinct = pd.factorize(table.columns[index])
    if index in table.float32:
        distinct = np.where(distinct == np.round(distinct), distinct, distinct.astype("f4").astype(str).astype(float))
    return np.array([*map(as_label, distinct.tolist()), None], object)[codes]


def _match_levels(table: Table, index: int, levels: Sequence[Any], exact: bool) -> np.ndarray:
    """Each row's level: the one spelled as its cell is, or else the one of the same value. An unseen one stays."""
    cells, by_text = table.columns[index], {str(level): level for level in levels}
    if cells.dtype == object:
        (codes, distinct), text = pd.factorize(cells), _Text(table, index)
        bare = without_sign(text.distinct)[0]
        marks = text.decimal_marks(bare)
        numbers = _values(bare, marks[0] if len(marks) == 1 else table.decimal)
        values = dict(zip(text.distinct, numbers, strict=True))
    else:
        codes, distinct = pd.factorize(np.array([as_label(number) for number in cells.tolist()], object))
        values = {number: number for number in distinct}
    own = _values(np.array(levels, object), None) if isinstance(levels[0], str) else list(levels)
    by_value = {} if None in own or len(set(own)) < len(own) else dict(zip(own, levels, strict=True))

    def level_of(cell: Any) -> Any:
        value = values.get(cell)
        if isinstance(value, int) and not exact and value not in by_value:
            value = int(float(value))
        # A file of decimal commas may hold 1.200 for the level 1200.
        if value in by_value and not isinstance(levels[0], str):
            return by_value[value]
        if str(cell) in by_text or value in by_value:
            return by_text.get(str(cell), by_value.get(value))
        near = [level for number, level in by_value.items() if _same_in_float32(number, value)]
        return near[0] if len(near) == 1 else None if cell in MISSING else cell

    return np.array([*map(level_of, distinct), None], object)[codes]


def _values(cells: np.ndarray, decimal: str | None) -> list[Any]:
    """The number that each cell stands for, if any. True is 1."""
    return [_BOOLEANS.get(cell.lower(), label) for cell, label in zip(cells, parse_labels(cells, decimal), strict=True)]


def _same_in_float32(first: Any, second: Any) -> bool:
    """Whether one fraction is the other in single precision, as that is stored or as it prints."""
    if not (isinstance(first, float) and isinstance(second, float)) or np.float32(first) != np.float32(second):
        return False
    return not {first, second}.isdisjoint((float(np.float32(first)), float(str(np.float32(first)))))


def _near_twins(name: str, labels: set[str]) -> tuple[str, ...]:
    """A note on labels that may be one label typed in two ways. They stay apart, as AA and Aa must."""
    seen: dict[str, str] = {}
    for label in sorted(labels):
        first = seen.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
        if first != label:
            return (f"{first!r} and {label!r} are separate levels of {name!r}. If they are one, spell them alike.",)
    return ()
