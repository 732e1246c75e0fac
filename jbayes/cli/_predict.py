"""The work of ``jbayes predict``."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from jbayes import storage
from jbayes._tables import Table, read_like
from jbayes.cli._entries import DISTRUST, noting
from jbayes.errors import DataError
from jbayes.interop import FormulaFit, GroupFits
from jbayes.interop.formula import NewRows, require_seen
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


def predictions(saved: FormulaFit | GroupFits, table: Table, level: float) -> dict[str, Any]:
    """In the layout of ``--json``."""
    fits: dict[Any, FormulaFit] = saved.fits if isinstance(saved, GroupFits) else {None: saved}
    labels, notes, trustworthy = np.full(len(table), None), [*table.notes], True
    if isinstance(saved, GroupFits):
        column = read_like(table, saved.by, list(fits), first_fit(saved)._encoding.exact_levels)
        labels, known = column.values, np.flatnonzero(~column.missing)
        require_seen(saved.by, labels[known], list(fits), table, known)
        notes += _lacking(table, {f"{saved.by} is missing": np.flatnonzero(column.missing)})
    members: dict[Any, list[int]] = {}
    for row, label in enumerate(labels):
        members.setdefault(label, []).append(row)
    found, designs = np.full((len(table), len(FIGURES)), np.nan), dict[str, NewRows]()
    extrapolated, far = np.full(len(table), None), np.zeros(len(table), bool)
    for label in (label for label in members if label in fits):
        fit, rows = fits[label], np.array(members[label])
        if fit.formula not in designs:
            designs[fit.formula] = NewRows(fit._encoding, table)
        new = designs[fit.formula]
        notes += new.notes
        rows = rows[~np.isnan(new.design[rows]).any(1)]
        found[rows] = figures_at(fit.result, new.design[rows], level)
        if (flags := new.beyond_range) is not None:
            extrapolated[rows], far[rows] = flags[0][rows], flags[1][rows]
        if not fit.result.converged or any(note.startswith(DISTRUST) for note in fit.notes):
            trustworthy = False
            notes.append(f"The fit{'' if label is None else f' of {label}'} is not reliable. {' '.join(fit.notes)}")
    for new in designs.values():
        notes += _lacking(table, {why: rows[np.isnan(found[rows, 0])] for why, rows in new.dropped.items()})
    with noting(notes):
        warn_if_far(far)
    entries = [
        dict(zip(("position", *FIGURES, "extrapolated"), row, strict=True))
        for row in zip(table.positions.tolist(), *found.T.tolist(), extrapolated.tolist(), strict=True)
    ]
    head = {"schema": 1, "response": first_fit(saved).response, "level": level, "unit": table.unit}
    return head | {"trustworthy": trustworthy, "predictions": entries, "notes": list(dict.fromkeys(notes))}


def _lacking(table: Table, dropped: dict[str, np.ndarray]) -> list[str]:
    return [
        f"{len(rows):,} row(s) have no prediction, because {reason}. The first is on {table.where(rows[0])}."
        for reason, rows in dropped.items()
        if len(rows)
    ]
