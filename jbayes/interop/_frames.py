"""A pandas or Polars data frame as a table."""

from __future__ import annotations

import datetime
from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from jbayes.errors import DataError
from jbayes.interop._tables import Table, tidy


def table_of(data: Any) -> Table:
    """Rows are counted from 0, whatever the frame's index."""
    if isinstance(data, Table):
        return data
    try:
        frame = nw.from_native(pd.DataFrame(data) if isinstance(data, Mapping) else data, eager_only=True)
    except (TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise DataError(f"data must be a pandas or Polars frame, or a dict of equally long columns. {cause}") from None
    columns, levels = [], {}
    for index, name in enumerate(frame.columns):
        series = frame.get_column(name)
        if series.dtype.is_numeric():
            columns.append(np.array(series.cast(nw.Float64).to_numpy(), float))
            continue
        cells = np.fromiter(series.to_list(), object, len(series))
        cells[series.is_null().to_numpy()] = None
        if series.dtype in (nw.Categorical, nw.Enum):
            if series.dtype == nw.Enum:
                own = series.dtype.categories
            else:
                # Polars gives its plain categories no order.
                ordered = frame.implementation.is_pandas_like()
                own = series.to_native().cat.categories if ordered else sorted(set(cells) - {None})
            levels[index] = tuple(dict.fromkeys(map(_text, own)))
        columns.append(np.array([_text(cell) for cell in cells], object))
    return Table([tidy(str(name)) for name in frame.columns], columns, np.arange(len(frame)), levels=levels)


def _text(cell: Any) -> str:
    return "" if cell is None else cell.isoformat() if isinstance(cell, datetime.date) else tidy(str(cell))
