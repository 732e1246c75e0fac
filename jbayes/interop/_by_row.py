"""What every prediction from a formula says of its rows. It can be loaded without pandas or formulaic."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes._core.inputs import first_few
from jbayes._core.records import format_table
from jbayes.errors import DataError

if TYPE_CHECKING:
    import pandas as pd
    from jaxtyping import Bool, Int

# For each group of a formula, the positions of the rows that have each label that the fit has not seen.
NewGroups = dict[str, dict[Any, list[int]]]
SHOWN_ROWS = 10


class ByRow:
    """The frame and the notes of a prediction that has ``extrapolated``, ``new_groups`` and its rows' ``_index``."""

    def summary(self: Any, level: float = 0.95, *, latent: bool = False) -> pd.DataFrame:
        """The ``mean``, the ``sd``, the interval from ``lower`` to ``upper``, and ``extrapolated``, for each row.

        It has the index of the frame that was given, unless it was saved since. If the prediction has group effects,
        ``new_group`` says which rows have a label that the fit has not seen.
        """
        import pandas as pd

        if (mean := self.mean).ndim > 1:
            raise DataError("A categorical response has no one mean for a row. Read probabilities.")
        lower, upper = self.interval(level, latent=latent)
        columns = dict(mean=mean, sd=self.latent_std if latent else self.std, lower=lower, upper=upper)
        if self.extrapolated is not None:
            columns["extrapolated"] = self.extrapolated
        if self.new_groups:
            columns["new_group"] = in_new_groups(self.new_groups, len(mean))
        return pd.DataFrame(columns, self._index)

    @property
    def notes(self: Any) -> tuple[str, ...]:
        """Which labels are new, and how many rows are extrapolated."""
        notes = new_group_notes(self.new_groups, self._where)
        if self.extrapolated is not None and len(rows := np.flatnonzero(self.extrapolated)):
            notes.append(f"{len(rows):,} row(s) lie outside the fitted range. The first is {self._where(rows[0])}.")
        return tuple(notes)

    def _where(self: Any, row: int) -> str:
        return f"row {row if self._index is None else self._index[row]}"

    def _printed(self: Any, header: Sequence[str], columns: Iterable[np.ndarray], count: int) -> str:
        """The first of ``count`` rows, and the notes."""
        rows = zip(range(count) if self._index is None else map(str, self._index), *columns, strict=False)
        table = format_table(["row", *header], itertools.islice(rows, SHOWN_ROWS))
        return "\n".join([table, *[f"... and {count - SHOWN_ROWS} more rows"] * (count > SHOWN_ROWS), *self.notes])


def add_new_groups(whole: NewGroups, part: NewGroups, rows: Int[np.ndarray, " part"]) -> None:
    """``part`` is of these ``rows`` of the whole."""
    for name, labels in part.items():
        own = whole.setdefault(name, {})
        own |= {label: sorted(own.get(label, []) + rows[at].tolist()) for label, at in labels.items()}


def in_new_groups(groups: NewGroups, count: int) -> Bool[np.ndarray, " row"]:
    return np.isin(np.arange(count), [row for labels in groups.values() for rows in labels.values() for row in rows])


def new_group_notes(groups: NewGroups, where: Callable[[int], str]) -> list[str]:
    notes = []
    for name, labels in groups.items():
        shown = first_few([f"{label!r:.60} on {where(rows[0])}" for label, rows in labels.items()])
        notes += [f"These labels of {name} are new, and drawn from the population: {shown}."] * bool(labels)
    return notes
