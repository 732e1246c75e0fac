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


class Solution(NamedTuple):
    """One problem's answer in the caller's units. ``valid`` is false if the data were not finite."""

    coef: Float[Array, "*path m"]
    intercept: Float[Array, "*path"]
    objective: Float[Array, "*path"]
    optimality: Float[Array, "*path"]
    converged: Bool[Array, "*path"]
    valid: Bool[Array, ""]


class Scaling(NamedTuple):
    """The columns (x - center) / unit have a weighted mean square of 1, where they are ``used``.

    A column is not used if the intercept accounts for it, or if it is 0. The prior is on ``scale`` × coefficient.
    """

    weight: Float[Array, ""]
    center: Float[Array, " m"]
    unit: Float[Array, " m"]
    scale: Float[Array, " m"]
    used: Bool[Array, " m"]
    valid: Bool[Array, ""]


def scaling_of(columns: RowSummary, intercept: bool, standardize: bool) -> Scaling:
    variance = (columns.root**2).sum(0) / columns.weight
    scale, varies = column_scales(columns.mean, variance, standardize)
    square = lax.stop_gradient(variance if intercept else variance + columns.mean**2)
    used = varies if intercept else square > 0
    underflows = (variance == 0) & (columns.root != 0).any(0)
    valid = (jnp.isfinite(square) & ~underflows).all() & (columns.weight > 0)
    center = columns.mean if intercept else jnp.zeros_like(square)
    return Scaling(columns.weight, center, jnp.sqrt(jnp.where(used, square, 1)), scale, used, valid)


def working_rows(columns: RowSummary, scaling: Scaling, intercept: bool) -> Float[Array, "k m"]:
    """A root of the weighted Gram matrix of the working columns, with columns of norm 1 or 0."""
    root = columns.rows(intercept)
    return jnp.where(
        scaling.used & scaling.valid, root * (lax.rsqrt(lax.stop_gradient(scaling.weight)) / scaling.unit), 0
    )


def working_target(response: RowSummary, level: Scaling, intercept: bool) -> Float[Array, " k"]:
    """The y that goes with :func:`working_rows`. A constant y is not masked, because the fit still depends on it."""
    return working_rows(response, level._replace(used=jnp.ones(1, bool)), intercept)[:, 0]


def rounding_sizes(scaling: Scaling) -> Float[Array, " m"]:
    """The size of each working column before it was centred, which is what its rounding error is relative to."""
    return jnp.where(scaling.used & scaling.valid, jnp.hypot(1, scaling.center / scaling.unit), 1)


def penalty_grid(top: Array, options: Options) -> Float[Array, " path"]:
    """Falling penalties. At ``top``, a Laplace prior zeroes everything and a Gaussian one about halves the fit."""
    first, last = (0, -3) if options.prior == "laplace" else (3, -4)
    return nonzero(lax.stop_gradient(top)) * jnp.logspace(first, last, options.num_penalties, dtype=top.dtype)


def follow_path(step: Callable[[Any, Array], tuple[Any, Any]], start: Any, penalty: Float[Array, " path"]) -> Any:
    """Scan ``step`` over the penalties from the largest down, and give its outputs in the caller's order."""
    penalty = lax.stop_gradient(penalty)
    if len(penalty) == 1:
        return jax.tree.map(lambda leaf: leaf[None], step(start, penalty[0])[1])
    order = jnp.argsort(-penalty)
    return jax.tree.map(lambda leaf: leaf[jnp.argsort(order)], lax.scan(step, start, penalty[order])[1])


def finished(solution: Solution) -> Solution:
    """Make every number of an invalid problem NaN. A problem whose answer overflows is invalid."""
    coef, intercept, objective, optimality, converged, valid = solution
    valid &= jnp.isfinite(coef).all() & jnp.isfinite(intercept).all() & jnp.isfinite(objective).all()
    converged &= valid & (optimality <= jnp.finfo(coef.dtype).eps ** 0.5)
    coef, intercept, objective, optimality = (jnp.where(valid, part, jnp.nan) for part in solution[:4])
    return Solution(coef, intercept, objective, lax.stop_gradient(optimality), converged, valid)
