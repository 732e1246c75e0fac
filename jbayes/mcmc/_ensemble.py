"""Learning a posterior's centre and shape from where the chains are, and from the gradients there."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np

from jbayes._core.angles import wrap_where
from jbayes._core.records import record, static

if TYPE_CHECKING:
    from jaxtyping import Array, Float

DENSE_LIMIT = 100
# No window changes a scale by more than this factor.
_LARGEST_STRETCH = 1e4


def transform(factor: Float[Array, "size *size"], vectors: Float[Array, "size *chain"]) -> Float[Array, "size *chain"]:
    """The product with a matrix, or with the diagonal matrix of a vector."""
    return factor @ vectors if factor.ndim == 2 else factor.reshape(-1, *[1] * (vectors.ndim - 1)) * vectors


@record
class Frame:
    """position = center + factor · white. ``factor`` and its ``inverse`` are matrices, or their diagonals."""

    center: Float[Array, " size"]
    factor: Float[Array, "size *size"]
    inverse: Float[Array, "size *size"]
    angles: tuple[bool, ...] = static()

    @property
    def dense(self) -> bool:
        return self.factor.ndim == 2

    def offset(self, position: Float[Array, "size chain"]) -> Float[Array, "size chain"]:
        return wrap_where(self.angles, position - self.center[:, None])

    def whiten(self, position: Float[Array, "size chain"]) -> Float[Array, "size chain"]:
        return transform(self.inverse, self.offset(position))

    def moved(self, white: Float[Array, " size"]) -> Frame:
        center = wrap_where(self.angles, self.center + transform(self.factor, white))
        return dataclasses.replace(self, center=jnp.where(jnp.isfinite(center), center, self.center))

    def stretched(self, stretch: Float[Array, " size"], axes: Float[Array, "size size"] | None = None) -> Frame:
        """Longer by ``stretch`` along each white coordinate, or along each of the orthonormal ``axes``."""
        if axes is None:
            factor, inverse = self.factor * stretch, transform(1 / stretch, self.inverse)
        else:
            factor = self.factor @ (axes * stretch) @ axes.T
            inverse = (axes / stretch) @ axes.T @ self.inverse
        return dataclasses.replace(self, factor=factor, inverse=inverse)


def first_frame(center: Array, widths: Array, angles: np.ndarray, dense: bool | None) -> Frame:
    if 1 < len(center) <= DENSE_LIMIT if dense is None else dense:
        return Frame(center, jnp.diag(widths), jnp.diag(1 / widths), tuple(angles.tolist()))
    return Frame(center, widths, 1 / widths, tuple(angles.tolist()))


def typical(log_density: Float[Array, " chain"]) -> Array:
    """Which chains are not far below the best quarter. The rest would swamp the moments, so tuning leaves them out."""
    some = log_density[:: -(-len(log_density) // 32)]
    above = jnp.sum(some[:, None] > some, axis=0)
    high, top = (jnp.min(jnp.where(above <= int(share * len(some)), some, jnp.inf)) for share in (0.25, 0.05))
    return log_density >= high - 5 * (top - high) - 12


class Moments(NamedTuple):
    """Sums of vectors, and of their outer products or only their squares."""

    count: Array  # type: ignore[assignment]
    first: Float[Array, " size"]
    second: Float[Array, "size *size"]

    @property
    def mean(self) -> Float[Array, " size"]:
        return self.first / self.count

    @property
    def covariance(self) -> Float[Array, "size *size"]:
        return self.second / self.count - (jnp.outer(self.mean, self.mean) if self.second.ndim == 2 else self.mean**2)

    @property
    def variances(self) -> Float[Array, " size"]:
        """Held above their rounding error."""
        squares = (jnp.diagonal(self.second) if self.second.ndim == 2 else self.second) / self.count
        return jnp.maximum(squares - self.mean**2, 100 * jnp.finfo(squares.dtype).eps * squares)


def moments(vectors: Float[Array, "size chain"], counted: Array, dense: bool) -> Moments:
    vectors = jnp.where(counted, vectors, 0)
    second = vectors @ vectors.T if dense else jnp.sum(vectors**2, axis=1)
    return Moments(counted.sum().astype(vectors.dtype), vectors.sum(axis=1), second)


def _bounded(stretch: Array) -> Array:
    return jnp.where(stretch > 0, jnp.clip(stretch, 1 / _LARGEST_STRETCH, _LARGEST_STRETCH), 1)


def _regularized(covariance: Array, scale: Array, ridge: Array) -> Array:
    """The covariance of the vectors times ``scale``, with its diagonal raised by the share ``ridge``."""
    scaled = covariance * scale * scale[:, None]
    matrix = (scaled + jnp.diag(ridge * jnp.diagonal(scaled))) / (1 + ridge)
    return jnp.where(jnp.isfinite(matrix).all(), matrix, jnp.eye(len(scale)))


def fit_positions(frame: Frame, positions: Moments, moves: Array) -> Frame:
    """Move toward the mean and covariance of white ``positions``, by a share that grows with the ``moves`` seen."""
    size = len(frame.center)
    sds = _bounded(jnp.sqrt(positions.variances))
    fitted = frame.moved(positions.mean).stretched(sds ** (moves / (moves + 10)))
    if not frame.dense:
        return fitted
    variances, axes = jnp.linalg.eigh(_regularized(positions.covariance, 1 / sds, size / (10 * moves + 1)))
    return fitted.stretched(_bounded(jnp.sqrt(variances)) ** (moves / (moves + 2 * size)), axes)


def fit_gradients(frame: Frame, positions: Moments, gradients: Moments, moves: Array) -> Frame:
    """The frame in which white positions and gradients have the same covariance: Σ Cov(g) Σ = Cov(x).

    For a Gaussian this Σ is its covariance, wherever the chains are, so it needs no convergence first.
    """
    size = len(frame.center)
    stretch = _bounded((positions.variances / gradients.variances) ** 0.25)
    stretch = jnp.where(positions.variances > 0, stretch, 1) ** (positions.count / (positions.count + 2))
    fitted = frame.moved(positions.mean).stretched(stretch)
    if not frame.dense:
        return fitted
    ridge = size / (moves + 1)
    # With Cov(g) = L Lᵀ, Σ = L⁻ᵀ (Lᵀ Cov(x) L)^½ L⁻¹.
    spread = _regularized(positions.covariance, 1 / stretch, ridge)
    bends, directions = jnp.linalg.eigh(_regularized(gradients.covariance, stretch, ridge))
    root = _bounded(jnp.sqrt(jnp.abs(bends) / bends.mean())) * jnp.sqrt(bends.mean())
    lower = directions * root
    products, axes = jnp.linalg.eigh(lower.T @ spread @ lower)
    quarter = _bounded(jnp.sqrt(jnp.abs(products) / products.mean())) ** 0.5 * products.mean() ** 0.25
    # The last rotation makes the change small where the frame was right, so that white coordinates keep their meaning.
    turn = axes.T @ directions.T
    factor, inverse = (directions / root) @ (axes * quarter) @ turn, turn.T @ (axes / quarter).T @ lower.T
    usable = jnp.isfinite(factor).all() & jnp.isfinite(inverse).all()
    factor, inverse = (jnp.where(usable, matrix, jnp.eye(size)) for matrix in (factor, inverse))
    return dataclasses.replace(fitted, factor=fitted.factor @ factor, inverse=inverse @ fitted.inverse)
