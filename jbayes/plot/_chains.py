"""Figures of Markov chains and of their draws. Trace and rank plots are ArviZ's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import ndtri

from jbayes import markov
from jbayes.errors import DataError
from jbayes.plot._axes import axes, legend, literal, require_single
from jbayes.validation import NUM_DRAWS, Calibration, Crosscheck

if TYPE_CHECKING:
    from jaxtyping import ArrayLike
    from matplotlib.axes import Axes

_MOST_STATES, _MOST_LABELLED_STATES, _MOST_COMPONENTS, _MOST_CURVES = 30, 6, 30, 8
# An arrow bows out by half of this share of its length.
_BOW = 0.22


def transitions(matrix: ArrayLike, labels: Sequence[Any] | None = None, *, ax: Axes | None = None) -> Axes:
    """The graph of a transition matrix of up to 30 states. The wider an arrow, the likelier its step."""
    require_single(markov.is_irreducible(matrix), 0, "matrix")
    steps = np.asarray(matrix, float)
    count, names = len(steps), range(len(steps)) if labels is None else labels
    if count > _MOST_STATES or len(names) != count:
        raise DataError(f"transitions draws up to {_MOST_STATES} states, and needs a label for each of the {count}.")
    ax, places = axes(ax), -np.exp(-2j * np.pi * np.arange(count) / count)
    radius = min(0.2, 1.4 / count)
    from matplotlib.patches import Circle, FancyArrowPatch

    def point(z: complex) -> tuple[float, float]:
        return z.real, z.imag

    nodes = [ax.add_patch(Circle(point(z), radius, facecolor="#dbe9f6", edgecolor="C0", zorder=3)) for z in places]
    for z, name in zip(places, names, strict=True):
        ax.text(*point(z), literal(name), ha="center", va="center", zorder=4)
    for i, j in zip(*np.nonzero(steps), strict=True):
        a, b = places[i], places[j]
        style: Any = dict(color="0.35", linewidth=0.4 + 2.2 * steps[i, j])
        if i == j:
            ax.add_patch(Circle(point(a * (1 + 1.3 * radius)), 0.7 * radius, fill=False, **style))
            middle = a * (1 + 2 * radius + 0.14)
        else:
            shape: Any = dict(arrowstyle="-|>", mutation_scale=13, connectionstyle=f"arc3,rad={-_BOW}")
            ax.add_patch(FancyArrowPatch(point(a), point(b), patchA=nodes[i], patchB=nodes[j], **shape, **style))
            # Two fifths of the way along, where crossing arrows do not have their labels.
            middle = a + (b - a) * (0.4 + 0.48j * _BOW)
        if count <= _MOST_LABELLED_STATES:
            backing = dict(facecolor="white", edgecolor="none", pad=1)
            ax.text(*point(middle), f"{steps[i, j]:.2g}", ha="center", va="center", fontsize="small", bbox=backing)
    margin = 2 * radius + 0.3
    ax.set(xlim=(-1 - margin, 1 + margin), ylim=(places.imag.min() - margin, places.imag.max() + margin), aspect=1)
    ax.set_axis_off()
    return ax


def crosscheck(result: Crosscheck, *, ax: Axes | None = None) -> Axes:
    """The median and central 90% of the draws and of NUTS, in NUTS's sds from its mean.

    Of more than 30 components, it shows those that differ most.
    """
    table = result.table
    largest = table.filter(like="z_").abs().max(axis=1).to_numpy()
    table = table.iloc[np.sort(np.argsort(-largest, kind="stable")[:_MOST_COMPONENTS])]
    ax, rows, lines = axes(ax), np.arange(len(table)), []
    center, unit = table["nuts_mean"].to_numpy(), np.where(table["nuts_sd"] > 0, table["nuts_sd"], 1)
    for prefix, shift in (("", -0.13), ("nuts_", 0.13)):
        low, median, high = ((table[prefix + name].to_numpy() - center) / unit for name in ("q5", "median", "q95"))
        lines.append(ax.errorbar(median, rows + shift, xerr=[median - low, high - median], fmt="o", markersize=4))
    legend(ax, lines, ["jbayes", "NUTS"], loc="center left", bbox_to_anchor=(1, 0.5))
    ax.set_yticks(rows, [literal(": ".join(map(str, n)) if isinstance(n, tuple) else n) for n in table.index])
    ax.set(ylim=(len(rows) - 0.5, -0.5), xlabel="sds from the mean of NUTS", title=f"Cross-check: {result.verdict}")
    return ax


def calibration(result: Calibration, *, ax: Axes | None = None) -> Axes:
    """How far the distribution of the true values' ranks is from uniform, for up to 8 quantities, the worst first.

    A right sampler is within the band at 99% of the levels. A bump means a shift, and a wave a wrong spread.
    """
    names = sorted(result.ranks, key=result.p_values.__getitem__)[:_MOST_CURVES]
    ax, cuts = axes(ax), np.arange(NUM_DRAWS + 2)
    levels, count = cuts / cuts[-1], len(result.ranks[names[0]])
    reach = ndtri(0.995) * np.sqrt(levels * (1 - levels) / count)
    ax.fill_between(levels, -reach, reach, color="0.9")
    lines = [ax.plot(levels, (result.ranks[name][:, None] < cuts).mean(0) - levels)[0] for name in names]
    legend(ax, lines, names, loc="center left", bbox_to_anchor=(1, 0.5))
    ax.set(xlabel="level of the posterior quantile", ylabel="share of true values below it, less the level")
    ax.set_title("Calibrated" if result.calibrated else "Not calibrated")
    return ax
