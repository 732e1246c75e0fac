"""The work of ``jbayes fit``. Its report is plain data, from which both the tables and the JSON are made."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jbayes._tables import Table
from jbayes.cli._entries import DISTRUST, Fitted, Options, doubts
from jbayes.cli._groups import fit_groups
from jbayes.cli._whole import fit_whole
from jbayes.errors import DataError
from jbayes.interop import FormulaFit, GroupFits
from jbayes.interop.formula import MIN_ROWS, Designs, build_designs

# It changes only if a field is removed or changes its meaning.
_SCHEMA = 1


class Outcome(NamedTuple):
    """The report, what ``--save`` writes, and the data."""

    report: dict[str, Any]
    saved: FormulaFit | GroupFits
    data: Designs


def fit_report(file: str, table: Table, formulas: Sequence[str], options: Options, keeps_result: bool) -> Outcome:
    """Rank the formulas and sample the best. Only with ``keeps_result`` is the saved fit sure to predict."""
    data = build_designs(table, formulas, options.by)
    rows, by = _rows(table, data), None if options.by is None else table.names[table.find(options.by)]
    report = {"schema": _SCHEMA, "file": file, "response": data.response, "seed": options.seed, **options.model}
    if by is None:
        fitted = fit_whole(data, options, keeps_result)
        report |= {"by": None, "rows": rows, "notes": [*table.notes], **_fits([_entry(None, rows, fitted)])}
        return Outcome(report, _saved(data, fitted, len(data.y)), data)

    groups, notes = _usable_groups(data, by)
    entries, fits = [], {}
    for (label, own), fitted in zip(groups.items(), fit_groups(data, list(groups.values()), options), strict=True):
        counts = rows | {"read": len(own), "used": len(own), "dropped": 0, "reasons": []}
        entries.append(_entry(label, counts, fitted))
        fits[label] = _saved(data, fitted, len(own))
    report |= {"by": by, "rows": rows, "notes": [*table.notes, *data.notes, *notes], **_fits(entries)}
    return Outcome(report, GroupFits(by, fits), data)


def _entry(group: Any, rows: dict[str, Any], fitted: Fitted) -> dict[str, Any]:
    return {"group": group, "rows": rows, **fitted.entries, "trustworthy": not doubts(fitted.entries)}


def _fits(entries: list[dict[str, Any]]) -> dict[str, Any]:
    return {"trustworthy": all(entry["trustworthy"] for entry in entries), "fits": entries}


def distrust(report: dict[str, Any]) -> str:
    """One line on why a report is not trustworthy."""
    first, *others = (fit for fit in report["fits"] if not fit["trustworthy"])
    where = "" if report["by"] is None else f" for {report['by']} = {first['group']}"
    more = f" Nor that of {len(others):,} more group(s)." * bool(others)
    return f"{DISTRUST} the result{where}: {', and '.join(doubts(first))}.{more}"


def _saved(data: Designs, fitted: Fitted, num_rows: int) -> FormulaFit:
    notes = (*fitted.entries["notes"], *fitted.entries["convergence"]["reasons"])
    notes += tuple(f"{DISTRUST} this fit: {doubt}." for doubt in doubts(fitted.entries | {"notes": []}))
    encoding, priors = fitted.model.design.encoding, fitted.model.described_priors()
    return FormulaFit(data.response, fitted.result, num_rows, notes, encoding, priors)


def _usable_groups(data: Designs, by: str) -> tuple[dict[Any, np.ndarray], list[str]]:
    """The rows of each group that can be fitted, and a note on each of the others."""
    codes, labels = pd.factorize(data.groups, sort=True)
    members = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
    groups, notes = {}, []
    for label, rows in zip(labels.tolist(), members, strict=True):
        if len(rows) < MIN_ROWS:
            notes.append(f"{by} = {label} is left out: it has {len(rows)} row(s), and a fit needs {MIN_ROWS}.")
        elif np.ptp(data.y[rows]) == 0:
            notes.append(f"{by} = {label} is left out: its response is the same in every row.")
        else:
            groups[label] = rows
    if not groups:
        raise DataError(f"No group can be fitted. {notes[0]} Give --by a column with few distinct values.")
    return groups, notes


def _rows(table: Table, data: Designs) -> dict[str, Any]:
    reasons = [
        {"reason": reason, "count": len(rows), "positions": table.positions[rows].tolist()}
        for reason, rows in data.dropped.items()
    ]
    used = len(data.y)
    return {"read": len(table), "used": used, "dropped": len(table) - used, "unit": table.unit, "reasons": reasons}
