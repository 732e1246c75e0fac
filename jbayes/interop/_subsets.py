"""The fits of one formula to each subset of a table. They can be loaded without pandas or formulaic."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes._core.inputs import describe_indices, first_few, warn
from jbayes.errors import ConvergenceWarning, DataError, FitWarning
from jbayes.interop._by_row import ByRow, NewGroups, add_new_groups
from jbayes.interop._fitted import FormulaFit
from jbayes.interop._multilevel.prediction import NO_CATEGORIES
from jbayes.models import suggest

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GroupFits:
    """A fit for each label in the column ``by``. ``fits[label]`` is one, and ``notes`` names the subsets left out.

    Each table is one tidy frame, whose first column has the labels.
    """

    by: str
    fits: dict[Any, FormulaFit]
    notes: tuple[str, ...] = ()

    def __getitem__(self, label: Any) -> FormulaFit:
        if label not in self.fits:
            raise DataError(f"No subset has the label {label!r}. {suggest(str(label), list(map(str, self.fits))[:50])}")
        return self.fits[label]

    @property
    def converged(self) -> bool:
        """Whether every fit has. The summary says which."""
        return all(fit.converged for fit in self.fits.values())

    def summary(self) -> pd.DataFrame:
        """A row for each subset and parameter, with the columns of a fit's full summary and ``converged``."""
        return self._stacked(lambda fit: fit.summary(full=True).assign(converged=fit.converged))

    def group_effects(self, group: str | None = None) -> pd.DataFrame:
        return self._stacked(lambda fit: fit.group_effects(group))

    def marginal_effects(self, column: str | None = None) -> pd.DataFrame:
        """Each is averaged over its own subset's rows."""
        return self._stacked(lambda fit: fit.marginal_effects(column))

    def predict(self, data: Any = None, *, population: bool = False) -> SubsetPrediction:
        """Each row's prediction by the fit of its own label. The arguments are those of :meth:`FormulaFit.predict`."""
        from jbayes._tables import table_of

        if data is None:
            return self._at_own_rows(population)
        table = table_of(data)
        members = self._members(table)
        if not members:
            raise DataError(f"No row has a label in {self.by!r}, so none has a fit.")
        if (lacking := ~np.isin(np.arange(len(table)), np.concatenate([*members.values()]))).any():
            warn(f"Rows {describe_indices(lacking)} lack {self.by!r}. Their predictions are NaN.", FitWarning)
        parts = [(rows, self[k].predict(table.take(rows), population=population)) for k, rows in members.items()]
        return SubsetPrediction(table.row_labels, parts)

    def _at_own_rows(self, population: bool) -> SubsetPrediction:
        """In the order of the frame."""
        tables = {label: fit._table(None) for label, fit in self.fits.items()}
        positions = np.sort(np.concatenate([table.positions for table in tables.values()]))
        parts = [
            (np.searchsorted(positions, table.positions), self[label].predict(table, population=population))
            for label, table in tables.items()
        ]
        return SubsetPrediction(dataclasses.replace(next(iter(tables.values())), positions=positions).row_labels, parts)

    def _members(self, table: Any) -> dict[Any, np.ndarray]:
        """The rows of each label that the table has."""
        from jbayes._tables import read_like
        from jbayes.interop._design.new_rows import require_seen

        column = read_like(table, self.by, list(self.fits), next(iter(self.fits.values()))._encoding.exact_levels)
        known, members = np.flatnonzero(~column.missing), dict[Any, list[int]]()
        require_seen(self.by, column.values[known], list(self.fits), table, known)
        for row in known.tolist():
            members.setdefault(column.values[row], []).append(row)
        return {label: np.array(rows) for label, rows in members.items()}

    def _stacked(self, table_of: Callable[[FormulaFit], pd.DataFrame]) -> pd.DataFrame:
        import pandas as pd

        frames = [table_of(fit).reset_index(allow_duplicates=True) for fit in self.fits.values()]
        whole = pd.concat(frames, ignore_index=True)
        labels = [label for label, frame in zip(self.fits, frames, strict=True) for _ in range(len(frame))]
        whole.insert(0, self.by + "_" * (self.by in whole), labels)
        return whole

    def __repr__(self) -> str:
        first, failed = next(iter(self.fits.values())), [repr(k) for k, fit in self.fits.items() if not fit.converged]
        verdict = f"Not converged: {', '.join(failed[:10])}{', ...' * (len(failed) > 10)}." if failed else "Converged."
        return "\n".join([f"{first.formula}, in {len(self.fits):,} subsets by {self.by}. {verdict}", *self.notes])


def finished(by: str, fits: dict[Any, FormulaFit], notes: list[str]) -> GroupFits:
    """With a warning of the subsets that the ``notes`` leave out, and one of those that have not converged."""
    if notes:
        warn(" ".join(notes[:3]) + f" So are {len(notes) - 3:,} more: see notes." * (len(notes) > 3), FitWarning)
    if failed := [repr(label) for label, fit in fits.items() if not fit.converged]:
        warn(f"The fit has not converged where {by} is {first_few(failed)}.", ConvergenceWarning)
    return GroupFits(by, fits, tuple(notes))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SubsetPrediction(ByRow):
    """The predictions of several fits, each of some rows, with the figures of one."""

    _index: pd.Index
    _parts: list[tuple[np.ndarray, Any]]

    def _joined(self, figure: Callable[[Any], Any]) -> np.ndarray:
        values = [np.asarray(figure(prediction)) for _, prediction in self._parts]
        whole = np.full((len(self._index), *values[0].shape[1:]), np.nan)
        whole[np.concatenate([rows for rows, _ in self._parts])] = np.concatenate(values)
        return whole

    @property
    def mean(self) -> np.ndarray:
        return self._joined(lambda own: own.mean)

    @property
    def std(self) -> np.ndarray:
        return self._joined(lambda own: own.std)

    @property
    def latent_std(self) -> np.ndarray:
        return self._joined(lambda own: own.latent_std)

    @property
    def extrapolated(self) -> np.ndarray | None:
        if any(own.extrapolated is None for _, own in self._parts):
            return None
        return self._joined(lambda own: own.extrapolated) == 1

    @property
    def new_groups(self) -> NewGroups:
        found: NewGroups = {}
        for rows, own in self._parts:
            add_new_groups(found, own.new_groups, rows)
        return found

    @property
    def probabilities(self) -> pd.DataFrame:
        """For an ordinal or categorical response, a column for each category."""
        import pandas as pd

        if not hasattr(type(first := self._parts[0][1]), "probabilities"):
            raise DataError(NO_CATEGORIES)
        return pd.DataFrame(self._joined(lambda own: own.probabilities), self._index, first.probabilities.columns)

    def interval(self, level: float = 0.95, *, latent: bool = False) -> tuple[np.ndarray, np.ndarray]:
        ends = self._joined(lambda own: np.stack(own.interval(level, latent=latent), axis=-1))
        return ends[..., 0], ends[..., 1]

    def __repr__(self) -> str:
        return "\n".join([f"SubsetPrediction(rows={len(self._index):,}, subsets={len(self._parts):,})", *self.notes])
