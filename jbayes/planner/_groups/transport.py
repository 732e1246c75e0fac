"""An affine map for each group, from white noise z to its numbers u, which moves with the hyperparameters θ.

    u = center + shift · δ + T(δ) · root · z,   δ = reach · tanh((θ - origin) / reach)

T is triangular, with exp(stretch · δ) on its diagonal. Where the map follows each group's conditional mean and
covariance, z says little about θ, so θ moves freely with z held. That is partial non-centring (Papaspiliopoulos,
Roberts and Sköld, 2007), here learned from how each group's gradient changed when θ moved. Any map is exact.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from jbayes.mcmc import Metric, Moments, accept_finite, fit_to_gradients

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# A window's regression on the moves of θ is shrunk as if each entry had had this many moves that showed nothing.
_RIDGE = 2.0
# The map follows θ for about this many of its sds. Beyond them a straight line would mislead a chain that lags.
_REACH = 4.0
# For a move of θ by one sd, a window changes a group's shift and its stretch by at most these, in units of z.
_MOST_SHIFT, _MOST_STRETCH = 1.0, 0.25


def times(matrices: Float[Array, "k k group *chain"], vectors: Float[Array, "k group chain"]) -> Array:
    """Each group's product, written out so that it vectorises across groups and chains."""
    matrices = matrices if matrices.ndim == 4 else matrices[..., None]
    return functools.reduce(jnp.add, (matrices[:, j] * row for j, row in enumerate(vectors)))


def transposed(matrices: Array) -> Array:
    return jnp.swapaxes(matrices, 0, 1)


class Tilt(NamedTuple):
    """The part of the map that θ decides, for each chain: T = diag(exp(``logs``)) (I + ``lower``)."""

    center: Float[Array, "k group chain"]
    logs: Float[Array, "k group chain"]
    lower: Float[Array, "k k group chain"]

    def apply(self, deviation: Array) -> Array:
        return self.center + jnp.exp(self.logs) * (deviation + times(self.lower, deviation))

    def invert(self, position: Array) -> Array:
        rows: list[Array] = []
        for i, row in enumerate((position - self.center) * jnp.exp(-self.logs)):
            rows.append(row - sum(self.lower[i, j] * earlier for j, earlier in enumerate(rows)))
        return jnp.stack(rows)

    def pull_back(self, gradient: Array) -> Array:
        scaled = jnp.exp(self.logs) * gradient
        return scaled + times(transposed(self.lower), scaled)


class Transport(NamedTuple):
    """``root`` balances a group's draws against its gradients. ``spread``, in units of z, covers the draws alone."""

    origin: Float[Array, " h"]
    reach: Float[Array, " h"]
    center: Float[Array, "k group"]
    shift: Float[Array, "k group h"]
    stretch: Float[Array, "k k group h"]
    root: Float[Array, "k k group"]
    inverse: Float[Array, "k k group"]
    spread: Float[Array, "k k group"]
    spread_inverse: Float[Array, "k k group"]

    @classmethod
    def about(cls, theta: Array, position: Array) -> Transport:
        (k, count), h = position.shape, len(theta)
        eye = jnp.broadcast_to(jnp.eye(k)[..., None], (k, k, count))
        return cls(
            theta, jnp.ones(h), position, jnp.zeros((k, count, h)), jnp.zeros((k, k, count, h)), eye, eye, eye, eye
        )

    def at(self, theta: Float[Array, "h chain"]) -> Tilt:
        reach, k = self.reach[:, None], len(self.center)
        delta = reach * jnp.tanh((theta - self.origin[:, None]) / reach)
        logs = jnp.stack([self.stretch[i, i] for i in range(k)]) @ delta
        lower = (self.stretch * np.tri(k, k, -1)[..., None, None]) @ delta
        return Tilt(self.center[..., None] + self.shift @ delta, logs, lower)


class Statistics(NamedTuple):
    """Sums over a window: of z and of its gradient g; and, over moves s of θ, of s sᵀ, Δg sᵀ and Δg zᵀ sᵀ."""

    noise: Moments
    gradients: Moments
    theta: Moments
    steps: Float[Array, "h h"]
    shifts: Float[Array, "k group h"]
    stretches: Float[Array, "k k group h"]

    @classmethod
    def of(cls, theta: Array, noise: Array, gradient: Array, step: Array, change: Array, counted: Array) -> Statistics:
        """``step`` and ``change`` are zero where θ did not move."""
        theta, noise, gradient, step, change = (
            jnp.where(counted, x, 0) for x in (theta, noise, gradient, step, change)
        )
        of_theta = Moments.of(theta, False, counted)
        of_z, of_g = (Moments(of_theta.count, x.sum(-1), (x[:, None] * x).sum(-1)) for x in (noise, gradient))
        return cls(of_z, of_g, of_theta, step @ step.T, change @ step.T, (change[:, None] * noise) @ step.T)


class _Group(NamedTuple):
    """One group's part of the map and of a window. The slopes are E[∂g/∂θ] and E[∂g/∂θ zᵀ]."""

    tilt: Tilt
    root: Array
    noise: Moments
    gradients: Moments
    shift: Array
    stretch: Array
    shift_slopes: Array
    stretch_slopes: Array


def refitted(transport: Transport, sums: Statistics, whitener: Float[Array, "h h"]) -> Transport:
    """A Newton step on the variance of θ's gradient at fixed z. The moves s were ``whitener`` · Δθ."""
    origin, sds = sums.theta.mean, jnp.sqrt(sums.theta.variances)
    ridge = _RIDGE * jnp.trace(sums.steps) / sums.theta.count + jnp.finfo(origin.dtype).tiny
    regress = jnp.linalg.solve(sums.steps + ridge * jnp.eye(len(origin)), whitener)
    tilt = jax.tree.map(lambda leaf: leaf[..., 0], transport.at(origin[:, None]))
    slopes = sums.shifts @ regress, sums.stretches @ regress
    groups = _Group(tilt, transport.root, sums.noise, sums.gradients, transport.shift, transport.stretch, *slopes)
    last: Any = None, -1, -1
    axes: Any = -1, -1, Moments(*last), Moments(*last), -2, -2, -2, -2
    fit = jax.vmap(_refitted_group, (_Group(*axes), None), (-1, -2, -2, -1, -1, -1, -1))
    new = Transport(origin, _REACH * sds, *fit(groups, sds))
    return accept_finite(transport, new, one_chain=True)[0]


def _within(slopes: Float[Array, "... h"], sds: Float[Array, " h"], most: float) -> Array:
    return slopes / jnp.maximum(jnp.linalg.norm(slopes * sds) / most, 1)


def _refitted_group(group: _Group, sds: Array) -> tuple[Array, ...]:
    """For a Gaussian in white coordinates, the slopes are those of its mean and of its covariance."""
    (tilt, root, noise, gradients, shift, stretch, first, second), k = group, len(group.root)
    eye, count = jnp.eye(k), noise.count
    factor = fit_to_gradients(Metric(jnp.zeros(k), eye, eye, (False,) * k), noise, gradients, count).factor
    change, old = jnp.linalg.cholesky(factor @ factor.T), jnp.exp(tilt.logs)[:, None] * ((eye + tilt.lower) @ root)
    root, moved, back = old @ change, old @ noise.mean, solve_triangular(change, eye, lower=True)
    # Under the new root, draws and gradients have one covariance, which exceeds I as far as the group is not Gaussian.
    spread = jnp.linalg.cholesky((count * back @ noise.covariance @ back.T + k * eye) / (count + k))
    curvature = jnp.maximum(jnp.trace(change.T @ gradients.covariance @ change) - k + 1, 1)
    inverse, spread_inverse = (solve_triangular(lower, eye, lower=True) for lower in (root, spread))
    second = jnp.einsum("ai,abh,jb->ijh", change, second - first[:, None] * noise.mean[:, None], back)
    halved = (second + transposed(second)) / 2 * (np.tri(k) - np.eye(k) / 2)[..., None] / curvature**2
    shift += jnp.einsum("ijh,j->ih", stretch, moved) + root @ _within(change.T @ first / curvature, sds, _MOST_SHIFT)
    stretch += jnp.einsum("ia,abh,bj->ijh", root, _within(halved, sds, _MOST_STRETCH), inverse)
    return tilt.center + moved, shift, stretch, root, inverse, spread, spread_inverse
