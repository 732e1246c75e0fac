"""The work of ``jbayes fit``. Its report is plain data, from which both the tables and the JSON are made."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jbayes._tables import Table
from jbayes.cli._entries import DISTRUST, Fitted, Options, doubts
from jbayes.cli._groups import fit_groups
from jbayes.cli._models import fit_and_rank
from jbayes.cli._whole import fit_whole
from jbayes.interop import FormulaFit, GroupFits
from jbayes.interop.formula import Designs, build_designs, specify, split, subsets_of

# It changes only if a field is removed or changes its meaning.
_SCHEMA = 1


class Outcome(NamedTuple):
    """The report, what ``--save`` writes, and the data of linear regressions."""

    report: dict[str, Any]
    saved: FormulaFit | GroupFits
    data: Designs | None


def fit_report(file: str, table: Table, formulas: Sequence[str], options: Options, keeps_result: bool) -> Outcome:
    """Rank the formulas and sample the best. Only with ``keeps_result`` is the saved fit sure to predict."""
    syntaxes, settings = list(map(split, formulas)), options.settings
    if not all(map(settings.is_regression, syntaxes)):
        return _of_models(file, table, specify(table, syntaxes, settings.likelihood(), options.by), options)
    data = build_designs(table, formulas, options.by)
    rows, by = _rows(table, data.dropped), None if options.by is None else table.names[table.find(options.by)]
    report = _head(file, data.response, "identity", options)
    if by is None:
        fitted = fit_whole(data, options, keeps_result)
        report |= {"by": None, "rows": rows, "notes": [*table.notes], **_fits([_entry(None, rows, fitted.entries)])}
        return Outcome(report, _saved(data, fitted, len(data.y)), data)

    groups, notes = subsets_of(data.groups, by, data.y)
    entries, fits = [], {}
    for (label, own), fitted in zip(groups.items(), fit_groups(data, list(groups.values()), options), strict=True):
        entries.append(_entry(label, _rows_of_group(rows, len(own)), fitted.entries))
        fits[label] = _saved(data, fitted, len(own))
    report |= {"by": by, "rows": rows, "notes": [*table.notes, *data.notes, *notes], **_fits(entries)}
    return Outcome(report, GroupFits(by, fits), data)


def _of_models(file: str, table: Table, specifications: list[Any], options: Options) -> Outcome:
    """Of formulas with a family, group effects, splines or latent series."""
    first = specifications[0]
    rows, by = _rows(table, first.dropped), None if options.by is None else table.names[table.find(options.by)]
    best, notes = fit_and_rank(specifications, options)
    counts = {label: rows if by is None else _rows_of_group(rows, fit.num_rows) for label, (fit, _) in best.items()}
    report = _head(file, first.response.name, first.likelihood.link, options)
    report |= {"by": by, "rows": rows, "notes": [*table.notes, *notes]}
    report |= _fits([_entry(label, counts[label], entries) for label, (_, entries) in best.items()])
    fits = {label: dataclasses.replace(fit, notes=_saved_notes(entries)) for label, (fit, entries) in best.items()}
    return Outcome(report, fits[None] if by is None else GroupFits(by, fits, tuple(notes)), None)


def _head(file: str, response: str, link: str, options: Options) -> dict[str, Any]:
    model = {"family": options.family, "link": link, **options.model}
    return {"schema": _SCHEMA, "file": file, "response": response, "seed": options.seed, **model}


def _entry(group: Any, rows: dict[str, Any], entries: dict[str, Any]) -> dict[str, Any]:
    return {"group": group, "rows": rows, **entries, "trustworthy": not doubts(entries)}


def _fits(entries: list[dict[str, Any]]) -> dict[str, Any]:
    return {"trustworthy": all(entry["trustworthy"] for entry in entries), "fits": entries}


def distrust(report: dict[str, Any]) -> str:
    """One line on why a report is not trustworthy."""
    first, *others = (fit for fit in report["fits"] if not fit["trustworthy"])
    where = "" if report["by"] is None else f" for {report['by']} = {first['group']}"
    more = f" Nor that of {len(others):,} more group(s)." * bool(others)
    return f"{DISTRUST} the result{where}: {', and '.join(doubts(first))}.{more}"


def _saved_notes(entries: dict[str, Any]) -> tuple[str, ...]:
    others = (f"{DISTRUST} this fit: {doubt}." for doubt in doubts(entries | {"notes": []}))
    return *entries["notes"], *entries["convergence"]["reasons"], *others


def _saved(data: Designs, fitted: Fitted, num_rows: int) -> FormulaFit:
    encoding, priors = fitted.model.design.encoding, fitted.model.described_priors()
    head = data.response, fitted.result, num_rows, _saved_notes(fitted.entries)
    return FormulaFit(*head, encoding, priors, _ranges=fitted.model.ranges)


def _rows_of_group(rows: dict[str, Any], count: int) -> dict[str, Any]:
    return rows | {"read": count, "used": count, "dropped": 0, "reasons": []}


def _rows(table: Table, dropped: dict[str, Any]) -> dict[str, Any]:
    reasons = [
        {"reason": reason, "count": len(rows), "positions": table.positions[rows].tolist()}
        for reason, rows in dropped.items()
    ]
    used = len(table) - sum(map(len, dropped.values()))
    return {"read": len(table), "used": used, "dropped": len(table) - used, "unit": table.unit, "reasons": reasons}
