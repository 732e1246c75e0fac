"""Fitting a metric that is diagonal but for its few widest and narrowest directions, as nutpie's low-rank one is.

Those come from pairs of a position and the gradient there. For a Gaussian, a sum of such pairs is one too. So a window
is kept as a fixed number of sums, which shards can add up, however long it is.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import lax

from jbayes._core.records import record
from jbayes.mcmc._adaptation.metric import Moments, balancing_factor, equalizing_stretch, fit_to_gradients
from jbayes.mcmc._metric import MANY_DIMENSIONS, LowRankMetric

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

# More sums find the directions better, and a fit costs the cube of their number.
_SUMS = 64
# This is added to both covariances in the span of the sums, where each is singular.
_RIDGE = 0.1
# A direction whose variance is within this factor of 1 may be noise, and is left alone.
_NOTABLE = 2.0
# In many dimensions the axes are worth their cost only if one of them is beyond this factor.
_WORTHWHILE = 6.0


@record
class Sketch:
    """The chains' positions and gradients are dealt out in turn to these sums."""

    count: Float[Array, " sum"]
    positions: Float[Array, "size sum"]
    gradients: Float[Array, "size sum"]

    @classmethod
    def of(cls, positions: Array, gradients: Array, counted: Bool[Array, " chain"], step: Array) -> Sketch:
        places = (step * len(counted) + jnp.arange(len(counted))) % _SUMS
        deal = ((places[:, None] == jnp.arange(_SUMS)) & counted[:, None]).astype(positions.dtype)
        return cls(deal.sum(0), *(jnp.where(counted, vectors, 0) @ deal for vectors in (positions, gradients)))

    def roots(self) -> tuple[Float[Array, "size sum"], Float[Array, "size sum"]]:
        """For positions and for gradients, a matrix R such that R Rᵀ estimates their covariance."""
        count, weights = self.count, lax.rsqrt(jnp.maximum(self.count, 1) * jnp.sum(self.count > 0))
        x, g = (sums - sums.sum(1, keepdims=True) * count / count.sum() for sums in (self.positions, self.gradients))
        return x * weights, g * weights


def fit_low_rank(
    metric: LowRankMetric, positions: Moments, gradients: Moments, sketch: Sketch, accepted: Array
) -> tuple[LowRankMetric, Array, Array]:
    """From statistics that the old diagonal has whitened: the new metric, and what it makes of them.

    That is the variances of its white positions, and the factor by which it lowers the gradients' total variance.
    """
    diagonal = fit_to_gradients(metric.diagonal, positions, gradients, accepted)
    change, (old_x, old_g) = (diagonal.factor * metric.inverse)[:, None], sketch.roots()
    x, g = old_x / change, old_g * change
    span = jnp.linalg.qr(jnp.concatenate([x, g], 1))[0]
    spread, curvature = (root @ root.T + _RIDGE * jnp.eye(len(root)) for root in (span.T @ x, span.T @ g))
    factor = balancing_factor(spread, curvature)[0]
    variances, axes = jnp.linalg.eigh(factor @ factor.T)
    distance, kept = lax.top_k(jnp.abs(jnp.log(variances)), len(metric.stretch))
    stretch = jnp.where(distance > jnp.log(_NOTABLE), jnp.sqrt(variances[kept]), 1)
    axes = span @ axes[:, kept]
    usable = jnp.isfinite(axes).all() & jnp.isfinite(stretch).all()
    usable &= (distance[0] > jnp.log(_WORTHWHILE)) | (metric.size <= MANY_DIMENSIONS)
    by_coordinate = jnp.where(usable, 1, equalizing_stretch(positions.variances / change[:, 0] ** 2))
    diagonal, x, g = diagonal.stretched(by_coordinate), x / by_coordinate[:, None], g * by_coordinate[:, None]
    fitted = dataclasses.replace(
        metric, **vars(diagonal), axes=jnp.where(usable, axes, 0), stretch=jnp.where(usable, stretch, 1)
    )
    lowered = jnp.sum(metric.along_axes(old_g, 1) ** 2) / jnp.sum(fitted.along_axes(g, 1) ** 2)
    return fitted, jnp.sum(fitted.along_axes(x, -1) ** 2, axis=1), lowered
