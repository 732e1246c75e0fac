"""Figures of functions of one input."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes import regression
from jbayes._core.inputs import as_probability
from jbayes.basis import Basis
from jbayes.errors import DataError
from jbayes.plot._axes import axes, column, grid, legend, name_of, require_single

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike
    from matplotlib.axes import Axes

    from jbayes.results import Prediction


def fit(result: Any, x: ArrayLike, y: ArrayLike | None = None, *, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """The curve of a regression, Gaussian process or comparison over the range of ``x``, with any data ``y``.

    The inner band holds the curve with probability ``level``, and the outer one a new observation.
    """
    points, level = grid(x), float(as_probability("level", level))
    found = result.predict(points)
    if y is not None and len(column("y", y)) != len(column("x", x)):
        raise DataError("x and y must be equally long.")
    require_single(getattr(found, "location", found), 2 if hasattr(found, "location") else 1, "fit")
    ax = axes(ax)
    if y is not None:
        ax.plot(column("x", x), column("y", y), ".", color="0.25", markersize=4, zorder=3)
    if hasattr(found, "location"):
        bands(ax, points, found, level)
    else:
        ax.plot(points, found)
    ax.set(xlabel=name_of(x, "x"), ylabel=name_of(y, "y"))
    return ax


def bands(ax: Any, points: np.ndarray, prediction: Prediction, level: float) -> None:
    (line,) = ax.plot(points, prediction.mean)
    shades = [
        ax.fill_between(points, *prediction.interval(level, latent=latent), color=line.get_color(), alpha=alpha, lw=0)
        for latent, alpha in ((True, 0.3), (False, 0.12))
    ]
    percent = f"{100 * level:g}%"
    legend(ax, [line, *shades], ["mean", f"curve, {percent}", f"new observation, {percent}"])


def curves(key: Array, result: Any, x: ArrayLike, *, num_draws: int = 20, ax: Axes | None = None) -> Axes:
    """Curves drawn from the posterior of a regression or Gaussian process, over the range of ``x``."""
    drawn = result.sample_curves(key, points := grid(x), num_draws)
    require_single(drawn, 2, "fit")
    ax = axes(ax)
    ax.plot(points, drawn.T, color="C0", alpha=0.45, linewidth=0.9)
    ax.set(xlabel=name_of(x, "x"), ylabel="curve")
    return ax


def basis(features: Basis, x: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Each function of a basis over the range of ``x``, from which it learns if it has not yet."""
    learned, points = features.learn(column("x", x)), grid(x)
    require_single(values := learned(points), 2, "basis")
    ax = axes(ax)
    ax.plot(points, values)
    ax.set(xlabel=name_of(x, "x"), ylabel="φ(x)")
    return ax


def equivalent_kernel(result: regression.Fit, at: ArrayLike, x: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """The weight that the prediction at each point of ``at`` puts on a target anywhere in the range of ``x``."""
    places, points = column("at", np.atleast_1d(at)), grid(x)
    require_single(weights := regression.equivalent_kernel(result, places, points), 2, "fit")
    ax = axes(ax)
    ax.axhline(0, color="0.8", linewidth=0.8)
    lines = ax.plot(points, weights.T)
    for line, place in zip(lines, places, strict=True):
        ax.axvline(place, color=line.get_color(), linestyle=":", linewidth=0.8)
    legend(ax, lines, [f"at {place:.4g}" for place in places])
    ax.set(xlabel=name_of(x, "x"), ylabel="weight")
    return ax
