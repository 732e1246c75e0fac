"""A regression in the eigenbasis of its design, where the evidence and a Gibbs sweep cost O(M) whatever N is.

Here Φ is the design with its rows times √weight, its columns scaled, and their means removed if there is an intercept.
Then Φ = U √Λ Vᵀ, and y enters only through c = Uᵀy and the residual ‖y - Uc‖².
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import lax

from jbayes._core.records import record, static
from jbayes.regression._problem import column_scales

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

    # The total weight, the column means, and rows whose scatter is that of the data about those means.
    Centered = tuple[Float[Array, ""], Float[Array, " m"], Float[Array, "n m"]]


@record
class Design:
    """What depends on x and the weights alone. An eigenvalue is exactly 0 where the data say nothing."""

    weight: Float[Array, ""]
    offset: Float[Array, " m"]
    scale: Float[Array, " m"]
    rotation: Float[Array, "m k"]
    eigenvalues: Float[Array, " k"]
    intercept: bool = static()

    @property
    def dof(self) -> Array:
        """The number of observations, less the one that the intercept uses up."""
        return self.weight - self.intercept

    @property
    def rank(self) -> Array:
        return jnp.sum(self.eigenvalues > 0, axis=-1).astype(self.eigenvalues.dtype)


@record
class Response:
    """What depends on y too. The residual is exactly 0 if the fit is exact, and NaN if the data are not finite."""

    offset: Float[Array, ""]
    projection: Float[Array, " k"]
    residual: Float[Array, ""]

    @property
    def total(self) -> Array:
        """‖y‖², about its mean if there is an intercept."""
        return self.residual + jnp.sum(self.projection**2, axis=-1)


def over_eigenvalues(values: Array, eigenvalues: Array) -> Array:
    """values / λ, and 0 where λ is."""
    return jnp.where(eigenvalues > 0, values / jnp.where(eigenvalues > 0, eigenvalues, 1), 0)


def _restore_mean(centered: Centered, intercept: bool) -> Array:
    """Without an intercept the mean counts, and one more row puts it back into the scatter."""
    weight, mean, rows = centered
    return rows if intercept else jnp.concatenate([rows, jnp.sqrt(weight) * mean[None]])


def scaled_rows(centered: Centered, intercept: bool, standardize: bool) -> tuple[Array, Array]:
    """Φ, and the column scales."""
    weight, mean, rows = centered
    # In units of its largest entry, no column's squares overflow or underflow.
    unit = lax.stop_gradient(jnp.max(jnp.abs(rows), axis=0, initial=0))
    unit = jnp.where(unit > 0, unit, 1)
    scale, varies = column_scales(mean / unit, jnp.sum((rows / unit) ** 2, axis=0) / weight, standardize)
    scale = scale * unit if standardize else scale
    rows = rows - lax.stop_gradient(jnp.where(varies, 0, rows))
    return _restore_mean((weight, mean, rows), intercept) / scale, scale


def target_rows(centered: Centered, intercept: bool) -> Array:
    """The y that goes with Φ, from the centred y as one column."""
    return _restore_mean(centered, intercept)[:, 0]


def _can_square(size: Array, values: Array) -> Array:
    """Whether ``size``, a sum of squares that includes those of ``values``, is finite and has not lost them."""
    limits = jnp.finfo(size.dtype)
    return jnp.isfinite(size) & ((size > limits.tiny / limits.eps**2) | (values == 0).all())


@record
class Factors:
    """A design with its left singular vectors U, and whether they span every y."""

    design: Design
    left: Float[Array, "n k"]
    saturated: Bool[Array, ""]


def decompose(centered: Centered, num_rows: Any, intercept: bool, standardize: bool) -> Factors:
    """The singular value decomposition of Φ, which keeps its digits however ill-conditioned Φ is."""
    weight, mean, _ = centered
    rows, scale = scaled_rows(centered, intercept, standardize)
    rows = lax.stop_gradient(rows)
    finite = _can_square(jnp.sum(rows**2), rows) & jnp.isfinite(scale).all() & (weight > 0)
    rows = jnp.where(finite, rows, 0)
    # With the largest columns first, the small singular values keep their relative accuracy.
    norms = jnp.linalg.norm(rows, axis=0)
    order = jnp.argsort(-norms)
    left, singular, right = jnp.linalg.svd(rows[:, order], full_matrices=False)
    rotation = right.T[jnp.argsort(order)]
    # A direction is noise if rounding in its columns, as given or in the factorisation, could have made it.
    given = jnp.where(norms > 0, jnp.sqrt(weight) * jnp.abs(mean) / scale, 0)
    noise = jnp.finfo(rows.dtype).eps * (2 * given + 4 * max(rows.shape) ** 0.5 * norms)
    real = singular > jnp.linalg.norm(rotation * noise[:, None], axis=0)
    real &= (jnp.cumsum(real) <= num_rows - intercept) & (jnp.abs(rotation).T @ norms > 0)
    eigenvalues = jnp.where(finite, jnp.where(real, singular**2, 0), jnp.nan)
    design = Design(weight, mean * intercept, scale, rotation, eigenvalues, intercept)
    return Factors(design, jnp.where(real, left, 0), real.sum() >= num_rows - intercept)


def project(factors: Factors, centered: Centered) -> Response:
    """The response of one y. Its residual is formed row by row, never as a difference of sums of squares."""
    weight, mean, _ = centered
    y = target_rows(centered, factors.design.intercept)
    projection = y @ factors.left
    residual = jnp.sum((y - factors.left @ projection) ** 2)
    size = residual + jnp.sum(projection**2) + weight * mean[0] ** 2
    exact = factors.saturated | (residual <= (16 * jnp.finfo(y.dtype).eps) ** 2 * size)
    finite = _can_square(size, y) & jnp.isfinite(factors.design.eigenvalues.sum()) & (weight > 0)
    residual = jnp.where(finite, jnp.where(exact, 0, residual), jnp.nan)
    return Response(mean[0] * factors.design.intercept, projection, residual)
