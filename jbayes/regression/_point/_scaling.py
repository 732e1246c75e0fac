"""The coordinates that the solvers work in, in which no column has units, and what the solvers take and give."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jbayes._linalg.rows import RowSummary
from jbayes.regression._point._tools import nonzero
from jbayes.regression._problem import column_scales

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float


class Options(NamedTuple):
    prior: str
    intercept: bool
    standardize: bool
    num_penalties: int

    def grid(self, top: Array) -> Float[Array, " path"]:
        """Falling penalties. At ``top``, a Laplace prior zeroes everything and a Gaussian one about halves the fit."""
        first, last = (0, -3) if self.prior == "laplace" else (3, -4)
        return nonzero(lax.stop_gradient(top)) * jnp.logspace(first, last, self.num_penalties, dtype=top.dtype)


class Solution(NamedTuple):
    """One problem's answer in the caller's units. ``valid`` is false if the data were not finite."""

    coef: Float[Array, "*path m"]
    intercept: Float[Array, "*path"]
    objective: Float[Array, "*path"]
    optimality: Float[Array, "*path"]
    converged: Bool[Array, "*path"]
    valid: Bool[Array, ""]

    def checked(self) -> Solution:
        """With every number of an invalid problem NaN. A problem whose answer overflows is invalid."""
        coef, intercept, objective, optimality, converged, valid = self
        valid &= jnp.isfinite(coef).all() & jnp.isfinite(intercept).all() & jnp.isfinite(objective).all()
        converged &= valid & (optimality <= jnp.finfo(coef.dtype).eps ** 0.5)
        coef, intercept, objective, optimality = (jnp.where(valid, part, jnp.nan) for part in self[:4])
        return Solution(coef, intercept, objective, lax.stop_gradient(optimality), converged, valid)


class Scaling(NamedTuple):
    """The columns (x - center) / unit have a weighted mean square of 1, where they are ``used``.

    A column is not used if the intercept accounts for it, or if it is 0. The prior is on ``scale`` × coefficient.
    ``root`` is a root of the scatter about the centre.
    """

    weight: Float[Array, ""]
    center: Float[Array, " m"]
    unit: Float[Array, " m"]
    scale: Float[Array, " m"]
    used: Bool[Array, " m"]
    valid: Bool[Array, ""]
    root: Float[Array, "k m"]

    @property
    def rows(self) -> Float[Array, "k m"]:
        """A root of the weighted Gram matrix of the working columns, with columns of norm 1 or 0."""
        return jnp.where(self.used & self.valid, self.root * (lax.rsqrt(lax.stop_gradient(self.weight)) / self.unit), 0)

    @property
    def target(self) -> Float[Array, " k"]:
        """The same for y as one column. A constant y is not masked, because the fit still depends on it."""
        return self._replace(used=jnp.ones(1, bool)).rows[:, 0]

    @property
    def sizes(self) -> Float[Array, " m"]:
        """The size of each working column before it was centred, which is what its rounding error is relative to."""
        return lax.stop_gradient(jnp.where(self.used & self.valid, jnp.hypot(1, self.center / self.unit), 1))


def scaling_of(columns: RowSummary, intercept: bool, standardize: bool) -> Scaling:
    variance = (columns.root**2).sum(0) / columns.weight
    scale, varies = column_scales(columns.mean, variance, standardize)
    square = lax.stop_gradient(variance if intercept else variance + columns.mean**2)
    used = varies if intercept else square > 0
    underflows = (variance == 0) & (columns.root != 0).any(0)
    valid = (jnp.isfinite(square) & ~underflows).all() & (columns.weight > 0)
    center = columns.mean if intercept else jnp.zeros_like(square)
    unit = jnp.sqrt(jnp.where(used, square, 1))
    return Scaling(columns.weight, center, unit, scale, used, valid, columns.rows(intercept))


def follow_path(step: Callable[[Any, Array], tuple[Any, Any]], start: Any, penalty: Float[Array, " path"]) -> Any:
    """Scan ``step`` over the penalties from the largest down, and give its outputs in the caller's order."""
    penalty = lax.stop_gradient(penalty)
    if len(penalty) == 1:
        return jax.tree.map(lambda leaf: leaf[None], step(start, penalty[0])[1])
    order = jnp.argsort(-penalty)
    return jax.tree.map(lambda leaf: leaf[jnp.argsort(order)], lax.scan(step, start, penalty[order])[1])
