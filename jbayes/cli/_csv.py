"""Results as CSV. Names and labels come from the user's file, so a spreadsheet must take none of them for a formula."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Iterable
from typing import Any

from jbayes.cli._output import printable, summaries
from jbayes.diagnostics import COLUMNS
from jbayes.interop import FormulaFit, GroupFits

_NUMBER = re.compile(r"[-+][\d.,]+([eE][-+]?\d+)?")


def _cell(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "", True: "true", False: "false"}[value]
    if isinstance(value, int):
        return str(value)
    if not isinstance(value, str):
        # An identifier of 16 digits keeps them all.
        return "" if math.isnan(value) else f"{value:.{16 if float(value).is_integer() else 15}g}"
    return "'" * (value.startswith(tuple("=+-@")) and not _NUMBER.fullmatch(value)) + printable(value)


def _written(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(map(_cell, header))
    writer.writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def predictions_csv(table: Any, report: dict[str, Any]) -> str:
    """A table's own columns, and then the predictions."""
    entries = report["predictions"]
    figures = [name for name in entries[0] if name not in ("position", "probabilities")]
    if all(found["extrapolated"] is None for found in entries):
        figures.remove("extrapolated")
    categories = list(entries[0].get("probabilities", ()))
    if categories and all(math.isnan(found["mean"]) for found in entries):
        figures = [name for name in figures if name in ("extrapolated", "new_group")]
    header = [*table.names, *(f"predicted_{name}" for name in figures), *(f"probability_{own}" for own in categories)]
    rows = (
        [*own, *(found[name] for name in figures), *found.get("probabilities", {}).values()]
        for *own, found in zip(*table.columns, entries, strict=True)
    )
    return _written(header, rows)


def coefficients_csv(report: dict[str, Any]) -> str:
    """A row for each parameter of each group's best formula."""
    by = [report["by"]] * (report["by"] is not None)
    rows = (
        [*[fit["group"]] * len(by), name, *(row[column] for column in COLUMNS)]
        for fit in report["fits"]
        for name, row in summaries(fit["posterior"], "sigma")
    )
    return _written([*by, "term", *COLUMNS], rows)


def group_effects_csv(saved: FormulaFit | GroupFits) -> str:
    """A row for each level and term of every group."""
    fits, by = (saved.fits, [saved.by]) if isinstance(saved, GroupFits) else ({None: saved}, [])
    columns = ["category"] * (next(iter(fits.values())).family == "categorical") + COLUMNS
    rows = (
        [*[label] * len(by), group, *row]
        for label, fit in fits.items()
        for group in dict.fromkeys(effect.name for effect in fit.result.groups)
        for row in fit.group_effects(group)[["term", *columns]].itertuples()
    )
    return _written([*by, "group", "level", "term", *columns], rows)
