"""A regression in the eigenbasis of its design, where the evidence and a Gibbs sweep cost O(M) whatever N is.

Here Φ is the design with its rows times √weight, its columns scaled, and their means removed if there is an intercept.
Then Φ = U √Λ Vᵀ, and y enters only through c = Uᵀy and the residual ‖y - Uc‖².
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import lax

from jbayes._core.precision import array_module
from jbayes._core.records import record, static
from jbayes._linalg.gram import Scatter
from jbayes._linalg.rows import RowSummary, center_rows
from jbayes.regression._problem import column_scales

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float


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

    @property
    def has_complement(self) -> bool:
        """Whether some directions of the weights lie across the rotation."""
        return self.rotation.shape[1] < self.rotation.shape[0]

    @property
    def root(self) -> Float[Array, "k m"]:
        """√Λ Vᵀ: rows that stand for Φ, with the projection in place of y."""
        return array_module().sqrt(self.eigenvalues)[:, None] * self.rotation.T

    def scaled(self, rows: Float[Array, "p m"]) -> Float[Array, "p m"]:
        """Rows of features as the prior sees them."""
        return (rows - self.offset) / self.scale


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


def scaled_rows(centered: RowSummary, intercept: bool, standardize: bool) -> tuple[Array, Array]:
    """Φ, and the column scales."""
    weight, mean, rows = centered
    # In units of its largest entry, no column's squares overflow or underflow.
    unit = lax.stop_gradient(jnp.max(jnp.abs(rows), axis=0, initial=0))
    unit = jnp.where(unit > 0, unit, 1)
    scale, varies = column_scales(mean / unit, jnp.sum((rows / unit) ** 2, axis=0) / weight, standardize)
    scale = scale * unit if standardize else scale
    rows = rows - lax.stop_gradient(jnp.where(varies, 0, rows))
    return RowSummary(weight, mean, rows).rows(intercept) / scale, scale


def target_rows(y: Float[Array, " n"], weights: Array | None, intercept: bool) -> Array:
    """The y that goes with Φ."""
    return center_rows(y[:, None], weights).rows(intercept)[:, 0]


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


def decompose(centered: RowSummary, num_rows: Any, intercept: bool, standardize: bool) -> Factors:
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


def project(factors: Factors, centered: RowSummary) -> Response:
    """The response of one y. Its residual is formed row by row, never as a difference of sums of squares."""
    weight, mean, _ = centered
    y = centered.rows(factors.design.intercept)[:, 0]
    projection = y @ factors.left
    residual = jnp.sum((y - factors.left @ projection) ** 2)
    size = residual + jnp.sum(projection**2) + weight * mean[0] ** 2
    exact = factors.saturated | (residual <= (16 * jnp.finfo(y.dtype).eps) ** 2 * size)
    finite = _can_square(size, y) & jnp.isfinite(factors.design.eigenvalues.sum()) & (weight > 0)
    residual = jnp.where(finite, jnp.where(exact, 0, residual), jnp.nan)
    return Response(mean[0] * factors.design.intercept, projection, residual)


def response_map(factors: Factors, weights: Any) -> Float[Array, "n k+1"]:
    """The matrix that takes y as it was given to its projection and, last, its mean."""
    xp, total = array_module(), factors.design.weight
    rows = xp.sqrt(weights)[:, None] * factors.left[: len(weights)]
    of_mean = xp.sqrt(total) * factors.left[len(weights) :].sum(0) - rows.sum(0)
    return xp.column_stack([rows + xp.outer(weights / total, of_mean), weights / total])


def from_products(design: Design, products: Float[Array, "*b k+1"], squares: Array) -> tuple[Response, Array]:
    """The responses from y times ``response_map`` and from Σ w y², and whether each can be trusted."""
    xp, limits = array_module(), jnp.finfo(squares.dtype)
    projection, offset = products[..., :-1], products[..., -1] * design.intercept
    residual = squares - design.weight * offset**2 - xp.einsum("...k,...k", projection, projection)
    safe = (residual > _lost_in_subtraction(squares, design.weight)) & (squares > limits.tiny / limits.eps**2)
    return Response(offset, projection, residual), safe & xp.isfinite(design.eigenvalues.sum())


def _lost_in_subtraction(size: Array, weight: Array) -> Array:
    """The least residual to take from a difference of this size. Its rounding reaches the log evidence times N / 2."""
    xp = array_module()
    return xp.sqrt(jnp.finfo(size.dtype).eps * xp.maximum(weight, 1)) * size


def from_root(
    summary: RowSummary, num_rows: Any, num_merges: Any, intercept: bool, standardize: bool
) -> tuple[Design, Response]:
    """The spectrum from a summary of the rows [φ(x), y].

    Each merge has rounded the root anew, which gives dependent columns an eigenvalue, and an exact fit a residual.
    """
    weight, mean, root = summary
    rounding = num_merges * (4 * jnp.finfo(root.dtype).eps) ** 2
    factors = decompose(RowSummary(weight, mean[:-1], root[:, :-1]), num_rows, intercept, standardize)
    eigenvalues, squares = factors.design.eigenvalues, factors.design.rotation**2
    lost = eigenvalues <= rounding * (squares @ eigenvalues) @ squares
    design = dataclasses.replace(factors.design, eigenvalues=jnp.where(lost, 0, eigenvalues))
    factors = Factors(design, jnp.where(lost, 0, factors.left), factors.saturated & ~(lost & (eigenvalues > 0)).any())
    response = project(factors, RowSummary(weight, mean[-1:], root[:, -1:]))
    exact = response.residual <= rounding * response.total
    return design, dataclasses.replace(response, residual=jnp.where(exact, 0, response.residual))


def from_scatter(scatter: Scatter, intercept: bool, standardize: bool) -> tuple[Design, Response, Bool[Array, "*b"]]:
    """The spectrum from the eigenvalues of ΦᵀΦ, and whether it can be trusted. It takes leading batch axes."""
    xp, limits = array_module(), jnp.finfo(scatter.mean.dtype)
    weight, mean, products = scatter.weight[..., None], scatter.mean, scatter.products
    variance = products.diagonal(0, -2, -1) / weight
    scale, varies = column_scales(mean[..., :-1], variance[..., :-1], standardize)
    always = xp.ones_like(weight)
    kept, inverse = xp.concatenate([varies, always], -1), xp.concatenate([1 / scale, always], -1)
    products = products * _outer(kept * inverse)
    if not intercept:
        products += weight[..., None] * _outer(mean * inverse)
    finite = xp.isfinite(products).all((-2, -1))
    gram, cross, total = products[..., :-1, :-1], products[..., -1:, :-1], products[..., -1, -1]
    eigenvalues, rotation = xp.linalg.eigh(xp.where(finite[..., None, None], gram, 0))
    live = xp.arange(gram.shape[-1]) >= (gram.diagonal(0, -2, -1) == 0).sum(-1, keepdims=True)
    divisor = xp.where(live, eigenvalues, xp.inf)
    projection = (cross @ rotation)[..., 0, :] / xp.sqrt(divisor)
    residual = total - (projection**2).sum(-1)

    largest = eigenvalues[..., -1]
    conditioned = divisor.min(-1) > limits.eps**0.375 * largest
    rounding = _lost_in_subtraction(total + largest * (projection**2 / divisor).sum(-1), scatter.weight)
    safe = finite & conditioned & (residual > rounding + scatter.weight * (64 * limits.eps * mean[..., -1]) ** 2)
    # The squares of tiny values underflow, which a column that is constant at an ordinary size cannot be mistaken for.
    safe &= (variance + (limits.eps * mean) ** 2 > limits.tiny / limits.eps**2).all(-1)
    offset = mean * intercept
    design = Design(scatter.weight, offset[..., :-1], scale, rotation, xp.where(live, eigenvalues, 0), intercept)
    return design, Response(offset[..., -1], projection, residual), safe


def _outer(vector: Array) -> Array:
    return vector[..., :, None] * vector[..., None, :]
