"""Figures that compare models, or the settings of one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes import regression
from jbayes.basis import Basis
from jbayes.errors import DataError
from jbayes.evidence import Comparison
from jbayes.plot._axes import axes, legend, literal, require_single

if TYPE_CHECKING:
    from jaxtyping import ArrayLike
    from matplotlib.axes import Axes

# The surface spans this many powers of ten either way, and shows these drops of the log evidence.
_ALPHA_DECADES, _BETA_DECADES, _DROPS = 3.0, 1.0, (0, 0.5, 1, 2, 4, 8, 16, 32, 64)


def evidences(comparison: Comparison, *, ax: Axes | None = None) -> Axes:
    """Each model's log evidence less the best one's, with two standard errors and its posterior probability."""
    require_single(next(iter(comparison.probabilities.values())), 0, "comparison")
    logs, errors = np.transpose([(e.log_evidence, e.se) for e in comparison.evidences.values()])
    ax, rows, gaps = axes(ax), np.arange(len(logs)), logs - logs.max()
    ax.hlines(rows, gaps, 0, color="0.85")
    ax.errorbar(gaps, rows, xerr=2 * np.nan_to_num(errors), fmt="o")
    for row, probability in zip(rows, comparison.probabilities.values(), strict=True):
        place = dict(xycoords=("axes fraction", "data"), xytext=(6, 0), textcoords="offset points", va="center")
        ax.annotate(f"p = {probability:.2g}", (1, row), **place)
    if gaps.min() < -30:
        ax.set_xscale("symlog", linthresh=10, linscale=2)
        ax.xaxis.set_major_formatter("{x:g}")
    ax.set_yticks(rows, [literal(name) for name in comparison.evidences])
    ax.set(ylim=(len(rows) - 0.5, -0.5), xlabel="log evidence, less the best", ylabel="model")
    return ax


def evidence_surface(
    x: ArrayLike,
    y: ArrayLike,
    *,
    basis: Basis | None = None,
    intercept: bool = True,
    standardize: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Contours of a regression's log evidence over α and β, below its highest value. Arguments are those of ``fit``."""
    options: Any = dict(basis=basis, intercept=intercept, standardize=standardize)
    best = regression.fit(x, y, **options)
    require_single(best.alpha, 0, "regression")
    finite = np.isfinite(best.alpha) and np.isfinite(best.beta)
    middle, steps = best if finite else regression.integrate(x, y, **options), np.linspace(-1, 1, 81)
    alpha, beta = middle.alpha * 10 ** (_ALPHA_DECADES * steps), middle.beta * 10 ** (_BETA_DECADES * steps)
    logs = regression.fit(x, y, alpha=alpha, beta=beta[:, None], **options).log_evidence
    ax, levels, drops = axes(ax), -np.array(_DROPS[::-1]), logs - logs.max()
    ax.contourf(alpha, beta, drops, levels, colors=[("C0", shade) for shade in np.linspace(0.05, 0.8, len(levels) - 1)])
    ax.clabel(ax.contour(alpha, beta, drops, levels[:-2], colors="0.3", linewidths=0.5, linestyles="-"), fmt="%g")
    if finite:
        ax.plot(best.alpha, best.beta, "+", color="black")
    ax.set(xscale="log", yscale="log", xlabel="α, the weights' precision", ylabel="β, the noise's precision")
    return ax


def path(estimate: Any, *, ax: Axes | None = None) -> Axes:
    """Each coefficient of ``jb.regression.map_estimate`` along its path of penalties."""
    if not getattr(estimate, "path", False):
        raise DataError("path needs the result of jb.regression.map_estimate with several penalties, or with none.")
    require_single(estimate.coef, 2, "path")
    ax, order = axes(ax), np.argsort(estimate.penalty)
    ax.axhline(0, color="0.8", linewidth=0.8)
    lines = ax.plot(estimate.penalty[order], estimate.coef[order])
    legend(ax, lines, estimate.names, loc="center left", bbox_to_anchor=(1, 0.5))
    ax.set(xscale="log", xlabel="penalty", ylabel="coefficient")
    return ax


def bias_variance(parts: Any, *, ax: Axes | None = None) -> Axes:
    """The result of ``bias_variance`` or ``bootstrap_bias_variance`` at each setting, with two Monte Carlo errors."""
    if np.ndim(getattr(parts, "error", 0)) != 1:
        raise DataError("bias_variance needs the result of jb.regression.bias_variance with a list of settings.")
    ax, numeric = axes(ax), parts.settings is not None and np.ndim(parts.settings) == 1
    places = np.asarray(parts.settings, float) if numeric else np.arange(len(parts.error))
    order = np.argsort(places)
    pairs = (np.array([getattr(parts, name), getattr(parts, f"{name}_se")])[:, order] for name in parts._parts)
    lines = [ax.errorbar(places[order], value, 2 * error, marker=".") for value, error in pairs]
    legend(ax, lines, [name.replace("_squared", "²").replace("_plus_", " + ") for name in parts._parts])
    if not numeric:
        ax.set_xticks(places, [literal(name) for name in parts.labels or places])
    elif 0 < 50 * places.min() < places.max():
        ax.set_xscale("log")
    ax.set(xlabel="setting", ylabel="squared error")
    return ax
