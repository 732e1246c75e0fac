"""The work of ``jbayes predict``."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from jbayes import storage
from jbayes._tables import Table
from jbayes.cli._entries import DISTRUST, noting
from jbayes.errors import DataError
from jbayes.interop import FormulaFit, GroupFits
from jbayes.interop.formula import (
    NewGroups,
    NewRows,
    ResponsePrediction,
    add_new_groups,
    in_new_groups,
    new_group_notes,
)
from jbayes.results import warn_if_far

FIGURES = ("mean", "sd", "lower", "upper", "curve_sd")
# A prediction holds a row for each draw, so rows are taken so many at a time.
_MOST_ROWS = 2048


def load_fits(path: Path) -> FormulaFit | GroupFits:
    found = storage.load(path)
    if not isinstance(found, FormulaFit | GroupFits):
        raise DataError(f"{path} holds a {type(found).__name__}, not a fit from a formula. Use jbayes fit --save.")
    return found


def first_fit(saved: FormulaFit | GroupFits) -> FormulaFit:
    """All groups were fitted to one table and one response."""
    return next(iter(saved.fits.values())) if isinstance(saved, GroupFits) else saved


def figures_at(result: Any, x: np.ndarray, level: float) -> np.ndarray:
    """The ``FIGURES`` for each row of a design. Rows are padded to a power of 16, so that little is compiled."""
    found = np.empty((len(x), len(FIGURES)))
    for start in range(0, len(x), _MOST_ROWS):
        count = min(len(x) - start, _MOST_ROWS)
        length = min(16 << (count.bit_length() - 1) // 4 * 4, _MOST_ROWS)
        prediction = result.predict(x[start + np.arange(length) % count])
        columns = prediction.mean, prediction.std, *prediction.interval(level), prediction.latent_std
        found[start : start + count] = np.transpose(columns)[:count]
    return found


def predictions(saved: FormulaFit | GroupFits, table: Table, level: float, population: bool) -> dict[str, Any]:
    """In the layout of ``--json``."""
    fits: dict[Any, FormulaFit] = saved.fits if isinstance(saved, GroupFits) else {None: saved}
    members, trustworthy = {None: np.arange(len(table))}, True
    categories = () if first_fit(saved)._is_regression else first_fit(saved).result.levels
    found = _Figures(table, level, categories, population)
    if isinstance(saved, GroupFits):
        members = saved._members(table)
        labelled = np.concatenate([np.zeros(0, int), *members.values()])
        found.drop({f"{saved.by} is missing": np.setdiff1d(np.arange(len(table)), labelled)})
    notes = []
    for label, rows in members.items():
        fit = fits[label]
        (found.of_regression if fit._is_regression else found.of_model)(fit, rows)
        if not fit.result.converged or any(note.startswith(DISTRUST) for note in fit.notes):
            trustworthy = False
            notes.append(f"The fit{'' if label is None else f' of {label}'} is not reliable. {' '.join(fit.notes)}")
    notes = [*table.notes, *found.notes, *notes, *_lacking(table, found.dropped)]
    notes += new_group_notes(found.new_groups, table.where)
    with noting(notes):
        warn_if_far(found.far)
    head = {"schema": 1, "response": first_fit(saved).response, "level": level, "unit": table.unit}
    return head | {"trustworthy": trustworthy, "predictions": found.entries(), "notes": list(dict.fromkeys(notes))}


class _Figures:
    """The ``FIGURES`` of a table's rows, and the probabilities of any ``categories``, as fits fill them in."""

    def __init__(self, table: Table, level: float, categories: tuple[Any, ...], population: bool) -> None:
        self.table, self.level, self.categories = table, level, list(map(str, categories))
        self.figures, self.shares = (np.full((len(table), len(own)), np.nan) for own in (FIGURES, categories))
        self.extrapolated, self.far = np.full(len(table), None), np.zeros(len(table), bool)
        self.population, self.new_groups = population, NewGroups()
        self.notes, self.dropped, self._designs = list[str](), dict[str, np.ndarray](), dict[str, NewRows]()

    def drop(self, dropped: dict[str, np.ndarray]) -> None:
        for reason, rows in dropped.items():
            self.dropped[reason] = np.union1d(self.dropped.get(reason, rows), rows)

    def of_regression(self, fit: FormulaFit, rows: np.ndarray) -> None:
        """The groups that have one formula share its design."""
        if fit.formula not in self._designs:
            self._designs[fit.formula] = NewRows(fit._encoding, self.table)
        new = self._designs[fit.formula]
        self.notes += new.notes
        self.drop({reason: np.intersect1d(own, rows) for reason, own in new.dropped.items()})
        rows = rows[~np.isnan(new.design[rows]).any(1)]
        self.figures[rows] = figures_at(fit.result, new.design[rows], self.level)
        self._flag(fit, new, rows, rows)

    def of_model(self, fit: FormulaFit, rows: np.ndarray) -> None:
        posterior, new = fit._read(self.table.take(rows), self.population)
        self.notes += new.notes
        self.drop({reason: rows[own] for reason, own in new.dropped.items()})
        own, kept = ResponsePrediction(posterior, new.points), ~new.points.lacking
        if self.categories:
            self.shares[rows] = own.probabilities
        if fit.family != "categorical":
            self.figures[rows] = np.transpose([own.mean, own.std, *own.interval(self.level), own.latent_std])
        self._flag(fit, new, rows[kept], kept)
        add_new_groups(self.new_groups, new.new_groups, rows)

    def _flag(self, fit: FormulaFit, new: Any, rows: np.ndarray, own: np.ndarray) -> None:
        """The table's ``rows`` are the ``own`` ones of what was read."""
        if (outside := fit._outside(new)) is not None:
            self.extrapolated[rows] = outside[own]
        if new.beyond_range is not None:
            self.far[rows] = new.beyond_range[1, own]

    def entries(self) -> list[dict[str, Any]]:
        columns = self.table.positions.tolist(), *self.figures.T.tolist(), self.extrapolated.tolist()
        found = [
            dict(zip(("position", *FIGURES, "extrapolated"), row, strict=True)) for row in zip(*columns, strict=True)
        ]
        for entry, new in zip(found, in_new_groups(self.new_groups, len(found)).tolist(), strict=True):
            entry |= {"new_group": new} if self.new_groups else {}
        for entry, shares in zip(found, self.shares.tolist(), strict=True) if self.categories else ():
            entry["probabilities"] = dict(zip(self.categories, shares, strict=True))
        return found


def _lacking(table: Table, dropped: dict[str, np.ndarray]) -> list[str]:
    return [
        f"{len(rows):,} row(s) have no prediction, because {reason}. The first is on {table.where(rows[0])}."
        for reason, rows in dropped.items()
        if len(rows)
    ]
