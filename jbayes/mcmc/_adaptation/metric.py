"""Fitting the metric, or mass matrix, to the positions of a window and to the gradients there.

Each fit takes the moments of vectors that the old metric has whitened, and corrects that metric. It trusts them by the
number of proposals that were ``accepted``, so that a window in which the chains hardly moved changes little.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import jax.numpy as jnp

from jbayes._core.records import record
from jbayes.mcmc._metric import Metric

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# No window changes a scale by more than this factor.
_LARGEST_STRETCH = 1e4
# The old metric counts as much as this many accepted proposals.
_PRIOR_COUNT = 10
# A slow coordinate is made at most this many times as fast.
_LARGEST_EQUALIZING = 3
# The best chains are found among this many, since comparing each with each is quadratic.
_COMPARED_CHAINS = 32
# A typical chain's log density is below the best quarter's by at most this many times the gap from there to the best
# twentieth, plus this margin for chains that are all but equal.
_GAPS, _MARGIN = 5, 12.0


def typical_chains(log_density: Float[Array, " chain"]) -> Array:
    """Which chains are not far below the best quarter. The rest would swamp the moments, so tuning leaves them out."""
    some = log_density[:: -(-len(log_density) // _COMPARED_CHAINS)]
    above = jnp.sum(some[:, None] > some, axis=0)
    high, top = (jnp.min(jnp.where(above <= int(fraction * len(some)), some, jnp.inf)) for fraction in (0.25, 0.05))
    return log_density >= high - _GAPS * (top - high) - _MARGIN


@record
class Moments:
    """Sums of vectors, and of their outer products or only their squares."""

    count: Array
    first: Float[Array, " size"]
    second: Float[Array, "size *size"]

    @classmethod
    def of(cls, vectors: Float[Array, "size chain"], dense: bool, counted: Array | None = None) -> Moments:
        count = jnp.asarray(vectors.shape[1] if counted is None else counted.sum(), vectors.dtype)
        vectors = vectors if counted is None else jnp.where(counted, vectors, 0)
        return cls(count, vectors.sum(axis=1), vectors @ vectors.T if dense else jnp.sum(vectors**2, axis=1))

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


def _bounded(stretch: Array) -> Array:
    return jnp.where(stretch > 0, jnp.clip(stretch, 1 / _LARGEST_STRETCH, _LARGEST_STRETCH), 1)


def _regularized(covariance: Array, scale: Array, ridge: Array) -> Array:
    """The covariance of the vectors times ``scale``, with its diagonal raised by the fraction ``ridge``."""
    scaled = covariance * scale * scale[:, None]
    matrix = (scaled + jnp.diag(ridge * jnp.diagonal(scaled))) / (1 + ridge)
    return jnp.where(jnp.isfinite(matrix).all(), matrix, jnp.eye(len(scale)))


def fit_to_positions(metric: Metric, positions: Moments, accepted: Array) -> Metric:
    """Move toward the mean and covariance of the positions."""
    sds = _bounded(jnp.sqrt(positions.variances))
    fitted = metric.moved(positions.mean).stretched(sds ** (accepted / (accepted + _PRIOR_COUNT)))
    if not metric.dense:
        return fitted
    variances, axes = jnp.linalg.eigh(_regularized(positions.covariance, 1 / sds, metric.size / (10 * accepted + 1)))
    return fitted.stretched(_bounded(jnp.sqrt(variances)) ** (accepted / (accepted + 2 * metric.size)), axes)


def fit_shape(metric: Metric, positions: Moments, accepted: Array) -> Metric:
    """Move toward a multiple of the positions' covariance Σ, along the geodesic, for a random walk.

    The multiple leaves tr(Σ⁻¹ proposal), and so the acceptance rate, unchanged. A walk needs about ``size`` accepted
    steps for each independent draw, so it earns trust more slowly than other kernels.
    """
    variances, axes, needed = positions.covariance, None, 10 * metric.size
    if metric.dense:
        variances, axes = jnp.linalg.eigh(jnp.where(jnp.isfinite(variances).all(), variances, 0))
        needed = 2 * metric.size**2
    floor = jnp.finfo(variances.dtype).eps ** 0.5 * variances.max()
    goal = jnp.maximum(variances, floor) ** (accepted / (accepted + _PRIOR_COUNT + needed))
    stretch = jnp.sqrt(goal * jnp.mean(1 / goal))
    stretch = jnp.where((floor > 0) & jnp.isfinite(stretch).all(), stretch, 1)
    return metric.moved(positions.mean).stretched(stretch, axes)


def fit_to_gradients(metric: Metric, positions: Moments, gradients: Moments, accepted: Array) -> Metric:
    """The metric Σ under which white positions and gradients have the same covariance: Σ Cov(g) Σ = Cov(x).

    It minimises the Fisher divergence from a standard normal distribution, as nutpie's does. For a Gaussian this Σ is
    its covariance, wherever the chains are, so it needs no convergence first.
    """
    stretch = _bounded((positions.variances / gradients.variances) ** 0.25)
    stretch = jnp.where(positions.variances > 0, stretch, 1) ** (positions.count / (positions.count + 2))
    fitted = metric.moved(positions.mean).stretched(stretch)
    if not metric.dense:
        return fitted
    ridge = metric.size / (accepted + 1)
    spread = _regularized(positions.covariance, 1 / stretch, ridge)
    factor, inverse = balancing_factor(spread, _regularized(gradients.covariance, stretch, ridge))
    return dataclasses.replace(fitted, factor=fitted.factor @ factor, inverse=inverse @ fitted.inverse)


def equalizing_stretch(variances: Float[Array, " size"]) -> Float[Array, " size"]:
    """What brings white ``variances`` that are above the typical one down to it, as Stan's metric would.

    The widest coordinate sets the smallest ESS. Among hundreds of others it can be made faster at little cost, since
    the step size answers to them all.
    """
    logs = jnp.log(_bounded(variances))
    return jnp.clip(jnp.exp((logs - logs.mean()) / 2), 1, _LARGEST_EQUALIZING)


def balancing_factor(spread: Array, curvature: Array) -> tuple[Array, Array]:
    """F and F⁻¹, where Σ = F Fᵀ solves Σ · curvature · Σ = spread.

    With curvature = L Lᵀ, Σ = L⁻ᵀ (Lᵀ spread L)^½ L⁻¹.
    """
    curvatures, directions = jnp.linalg.eigh(curvature)
    root = _bounded(jnp.sqrt(jnp.abs(curvatures) / curvatures.mean())) * jnp.sqrt(curvatures.mean())
    lower = directions * root
    products, axes = jnp.linalg.eigh(lower.T @ spread @ lower)
    quarter = _bounded(jnp.sqrt(jnp.abs(products) / products.mean())) ** 0.5 * products.mean() ** 0.25
    # The last rotation makes the change small where the metric was right, so white coordinates keep their meaning.
    turn = axes.T @ directions.T
    factor, inverse = (directions / root) @ (axes * quarter) @ turn, turn.T @ (axes / quarter).T @ lower.T
    usable = jnp.isfinite(factor).all() & jnp.isfinite(inverse).all()
    return jnp.where(usable, factor, jnp.eye(len(root))), jnp.where(usable, inverse, jnp.eye(len(root)))


def variances_under(old: Metric, new: Metric, positions: Moments, gradients: Moments) -> tuple[Array, Array]:
    """Had ``new`` whitened them in place of ``old``: the positions' variances, and the sum of the gradients'."""
    if not new.dense:
        change = old.inverse * new.factor
        return positions.variances / change**2, jnp.sum(change**2 * gradients.variances)
    change, back = old.inverse @ new.factor, new.inverse @ old.factor
    return jnp.sum(back * (back @ positions.covariance), axis=1), jnp.sum(change * (gradients.covariance @ change))
