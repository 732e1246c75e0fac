"""The picture of ``jbayes fit --plot``: the fit beside its coefficients, or each coefficient across the groups."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from jbayes._core.extras import optional
from jbayes._tables import Table, read_like
from jbayes.cli._output import printable, summaries
from jbayes.cli._predict import figures_at
from jbayes.cli._report import Outcome
from jbayes.errors import DataError
from jbayes.interop import FormulaFit
from jbayes.interop.formula import Designs, NewRows, inputs_of
from jbayes.plot import bands, grid, literal, predictive_check

# The probability of the intervals that the report has.
_LEVEL = 0.9
# More than these cannot be told apart in a figure of this size.
_MOST_POINTS, _MOST_NAMES, _MOST_PANELS = 5000, 40, 6


def require_drawable(path: Path) -> None:
    optional("matplotlib", "plot", "--plot")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise DataError(f"--plot needs a file that ends in .png, .svg or .pdf, not {path}.")


def _text(text: Any) -> str:
    return literal(printable(text if len(text := str(text)) <= 70 else f"{text[:67]}..."))


def draw(path: Path, table: Table, outcome: Outcome) -> None:
    from matplotlib.figure import Figure

    figure, fits = Figure(figsize=(10, 4.5), layout="constrained"), outcome.report["fits"]
    if isinstance(outcome.saved, FormulaFit):
        left, right = figure.subplots(1, 2)
        if outcome.data is None:
            predictive_check(outcome.saved, ax=left).set_xlabel(_text(outcome.saved.response))
        else:
            _against_data(left, table, outcome.data, outcome.saved)
        posterior = fits[0]["posterior"]
        terms = [(row["name"], row) for row in posterior["coefficients"]] or summaries(posterior, "noise")[-1:]
        _intervals(right, dict(terms[:_MOST_NAMES]))
        right.axvline(0, color="0.8", linewidth=0.8, zorder=0)
        right.set_xlabel("mean and 90% interval")
        figure.suptitle(_text(posterior["formula"]))
    else:
        panels: dict[str, dict[Any, Any]] = {}
        for fit in fits:
            posterior = fit["posterior"]
            for row in [*posterior["coefficients"], {"name": "intercept", **(posterior["intercept"] or {})}]:
                if "mean" in row:
                    panels.setdefault(row["name"], {})[fit["group"]] = row
        for fit in () if panels else fits:
            name, row = summaries(fit["posterior"], "noise")[-1]
            panels.setdefault(name, {})[fit["group"]] = row
        panels = dict(list(panels.items())[:_MOST_PANELS])
        for ax, name in zip(figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels, strict=True):
            _intervals(ax, {fit["group"]: panels[name].get(fit["group"]) for fit in fits})
            ax.set_xlabel(_text(name))
        figure.suptitle(_text(f"{outcome.report['response']} by {outcome.saved.by}") + ": means and 90% intervals")
    figure.savefig(path, dpi=120)


def _intervals(ax: Any, rows: dict[Any, Any]) -> None:
    mean, low, high = np.array([[row[k] if row else np.nan for k in ("mean", "q5", "q95")] for row in rows.values()]).T
    ax.hlines(np.arange(len(rows)), low, high)
    ax.plot(mean, np.arange(len(rows)), "o", markersize=4)
    named = list(rows) if len(rows) <= _MOST_NAMES else []
    ax.set_yticks(range(len(named)), list(map(_text, named)))
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.locator_params("x", nbins=5)


def _against_data(ax: Any, table: Table, data: Designs, fit: FormulaFit) -> None:
    """The curve, where the formula reads one numeric column. Otherwise each response against its prediction."""
    encoding = fit._encoding
    rows, inputs = np.arange(len(data.y))[:: -(-len(data.y) // _MOST_POINTS)], inputs_of(encoding)
    if len(inputs) == 1 and isinstance(kind := encoding.kinds[next(iter(inputs))], str):
        (name,) = inputs.values()
        x = read_like(table, name, kind).values[data.used(len(table))]
        plain = dataclasses.replace(encoding, kinds=dict.fromkeys(encoding.kinds, "numbers"))
        design = NewRows(plain, Table([name], [points := grid(x)], np.arange(len(points)))).design
        defined, scale = ~np.isnan(design).any(1), _as_times if kind == "dates" else np.asarray
        ax.plot(scale(x[rows]), data.y[rows], ".", color="0.25", markersize=4, zorder=3)
        bands(ax, scale(points[defined]), fit.result.predict(design[defined]), _LEVEL)
        ax.set(xlabel=_text(name), ylabel=_text(data.response))
        return
    x = next(design.x for design in data.designs if design.formula == fit.formula)
    predicted = figures_at(fit.result, x[rows], _LEVEL)[:, 0]
    ax.plot(predicted, data.y[rows], ".", color="0.25", markersize=4)
    ax.axline((predicted[0], predicted[0]), slope=1, color="C0")
    ax.set(xlabel="predicted", ylabel=_text(data.response))


def _as_times(days: np.ndarray) -> np.ndarray:
    return (86_400 * days).astype("datetime64[s]")
