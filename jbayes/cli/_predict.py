"""The work of ``jbayes predict``."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from jbayes import storage
from jbayes.cli._parts import DISTRUST, noting
from jbayes.errors import DataError
from jbayes.interop import Encoding, FormulaFit, GroupFits
from jbayes.interop.tables import Table, beyond_range, inputs_of, new_design, read_like, require_seen
from jbayes.results import warn_if_far

FIGURES = ("mean", "sd", "lower", "upper", "curve_sd")
_MOST_ROWS = 2048


def load_fits(path: Path) -> FormulaFit | GroupFits:
    found = storage.load(path)
    if not isinstance(found, FormulaFit | GroupFits):
        raise DataError(f"{path} holds a {type(found).__name__}, not a fit from a formula. Use jbayes fit --save.")
    return found


def names_in(saved: FormulaFit | GroupFits) -> tuple[str, ...]:
    """The header of the table that was fitted."""
    return _encoding_of(saved).header


def _encoding_of(saved: FormulaFit | GroupFits) -> Encoding:
    return (next(iter(saved.fits.values())) if isinstance(saved, GroupFits) else saved)._encoding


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
        exact = _encoding_of(saved).exact_levels
        column, fits = read_like(table, saved.by, list(saved.fits), exact), saved.fits  # type: ignore[assignment]
        labels, known = column.values, np.flatnonzero(~column.missing)
        require_seen(saved.by, labels[known], list(fits), table, known)
        notes += _lacking(table, {f"{saved.by} is missing": np.flatnonzero(column.missing)})
    members: dict[Any, list[int]] = {}
    for row, label in enumerate(labels):
        members.setdefault(label, []).append(row)
    found, designs = np.full((len(table), len(FIGURES)), np.nan), {}
    ranges, extrapolated, far = {}, np.full(len(table), None), np.zeros(len(table), bool)
    for label in (label for label in members if label in fits):
        fit: Any = fits[label]
        if fit.formula not in designs:
            designs[fit.formula] = new_design(fit._encoding, table)
            ranges[fit.formula] = beyond_range(fit._encoding, table)
            notes += _reading_notes(fit._encoding, table)
        (x, dropped), rows = designs[fit.formula], np.array(members[label])
        rows = rows[~np.isnan(x[rows]).any(1)]
        found[rows] = figures_at(fit.result, x[rows], level)
        if (flags := ranges[fit.formula]) is not None:
            extrapolated[rows], far[rows] = flags[0][rows], flags[1][rows]
        if not fit.result.converged or any(note.startswith(DISTRUST) for note in fit.notes):
            trustworthy = False
            notes.append(f"The fit{'' if label is None else f' of {label}'} is not reliable. {' '.join(fit.notes)}")
    for _, dropped in designs.values():
        notes += _lacking(table, {why: rows[np.isnan(found[rows, 0])] for why, rows in dropped.items()})
    with noting(notes):
        warn_if_far(far)
    entries = [
        dict(zip(("position", *FIGURES, "extrapolated"), row, strict=True))
        for row in zip(table.positions.tolist(), *found.T.tolist(), extrapolated.tolist(), strict=True)
    ]
    head = {"schema": 1, "response": next(iter(fits.values())).response, "level": level, "unit": table.unit}  # type: ignore[union-attr]
    return head | {"trustworthy": trustworthy, "predictions": entries, "notes": list(dict.fromkeys(notes))}


def _reading_notes(encoding: Encoding, table: Table) -> list[str]:
    """What was assumed in reading the columns of numbers."""
    kinds = {name: encoding.kinds[key] for key, name in inputs_of(encoding).items()}
    columns = (read_like(table, name, kind) for name, kind in kinds.items() if isinstance(kind, str))
    return [note for column in columns for note in column.notes]


def _lacking(table: Table, dropped: dict[str, np.ndarray]) -> list[str]:
    return [
        f"{len(rows):,} row(s) have no prediction, because {reason}. The first is on {table.where(rows[0])}."
        for reason, rows in dropped.items()
        if len(rows)
    ]
