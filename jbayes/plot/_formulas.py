"""Figures of a formula's fit."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes._core.inputs import as_count
from jbayes.errors import DataError
from jbayes.interop import FormulaFit
from jbayes.models import suggest
from jbayes.plot._axes import axes, legend, literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# More labels than this overlap. A response with more values than that is drawn as a distribution function.
_MOST_TICKS, _MOST_VALUES = 40, 25
_SHARES = np.linspace(0, 1, 201)


def _require_fit(fit: Any) -> None:
    if not isinstance(fit, FormulaFit):
        raise DataError(
            f"This figure is of one fit from formula.fit, not a {type(fit).__name__}. Under by, pick a label."
        )


def effects(fit: FormulaFit, column: str | None = None, data: Any = None, *, ax: Axes | None = None) -> Axes:
    """``fit.average_predictions``: the expected response against one column, with its 90% interval."""
    _require_fit(fit)
    table, continuous = fit.average_predictions(column, data), fit._averages(column, data).levels is None
    ax, lines = axes(ax), []
    parts = list(table.groupby("category", sort=False)) if "category" in table else [(None, table)]
    for k, (_, own) in enumerate(parts):
        if continuous:
            lines += ax.plot(own.index, own["mean"])
            ax.fill_between(own.index, own["q5"], own["q95"], color=lines[-1].get_color(), alpha=0.25, linewidth=0)
        else:
            places = np.arange(len(own)) + 0.5 * (k - (len(parts) - 1) / 2) / len(parts)
            lines += ax.plot(places, own["mean"], "o")
            ax.vlines(places, own["q5"], own["q95"], color=lines[-1].get_color())
            ax.set_xticks(range(len(own)), list(map(literal, own.index)))
    if "category" in table:
        legend(ax, lines, [category for category, _ in parts], title=literal(fit.response))
    what = "probability" if "category" in table or fit.family == "binomial" else f"expected {fit.response}"
    ax.set(xlabel=literal(table.index.name), ylabel=literal(what))
    return ax


def groups(fit: FormulaFit, group: str | None = None, term: str | None = None, *, ax: Axes | None = None) -> Axes:
    """``fit.group_effects`` in order of size, with 90% intervals: the intercepts, or the slopes of ``term``."""
    _require_fit(fit)
    table = fit.group_effects(group)
    terms = list(dict.fromkeys(table["term"]))
    if (term := terms[0] if term is None else term) not in terms:
        raise DataError(f"{table.index.name!r} has no effects of {term!r}. {suggest(str(term), terms)}")
    table = table[table["term"] == term].sort_values("mean")
    labels = table.index if "category" not in table else map("{}, {}".format, table.index, table["category"])
    ax, places = axes(ax), np.arange(len(table))
    ax.axvline(0, color="0.8", linewidth=0.8)
    ax.hlines(places, table["q5"], table["q95"], linewidth=1)
    ax.plot(table["mean"], places, "o", markersize=4)
    named = list(map(literal, labels)) if len(table) <= _MOST_TICKS else []
    ax.set_yticks(range(len(named)), named)
    ax.set(xlabel=literal(f"{term}, less the population's"), ylabel=literal(table.index.name))
    return ax


def predictive_check(fit: FormulaFit, *, num_draws: int = 100, ax: Axes | None = None) -> Axes:
    """The response's distribution beside those of ``num_draws`` new responses that the fit draws for the same rows.

    Categories and small counts get the number of rows with each value, and anything else its distribution function.
    """
    _require_fit(fit)
    y, copies = fit._replicates(as_count("num_draws", num_draws, 1))
    ax, levels = axes(ax), fit._posterior.levels
    if fit._posterior.likelihood.entry.discrete and (levels or y.max() < _MOST_VALUES):
        values = np.arange(len(levels) or y.max() + 1)
        counts = np.array([np.bincount(own, minlength=len(values))[: len(values)] for own in (y, *copies)])
        new = ax.vlines(values, *np.quantile(counts[1:], [0.05, 0.95], axis=0), color="C0", linewidth=6, alpha=0.5)
        (seen,) = ax.plot(values, counts[0], "o", color="0.15")
        ax.set_xticks(values, list(map(literal, levels or values)))
        ax.set(ylabel="rows", ylim=(0, None))
        legend(ax, [seen, new], ["observed", "replicated, 90%"])
    else:
        curves = ax.plot(np.quantile(copies, _SHARES, axis=1), _SHARES, color="C0", alpha=0.15, linewidth=0.8)
        (seen,) = ax.plot(np.quantile(y, _SHARES), _SHARES, color="0.15")
        ax.set(ylabel="share of rows below")
        legend(ax, [seen, curves[0]], ["observed", "replicated"])
    ax.set_xlabel(literal(fit.response))
    return ax
