"""The work of ``jbayes predict``."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from jbayes import storage
from jbayes.cli._parts import DISTRUST
from jbayes.errors import DataError
from jbayes.interop._columns import read_like
from jbayes.interop._fitted import FormulaFit, GroupFits
from jbayes.interop._new_rows import inputs_of, new_design, require_seen
from jbayes.interop._tables import Table

FIGURES = ("mean", "sd", "lower", "upper", "curve_sd")
_MOST_ROWS = 2048


def load_fits(path: Path) -> FormulaFit | GroupFits:
    found = storage.load(path)
    if not isinstance(found, FormulaFit | GroupFits):
        raise DataError(f"{path} holds a {type(found).__name__}, not a fit from a formula. Use jbayes fit --save.")
    return found


def names_in(saved: FormulaFit | GroupFits) -> tuple[str, ...]:
    """The header of the table that was fitted."""
    return (next(iter(saved.fits.values())) if isinstance(saved, GroupFits) else saved)._encoding.header


def figures_at(result: Any, x: np.ndarray, level: float) -> np.ndarray:
    """The ``FIGURES`` for each row of a design. Pieces have one of a few lengths, so that little is compiled."""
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
    fits, labels, notes = {None: saved}, np.full(len(table), None), [*table.notes]
    trustworthy = True
    if isinstance(saved, GroupFits):
        exact = getattr(next(iter(saved.fits.values()))._encoding, "exact_levels", True)
        column, fits = read_like(table, saved.by, list(saved.fits), exact), saved.fits  # type: ignore[assignment]
        labels, known = column.values, np.flatnonzero(~column.missing)
        require_seen(saved.by, labels[known], list(fits), table, known)
        notes += _lacking(table, {f"{saved.by} is missing": np.flatnonzero(column.missing)})
    members: dict[Any, list[int]] = {}
    for row, label in enumerate(labels):
        members.setdefault(label, []).append(row)
    found, designs = np.full((len(table), len(FIGURES)), np.nan), {}
    for label in (label for label in members if label in fits):
        fit: Any = fits[label]
        if fit.formula not in designs:
            designs[fit.formula] = new_design(fit._encoding, table)
            for key, name in inputs_of(fit._encoding).items():
                notes += read_like(table, name, kind).notes if isinstance(kind := fit._encoding.kinds[key], str) else ()
        (x, dropped), rows = designs[fit.formula], np.array(members[label])
        rows = rows[~np.isnan(x[rows]).any(1)]
        found[rows] = figures_at(fit.result, x[rows], level)
        if not fit.result.converged or any(note.startswith(DISTRUST) for note in fit.notes):
            trustworthy = False
            notes.append(f"The fit{'' if label is None else f' of {label}'} is not reliable. {' '.join(fit.notes)}")
    for _, dropped in designs.values():
        notes += _lacking(table, {why: rows[np.isnan(found[rows, 0])] for why, rows in dropped.items()})
    entries = [
        dict(zip(("position", *FIGURES), row, strict=True))
        for row in zip(table.positions.tolist(), *found.T.tolist(), strict=True)
    ]
    head = {"schema": 1, "response": next(iter(fits.values())).response, "level": level, "unit": table.unit}  # type: ignore[union-attr]
    return head | {"trustworthy": trustworthy, "predictions": entries, "notes": list(dict.fromkeys(notes))}


def _lacking(table: Table, dropped: dict[str, np.ndarray]) -> list[str]:
    return [
        f"{len(rows):,} row(s) have no prediction, because {reason}. The first is on {table.where(rows[0])}."
        for reason, rows in dropped.items()
        if len(rows)
    ]
