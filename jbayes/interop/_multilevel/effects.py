"""What each term adds to the linear predictor, as posterior draws in the user's units. These are what a file holds.

An effect's ``inputs`` are arrays with an entry for each new row, and ``at`` gives the mean and the variance of its
share of η there, given each draw. The variance is that of what the fit has not seen, such as a new group.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes.errors import DataError
from jbayes.interop._encoding import Encoding
from jbayes.results import FAR

if TYPE_CHECKING:
    from jaxtyping import Float, Int

    Share = tuple[Float[np.ndarray, "#draw #outcome row"], Any]

# A time may lie this many steps off an AR(1)'s grid, as the ends of months do.
OFF_GRID = 0.2
Categories = Sequence[Any] | None


@functools.cache
def mixing(count: int) -> Float[np.ndarray, "outcome outcome"]:
    """M with MMᵀ = (I + 11ᵀ)/2, which is the covariance of log odds against one category if all are exchangeable."""
    return (np.eye(count) + (np.sqrt(count + 1) - 1) / count) / np.sqrt(2)


def labelled(name: str, categories: Categories) -> list[str]:
    """A parameter's name, or its name for each category's log odds."""
    return [name] if categories is None else [f"{name}[{category}]" for category in categories]


def holds_dates(encoding: Encoding) -> bool:
    """Whether the term is a bare column of dates."""
    return "dates" in encoding.kinds.values() and len(encoding.kinds) == 1 and "(" not in encoding.formula


def shown_time(time: float, encoding: Encoding) -> str:
    if holds_dates(encoding):
        return str(np.datetime64(round(86_400 * time), "s")).removesuffix("T00:00:00")
    return f"{time:.15g}"


def natural_splines(knots: np.ndarray, x: np.ndarray) -> Float[np.ndarray, "row knot"]:
    """The natural cubic splines that are 1 at one knot and 0 at the others. Beyond the knots they are straight."""
    from scipy.interpolate import CubicSpline

    splines, inside = CubicSpline(knots, np.eye(len(knots)), bc_type="natural"), np.clip(x, knots[0], knots[-1])
    return splines(inside) + (x - inside)[:, None] * splines(inside, 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Coefficients:
    """``sd`` is the scale of those that are shrunk."""

    encoding: Encoding
    intercept: Float[np.ndarray, "draw outcome"] | None
    coef: Float[np.ndarray, "draw outcome column"]
    sd: Float[np.ndarray, " draw"] | None = None

    def inputs(self, rows: Any) -> tuple[np.ndarray, ...]:
        return (rows.design(self.encoding),)

    def at(self, x: np.ndarray) -> Share:
        return np.tensordot(self.coef, x, (2, 1)) + (0 if self.intercept is None else self.intercept[..., None]), 0

    def by_name(self, categories: Categories) -> dict[str, np.ndarray]:
        """The coefficients alone."""
        names = (name for column in self.encoding.names for name in labelled(column, categories))
        return dict(zip(names, self.coef.T.reshape(-1, len(self.coef)), strict=True))

    def parameters(self, categories: Categories) -> dict[str, np.ndarray]:
        levels = () if self.intercept is None else zip(labelled("intercept", categories), self.intercept.T, strict=True)
        return dict(levels) | self.by_name(categories) | ({} if self.sd is None else {"sd(coefficients)": self.sd})


@dataclasses.dataclass(frozen=True, eq=False)
class Offset:
    encoding: Encoding

    def inputs(self, rows: Any) -> tuple[np.ndarray, ...]:
        return (rows.design(self.encoding)[:, 0],)

    def at(self, values: np.ndarray) -> Share:
        return values[None, None], 0

    def parameters(self, categories: Categories) -> dict[str, np.ndarray]:
        return {}


def _label(key: tuple[Any, ...]) -> Any:
    return key[0] if len(key) == 1 else ":".join(map(str, key))


@dataclasses.dataclass(frozen=True, eq=False)
class GroupEffects:
    """Each group is one of ``cells``: a position among the ``levels`` of each of the ``columns``.

    ``terms`` are the slopes that ``encoding`` computes, after ``"1"`` if the groups have intercepts.
    """

    columns: tuple[str, ...]
    levels: tuple[tuple[Any, ...], ...]
    cells: Int[np.ndarray, "group column"]
    encoding: Encoding
    terms: tuple[str, ...]
    correlated: bool
    effects: Float[np.ndarray, "draw outcome group term"]
    covariance: Float[np.ndarray, "draw term term"]

    @property
    def name(self) -> str:
        return ":".join(self.columns)

    @property
    def has_intercept(self) -> bool:
        return len(self.terms) > len(self.encoding.names)

    @property
    def labels(self) -> list[Any]:
        return list(map(_label, self._keys()))

    def _keys(self) -> list[tuple[Any, ...]]:
        return [tuple(levels[k] for levels, k in zip(self.levels, cell, strict=True)) for cell in self.cells.tolist()]

    def inputs(self, rows: Any) -> tuple[np.ndarray, ...]:
        """The position of each row's group, or -1 for a new one; and its slopes."""
        positions = {key: k for k, key in enumerate(self._keys())}
        keys = list(zip(*map(rows.labels, self.columns, self.levels), strict=True))
        rows.unseen[self.name] = {row: _label(key) for row, key in enumerate(keys) if key not in positions}
        slopes = np.pad(rows.design(self.encoding), [(0, 0), (int(self.has_intercept), 0)], constant_values=1)
        return np.array([positions.get(key, -1) for key in keys], int), slopes

    def at(self, groups: np.ndarray, x: np.ndarray) -> Share:
        new = groups < 0
        mean: Any = sum(self.effects[..., k][..., groups] * (x[:, k] * ~new) for k in range(x.shape[1]))
        if not new.any():
            return mean, 0
        products = x[:, :, None] * x[:, None, :] * new[:, None, None]
        return mean, np.maximum(np.tensordot(self.covariance, products, ((1, 2), (1, 2))), 0)[:, None]

    def parameters(self, categories: Categories) -> dict[str, np.ndarray]:
        sds, terms = np.sqrt(np.diagonal(self.covariance, axis1=1, axis2=2)).T, self.terms
        found = {f"sd({term}|{self.name})": sd for term, sd in zip(terms, sds, strict=True)}
        for j, k in itertools.combinations(range(len(terms) * self.correlated), 2):
            found[f"cor({terms[j]},{terms[k]}|{self.name})"] = self.covariance[:, j, k] / (sds[j] * sds[k])
        return found


@dataclasses.dataclass(frozen=True, eq=False)
class Smooth:
    """The natural cubic spline with these ``heights`` at the ``knots``."""

    name: str
    encoding: Encoding
    knots: Float[np.ndarray, " knot"]
    heights: Float[np.ndarray, "draw outcome knot"]
    sd: Float[np.ndarray, " draw"]

    def inputs(self, rows: Any) -> tuple[np.ndarray, ...]:
        x, (low, high) = rows.design(self.encoding)[:, 0], self.knots[[0, -1]]
        rows.flag(np.maximum(low - x, x - high) > np.array([[0], [FAR * (high - low)]]))
        return (x,)

    def at(self, x: np.ndarray) -> Share:
        return np.tensordot(self.heights, natural_splines(self.knots, x), (2, 1)), 0

    def parameters(self, categories: Categories) -> dict[str, np.ndarray]:
        return {f"sd({self.name})": self.sd}


@dataclasses.dataclass(frozen=True, eq=False)
class Series:
    """A latent AR(1), or without ``rho`` a random walk, at the ``times`` of the fit. ``steps`` counts them in steps."""

    name: str
    encoding: Encoding
    times: Float[np.ndarray, " time"]
    steps: Float[np.ndarray, " time"]
    states: Float[np.ndarray, "draw outcome time"]
    sd: Float[np.ndarray, " draw"]
    rho: Float[np.ndarray, " draw"] | None

    def inputs(self, rows: Any) -> tuple[np.ndarray, ...]:
        times = np.nan_to_num(rows.design(self.encoding)[:, 0], nan=self.times[0])
        inside, step = np.clip(times, *self.times[[0, -1]]), np.ptp(self.times) / self.steps[-1]
        steps = np.interp(inside, self.times, self.steps) + (times - inside) / step
        if self.rho is None:
            return (steps,)
        if (off := np.abs(steps - np.round(steps)) > 2 * OFF_GRID).any():
            time, place = shown_time(times[np.argmax(off)], self.encoding), rows.table.where(np.argmax(off))
            raise DataError(f"The time {time} on {place} lies between two steps of {self.name}, which are {step:.4g}.")
        return (np.round(steps),)

    def at(self, steps: np.ndarray) -> Share:
        """A Markov chain at any time depends only on the known states on either side of it.

        The step from the earlier one is a prior, and the step to the later one an observation, as in a Kalman filter.
        Before the first time the chain runs backward, by the same law.
        """
        before = np.maximum(np.searchsorted(self.steps, steps, "right") - 1, 0)
        after = np.minimum(before + 1, len(self.steps) - 1)
        kept, variance = self._transition(np.abs(steps - self.steps[before]))
        mean, between = kept * self.states[..., before], (self.steps[before] < steps) & (steps < self.steps[after])
        if between.any():
            onward, noise = self._transition(np.where(between, self.steps[after] - steps, 1))
            gain = between * variance * onward / (onward**2 * variance + noise)
            mean, variance = mean + gain * (self.states[..., after] - onward * mean), (1 - gain * onward) * variance
        return mean, variance * self.sd[:, None, None] ** 2

    def _transition(self, steps: np.ndarray) -> tuple[Any, Any]:
        """How much of a state is kept after so many steps, and the variance that is added, in units of sd²."""
        if self.rho is None:
            return 1, steps
        kept = self.rho[:, None, None] ** steps
        return kept, 1 - kept**2

    def parameters(self, categories: Categories) -> dict[str, np.ndarray]:
        return {f"sd({self.name})": self.sd} | ({} if self.rho is None else {f"rho({self.name})": self.rho})


Effect = Coefficients | Offset | GroupEffects | Smooth | Series
