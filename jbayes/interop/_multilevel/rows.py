"""A table's rows as a posterior's effects read them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jbayes._tables import Column, Table, read_like
from jbayes.errors import DataError
from jbayes.interop._by_row import NewGroups
from jbayes.interop._design.new_rows import NewRows, inputs_of
from jbayes.interop._encoding import Encoding
from jbayes.interop._multilevel.posterior import Points, Posterior


@dataclasses.dataclass(frozen=True, eq=False)
class Observations:
    """The rows that count in a fit. ``y`` has numbers, or the positions of categories."""

    table: Table
    y: np.ndarray
    weights: np.ndarray | None


class Reader:
    """The ``points`` of a table. ``change`` may replace each column that the terms read, but not those of groups.

    ``dropped`` has, by reason, the rows that lack an input. ``beyond_range`` and ``numbers`` are those of
    :class:`NewRows`. ``unseen`` has, for each group, the label of each row that the fit has no effects for.
    """

    def __init__(
        self, posterior: Posterior, table: Table, change: Callable[[Column], Column] | None = None, trials: bool = True
    ) -> None:
        self.table, self.change = table, change
        self.dropped: dict[str, np.ndarray] = {}
        self.notes: list[str] = []
        self.beyond_range: np.ndarray | None = None
        self.numbers: dict[str, np.ndarray] = {}
        self.unseen: dict[str, dict[int, Any]] = {}
        inputs = tuple(tuple(map(np.nan_to_num, effect.inputs(self))) for effect in posterior.effects)
        counts = self._trials(posterior.trials if trials else None)
        lacking = np.isin(np.arange(len(table)), np.concatenate([np.zeros(0, int), *self.dropped.values()]))
        self.points = Points(inputs, counts, lacking)

    @property
    def new_groups(self) -> NewGroups:
        """Among the rows that get a prediction."""
        found: NewGroups = {name: {} for name in self.unseen}
        for name, labels in self.unseen.items():
            for row in (row for row in labels if not self.points.lacking[row]):
                found[name].setdefault(labels[row], []).append(row)
        return found

    def design(self, encoding: Encoding) -> np.ndarray:
        rows = NewRows(encoding, self.table, self.change)
        self.dropped |= rows.dropped
        self.notes += rows.notes
        self.numbers |= rows.numbers
        if rows.beyond_range is not None:
            self.flag(rows.beyond_range)
        return rows.design

    def labels(self, name: str, levels: Sequence[Any]) -> np.ndarray:
        column = read_like(self.table, name, levels)
        if column.missing.any():
            self.dropped[f"{name} is missing"] = np.flatnonzero(column.missing)
        return column.values

    def flag(self, flags: np.ndarray) -> None:
        self.beyond_range = flags if self.beyond_range is None else self.beyond_range | flags

    def _trials(self, encoding: Encoding | int | None) -> np.ndarray:
        """One trial, unless the formula has their number or the table has the columns that count them."""
        if isinstance(encoding, int):
            return np.full(len(self.table), encoding)
        names = {name.casefold() for name in self.table.names}
        if encoding is None or names.isdisjoint(name.casefold() for name in inputs_of(encoding).values()):
            return np.ones(len(self.table), int)
        counts = np.nan_to_num(self.design(encoding)[:, 0], nan=1)
        if (bad := (counts < 0) | (counts != np.round(counts))).any():
            row = int(np.argmax(bad))
            raise DataError(f"There are {counts[row]:g} trials on {self.table.where(row)}. Give a whole number from 0.")
        return counts.astype(int)
