"""Figures of closed-form distributions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import expit

from jbayes import circular, conjugate
from jbayes._core.inputs import as_count, as_positive, label
from jbayes.errors import DataError
from jbayes.plot._axes import axes, column, legend, literal

if TYPE_CHECKING:
    from jaxtyping import ArrayLike
    from matplotlib.axes import Axes

# Densities are differences of quantiles at these levels, which every entry of every distribution has.
_LEVELS = expit(np.linspace(-7, 7, 161))


def update(
    prior: conjugate.Distribution,
    *posteriors: conjugate.Distribution,
    variable: str | None = None,
    index: int | tuple[int, ...] = (),
    ax: Axes | None = None,
) -> Axes:
    """A conjugate prior and its posteriors. ``variable`` and ``index`` pick one number, where there are several."""
    steps, ax = [prior, *posteriors], axes(ax)
    if not all(isinstance(step, conjugate.Distribution) and not step.batch_shape for step in steps):
        raise DataError("update draws distributions from jb.conjugate, each of one problem. Index a batch first.")
    names = ["prior", *(["posterior"] if len(posteriors) == 1 else (f"update {k}" for k in range(1, len(steps))))]
    styles = [dict(color="0.45", linestyle="--"), *({} for _ in posteriors)]
    if isinstance(prior, conjugate.Hypotheses):
        lines = [ax.plot(s.values, s.probabilities, marker="o", **own)[0] for s, own in zip(steps, styles, strict=True)]  # type: ignore[attr-defined]
        ax.set(xlabel="hypothesis", ylabel="probability")
    else:
        variable = variable or next(iter(prior._variables))
        quantiles = [_quantiles(step, variable, index) for step in steps]
        densities = [np.diff(_LEVELS) / np.maximum(np.diff(q), 1e-300) for q in quantiles]
        lines = [
            ax.plot((q[1:] + q[:-1]) / 2, d, **own)[0] for q, d, own in zip(quantiles, densities, styles, strict=True)
        ]
        # A vague prior may reach far, or have a pole, so the view is set by the posteriors.
        ends = np.array(quantiles[1:] or quantiles)[:, [0, -1]]
        peak = max(density[30:-30].max() for density in densities[1:] or densities)
        low, high = ends.min() - np.ptp(ends), ends.max() + np.ptp(ends)
        view = max(low, np.min(quantiles)), min(high, np.max(quantiles))
        name = label(variable, tuple(np.atleast_1d(np.array(index, int))))
        ax.set(xlim=view, ylim=(0, 1.25 * peak), xlabel=literal(name), ylabel="density")
    legend(ax, lines, names)
    return ax


def _quantiles(distribution: Any, variable: str, index: Any) -> np.ndarray:
    if variable not in distribution._variables:
        raise DataError(f"variable must be one of {', '.join(map(repr, distribution._variables))}, not {variable!r}.")
    found = [distribution.quantile(level) for level in _LEVELS]
    try:
        return np.array([(own[variable] if isinstance(own, dict) else own)[index].item() for own in found])
    except (IndexError, ValueError):
        raise DataError(f"index={index!r} does not pick one entry of {variable}.") from None


def rose(
    angles: ArrayLike,
    result: circular.Fit | circular.Posterior | None = None,
    *,
    period: float | None = None,
    bins: int = 24,
    ax: Axes | None = None,
) -> Axes:
    """A circular histogram whose areas are the shares of the angles, with a fitted density. ``ax`` must be polar.

    Radians run anticlockwise from the right. With a ``period``, by default the result's, they run as on a clock.
    """
    if period is None and result is not None and not result._circle.signed:
        period = float(result._circle.period)
    turn = 2 * np.pi if period is None else float(as_positive("period", period))
    radians, count = column("angles", angles) % turn * (2 * np.pi / turn), as_count("bins", bins, 2)
    heights, edges = np.histogram(radians, count, (0, 2 * np.pi), density=True)
    ax = axes(ax, projection="polar")
    if ax.name != "polar":
        raise DataError('rose needs polar axes, as from plt.subplots(subplot_kw={"projection": "polar"}).')
    ax.bar(edges[:-1], np.sqrt(heights), np.diff(edges), align="edge", alpha=0.55, edgecolor="white")
    if result is not None:
        around = np.linspace(0, 2 * np.pi, 361)
        model = result.predictive() if isinstance(result, circular.Posterior) else result
        ax.plot(
            around, np.sqrt(np.exp(model.log_density(around * turn / (2 * np.pi))) * turn / (2 * np.pi)), color="C1"
        )
    if period is None:
        ax.set_xticks(np.arange(4) * np.pi / 2, ["0", "π/2", "π", "-π/2"])
    else:
        ticks = 12 if turn == 12 else 8
        ax.set(theta_zero_location="N", theta_direction=-1)
        ax.set_xticks(np.arange(ticks) * 2 * np.pi / ticks, [f"{k * turn / ticks:.4g}" for k in range(ticks)])
    ax.set_yticks([])
    return ax
