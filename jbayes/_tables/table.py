"""A table of named columns, whatever it was read from."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jbayes._tables.layout import excerpt, tidy
from jbayes.errors import DataError
from jbayes.models import suggest

if TYPE_CHECKING:
    from jaxtyping import Int


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """A file's columns. Each is text, with "" for an empty cell, or floats if the file itself says so.

    ``positions`` gives each row's line in a text file, or its number in Parquet, and ``unit`` says which. ``sep`` and
    ``decimal`` are None where the file has no separator, or the user has not named the decimal mark. ``levels`` holds
    those of each column that a data frame declares as categories. ``notes`` say how the file was read.

    The rest is by a column's index too: the days in each row of ``durations``, the columns that were stored as
    ``float32``, those that a workbook shows as ``percentages``, those whose labels a frame holds as ``strings``, and
    those whose levels it calls ``ordered``. ``index`` is that of a whole pandas frame, which ``positions`` pick from.
    """

    names: list[str]
    columns: list[np.ndarray]
    positions: Int[np.ndarray, " row"]
    unit: str = "row"
    sep: str | None = None
    decimal: str | None = None
    levels: dict[int, tuple[Any, ...]] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()
    durations: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    float32: frozenset[int] = frozenset()
    percentages: frozenset[int] = frozenset()
    strings: frozenset[int] = frozenset()
    ordered: frozenset[int] = frozenset()
    index: Any = None

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, rows: Any) -> Table:
        """These rows, which keep their positions."""
        columns, durations = (
            [cells[rows] for cells in self.columns],
            {k: own[rows] for k, own in self.durations.items()},
        )
        return dataclasses.replace(self, columns=columns, positions=self.positions[rows], durations=durations)

    @property
    def row_labels(self) -> pd.Index:
        """What the frame's index has for these rows, or else their positions."""
        return pd.Index(self.positions) if self.index is None else self.index[self.positions]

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
        if len(self.names) == 1 and self.unit == "line":
            return (
                f"The file reads as the one column {excerpt(self.names[0])}. If it has more, give --skip for lines "
                "above the header or --sep for the separator, and check that its quotation marks pair up."
            )
        known = [known for known in self.names if known]
        longer = [other for other in known if _words(other).startswith(_words(name)) and not other.isidentifier()]
        if longer:
            return f"Did you mean `{longer[0]}`? A name with spaces or signs needs those backticks."
        return suggest(name, known)


def _words(name: str) -> str:
    return name.casefold().replace("_", " ")
