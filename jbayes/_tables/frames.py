"""A pandas or Polars data frame as a table."""

from __future__ import annotations

import datetime
from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from jbayes._tables.layout import tidy
from jbayes._tables.numbers import EXACT_BELOW
from jbayes._tables.table import Table
from jbayes.errors import DataError


def table_of(data: Any) -> Table:
    """Rows are counted from 0, whatever the frame's index."""
    if isinstance(data, Table):
        return data
    try:
        if isinstance(data, Mapping):
            data = pd.DataFrame({name: _with_all_digits(column) for name, column in data.items()})
        frame = nw.from_native(data, eager_only=True)
    except (TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise DataError(f"data must be a pandas or Polars frame, or a dict of equally long columns. {cause}") from None
    columns, levels, durations, float32, strings, ordered = [], {}, {}, set(), set(), set()
    for index, name in enumerate(frame.columns):
        series = frame.get_column(name)
        if series.dtype.is_numeric():
            numbers = np.array(series.cast(nw.Float64).to_numpy(), float)
            # Whole numbers that a float would round are kept as text.
            if series.dtype.is_float() or not (np.abs(numbers) >= EXACT_BELOW).any():
                columns.append(numbers)
                float32 |= {index} if series.dtype == nw.Float32 else set()
                continue
        cells = np.fromiter(series.to_list(), object, len(series))
        cells[absent := series.is_null().to_numpy()] = None
        strings |= {index} if all(isinstance(cell, str) for cell in cells[~absent]) else set()
        if series.dtype in (nw.Categorical, nw.Enum):
            ordered |= {index} if nw.is_ordered_categorical(series) and not _is_plain_polars(series) else set()
            if series.dtype == nw.Enum:
                own = series.dtype.categories
            else:
                own = sorted(set(cells) - {None}) if _is_plain_polars(series) else series.to_native().cat.categories
            levels[index] = tuple(dict.fromkeys(map(_text, own)))
        elif not absent.all() and all(isinstance(cell, datetime.timedelta | np.timedelta64) for cell in cells[~absent]):
            # Polars lists its durations in whole microseconds.
            spans = series.to_numpy() if frame.implementation.is_polars() else cells
            durations[index] = np.array(pd.to_timedelta(spans) / pd.Timedelta(days=1), float)
        columns.append(np.array([_text(cell) for cell in cells], object))
    names = [tidy(str(name)) for name in frame.columns]
    kinds: Any = {"float32": frozenset(float32), "strings": frozenset(strings), "ordered": frozenset(ordered)}
    kinds["index"] = data.index if isinstance(data, pd.DataFrame) else None
    return Table(names, columns, np.arange(len(frame)), levels=levels, durations=durations, **kinds)


def _is_plain_polars(series: Any) -> bool:
    """Polars gives its plain categories no order."""
    return series.dtype == nw.Categorical and not series.implementation.is_pandas_like()


def _with_all_digits(column: Any) -> Any:
    """pandas makes floats of a list of whole numbers that has a gap, and of such a Polars series."""
    if nw.dependencies.is_polars_series(column) and column.dtype.is_integer():
        column = column.to_list()
    if not isinstance(column, list | tuple):
        return column
    long = any(isinstance(x, int | np.int64 | np.uint64) and abs(int(x)) >= EXACT_BELOW for x in column)
    return np.array(column, object) if long else column


def _text(cell: Any) -> str:
    return "" if cell is None else cell.isoformat() if isinstance(cell, datetime.date) else tidy(str(cell))
