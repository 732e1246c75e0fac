"""Proposals for a posterior that is too skewed for the normal at its mode. They are fitted in a compiled program."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import lax

from jbayes._core import variates
from jbayes.evidence._importance import Proposal, one_round
from jbayes.evidence._reduced import Reduced
from jbayes.mcmc import accept_finite

if TYPE_CHECKING:
    from jaxtyping import Array

# A fit to gradients takes so many steps, each with so many antithetic pairs of draws for each dimension.
_STEPS, _PAIRS_PER_DIMENSION = 3, 8
# A variational fit is too narrow, by about the variance of the gradient that its line leaves. Weights are most even
# under a proposal that is wider again, so its variance grows by this multiple of that, and at most by this fraction.
_WIDENING, _MOST_WIDENING = 3.0, 0.5
# A fit to moments takes so many rounds of draws. Its sds are widened by this factor, which shortens the weights' tail.
REFIT_ROUNDS, _REFIT_WIDTH = 8, 1.04


def by_gradients(key: Array, reduced: Reduced, proposal: Proposal) -> Proposal:
    """Steps towards the variational normal approximation, which is then widened.

    Each regresses the gradient on draws of the last approximation, and takes the normal that has this line as its
    gradient. That needs no weights, so it works where few draws about the mode are effective.
    """
    half = variates.normal(key, (_PAIRS_PER_DIMENSION * reduced.size, reduced.size))
    # With a mean of 0 and a covariance of I, least squares is an average.
    half = jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(half.T @ half / len(half)), half.T, lower=True).T
    white, gradient = jnp.concatenate([half, -half]), jax.grad(lambda vector: reduced.log_density(vector, {}))

    def step(_: Array, carry: tuple[Proposal, Array]) -> tuple[Proposal, Array]:
        center, root = carry[0]
        slopes = lax.map(gradient, center + white @ root.T, batch_size=min(len(white), reduced.batch_size)) @ root
        mean, precision = slopes.mean(0), -(slopes.T @ white + white.T @ slopes) / (2 * len(white))
        covariance, residual = jnp.linalg.inv(precision), jnp.mean((slopes - mean + white @ precision) ** 2)
        new = Proposal(center + root @ covariance @ mean, root @ jnp.linalg.cholesky(covariance))
        return accept_finite(carry, (new, residual), one_chain=True)[0]

    (center, root), residual = lax.fori_loop(0, _STEPS, step, (proposal, jnp.zeros(())))
    return Proposal(center, root * jnp.sqrt(1 + jnp.minimum(_WIDENING * residual, _MOST_WIDENING)))


def by_moments(key: Array, reduced: Reduced, proposal: Proposal) -> Proposal:
    """With the posterior's mean and covariance, from weighted draws of ``proposal``."""
    points, logs = lax.map(lambda number: one_round(key, reduced, proposal, number), jnp.arange(REFIT_ROUNDS))
    center, root = Proposal.fit(points.reshape(-1, reduced.size), jnp.exp(logs - logs.max()).ravel())
    return accept_finite(proposal, Proposal(center, _REFIT_WIDTH * root), one_chain=True)[0]
