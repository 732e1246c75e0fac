"""A report as tables or JSON. Names come from the user's file, so none is read as markup or as a terminal code."""

from __future__ import annotations

import json
import math
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_SHOWN_POSITIONS = 5
_PRECISIONS = {"alpha": "alpha (weight precision)", "beta": "beta (noise precision)"}
# Embeddings, overrides and isolates, which would turn round the figures that follow them.
_REORDERING = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def printable(text: str) -> str:
    """``text`` on one line, with control characters spelled out."""
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") or c in _REORDERING else c for c in text
    )


def as_json(report: dict[str, Any]) -> str:
    """Strict JSON, with null for a number that is not finite."""
    return json.dumps(json.loads(json.dumps(report), parse_constant=lambda _: None), indent=2)


def show(report: dict[str, Any]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        # A file or a pipe has no width to wrap at.
        console.width = 10_000
    blocks = [_rows(report["rows"]), _notes(report["notes"])]
    for fit in report["fits"]:
        if report["by"] is not None:
            blocks.append([_line(f"{report['by']} = {fit['group']}: {fit['rows']['used']:,} rows", "bold underline")])
        blocks += [_ranking(fit["ranking"]), _posterior(fit["posterior"], fit["convergence"], report["noise"])]
        blocks += [_crosscheck(fit["crosscheck"]) if fit["crosscheck"] else [], _notes(fit["notes"])]
    for index, block in enumerate(filter(None, blocks)):
        for part in [Text()] * bool(index) + block:
            console.print(part)


def _notes(notes: list[str]) -> list[Any]:
    return [_line(f"Note: {note}", "yellow") for note in notes]


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """Where the terminal is narrow, names fold and figures stay whole."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(header[0], overflow="fold")
    for title in header[1:]:
        table.add_column(title, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*map(_line, row))
    return table


def _figures(sd: float, *values: float) -> list[str]:
    """Each value down to the third digit of ``sd``, so that a large offset does not hide the spread."""
    if not (0 < sd < math.inf and all(map(math.isfinite, values))):
        return [f"{value:.4g}" for value in values]
    last = math.floor(math.log10(sd)) - 2
    if -7 <= last <= 6:
        return [f"{value:z.{max(-last, 0)}f}" for value in values]
    return [f"{value:.{min(max(math.floor(math.log10(abs(value) or sd)) - last, 0), 15)}e}" for value in values]


def _rows(rows: dict[str, Any]) -> list[Any]:
    lines = [_line(f"Rows: {rows['used']:,} used, {rows['dropped']:,} dropped", "bold")]
    for cause in rows["reasons"]:
        count, shown = cause["count"], ", ".join(map(str, cause["positions"][:_SHOWN_POSITIONS]))
        where = f"{rows['unit']}{'s' * (count > 1)} {shown}{', ...' * (count > _SHOWN_POSITIONS)}"
        lines.append(_line(f"  {count:,} where {cause['reason']} ({where})"))
    return lines


def _ranking(ranking: list[dict[str, Any]]) -> list[Any]:
    """An estimated evidence has a standard error, and no optimised one beside it."""
    if len(ranking) == 1 and math.isnan(ranking[0]["integrated_log_evidence"]):
        return []
    columns = {"optimised": "optimized_log_evidence", "integrated": "integrated_log_evidence"}
    if ranking[0]["se"] != 0 or "halved" in ranking[0]:
        columns = {"integrated": "integrated_log_evidence", "se": "se"}
    if len(ranking) > 1 and "halved" in ranking[0]:
        columns |= {"log BF": "log_bayes_factor", "priors halved": "halved", "doubled": "doubled"}
    rows = (
        [
            entry["formula"],
            str(entry["columns"]),
            *(f"{entry[name]:.2f}" for name in columns.values()),
            f"{entry['probability']:#.3g}",
        ]
        for entry in ranking
    )
    header = ["formula", "columns", *columns, "probability"]
    return [_line("Log evidence, ranked by the integrated one", "bold"), _table(header, rows)]


def summaries(posterior: dict[str, Any], noise_name: str) -> list[tuple[str, dict[str, Any]]]:
    """Those of all a fit's parameters, each with its name."""
    named = [(row["name"], row) for row in (*posterior["coefficients"], *posterior["parameters"])]
    named = [("intercept", posterior["intercept"]), *named, (noise_name, posterior["noise_sd"])]
    return [(name, row) for name, row in named if row]


def _posterior(posterior: dict[str, Any], convergence: dict[str, Any], noise: str) -> list[Any]:
    rows = (
        [
            name,
            *_figures(row["sd"], row["mean"], row["sd"], row["q5"], row["q95"]),
            f"{row['ess_bulk']:.0f}",
            f"{row['rhat']:.3f}",
        ]
        for name, row in summaries(posterior, "noise sd" if noise == "gaussian" else "noise scale")
    )
    run = f"{posterior['num_chains']:,} {posterior['method']} chains of {posterior['num_draws']:,} draws"
    run = f"{posterior['num_draws']:,} independent draws" if posterior["method"] == "exact" else run
    return [
        _line(f"Posterior of {posterior['formula']}", "bold"),
        _table(["term", "mean", "sd", "5%", "95%", "ESS", "R-hat"], rows),
        _line(f"Converged: {run}.", "green") if convergence["converged"] else _line(f"Not converged: {run}.", "red"),
        *(_line(f"  {reason}") for reason in convergence["reasons"]),
    ]


def _crosscheck(check: dict[str, Any]) -> list[Any]:
    rows = (
        [
            _PRECISIONS.get(row["variable"], row["name"]),
            *_figures(row["sd"], row["mean"], row["nuts_mean"], row["sd"], row["nuts_sd"]),
            f"{max(abs(value) for name, value in row.items() if name.startswith('z_')):.1f}",
        ]
        for row in check["parameters"]
    )
    return [
        _line(f"Cross-check with NUTS: {check['verdict']}", "bold" if check["verdict"] == "agrees" else "bold red"),
        _table(["term", "mean", "NUTS mean", "sd", "NUTS sd", "max |z|"], rows),
        _line(f"z is a difference in Monte Carlo errors. The limit is about {check['threshold']:.1f}."),
        *(_line(f"  {reason}") for reason in check["reasons"]),
    ]
