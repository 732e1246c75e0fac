"""The spread of a fit with one α, by the trapezoid rule over log t = log β/α, at O(M) for each node's weight."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import lax

from jbayes._core.records import record
from jbayes._core.slopes import with_slope
from jbayes._linalg.ridge import Terms
from jbayes._solve.quadrature import even_nodes, find_bulk
from jbayes.regression import _evidence
from jbayes.regression._spectrum import Design, Response
from jbayes.regression._spread import Learned, Spread, log_prior, noise_variance, student

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# The range ends where the integrand is _DEPTH nats below its peak. Each zoom narrows it up to 40-fold, so three resolve
# the peak of a hundred million rows.
NODES, _DEPTH, _ZOOMS = 96, 20.0, 3


@record
class Traced:
    """What a fit under a trace needs for the derivatives of its bands, which eigenvectors do not have.

    ``rotation`` is constant. ``change`` is [Φ y]ᵀ[Φ y] less its own value: all zeros, with that matrix's derivatives.
    """

    rotation: Float[Array, "m k"]
    change: Float[Array, "m+1 m+1"]


@record
class Optimized(Learned):
    """A fit that learned α, β or both, and nothing else."""

    response: Response
    traced: Traced | None

    def spread(self, design: Design) -> Spread:
        center, response, change = self.given.mean, self.response, None
        if self.traced is not None:
            weights = design.rotation @ center
            design, response, change = _completed(design, response, self.traced)
            center = weights @ design.rotation
        nodes = self._nodes(design, response)
        ratios = jnp.exp(nodes)
        gains = 1 / (1 / ratios[:, None] + design.eigenvalues)
        terms = _evidence.spectral_terms(design, response, ratios)
        means, trace = gains * jnp.sqrt(design.eigenvalues) * response.projection, design.eigenvalues.sum()
        effective = _evidence.effective_parameters(design, ratios)
        if change is not None:
            moved, moved_means, matrices = jax.vmap(_perturbed, (0, 0, 0, None))(terms, means, gains, change)
            terms, means = jax.tree.map(with_slope, (terms, means), (moved, moved_means))
            effective = with_slope(effective, len(center) - jnp.trace(matrices, axis1=1, axis2=2) / ratios)
            trace += jnp.trace(change[:-1, :-1])

        log_density, variances = self._at(design, response, nodes, terms, trace)
        weight, errors = jax.nn.softmax(log_density), means - center
        within = jnp.diag((weight * variances) @ gains)
        if change is not None:
            within = with_slope(within, jnp.tensordot(weight * variances, matrices, 1))
        moments = within + errors.T * weight @ errors, weight @ (variances * ratios), weight @ variances

        # Where y is fitted exactly with rows to spare, there is no noise, and so nothing to integrate over.
        spare = design.rank < design.dof * (1 - 8 * jnp.finfo(nodes.dtype).eps)
        exact = (not self.knows_beta) & (response.residual == 0) & (spare | (response.total == 0))
        prior = self.given.prior_variance
        limits = jnp.diag(jnp.where(design.eigenvalues > 0, 0, prior)), prior, jnp.zeros_like(prior)
        matrix, rest, noise = (jnp.where(exact, *pair) for pair in zip(limits, moments, strict=True))
        dof, factor = student(design.dof, weight @ effective)
        known = self.knows_beta | exact
        dof, factor = jnp.where(known, jnp.inf, dof), jnp.where(known, 1, factor)
        matrix = jax.scipy.linalg.block_diag(noise * design.intercept / design.weight, matrix)
        return Spread(design, factor * matrix, factor * rest, factor * noise, dof)

    def _at(self, design: Design, response: Response, nodes: Array, terms: Terms, trace: Array) -> tuple[Array, Array]:
        """The log posterior density of log t up to a constant, and the noise's variance given t."""
        alpha, beta = self.precisions
        # With both free, the profile is also the evidence with β integrated out under p(β) ∝ 1/β.
        log_density = _evidence.profile(design, response, lambda _: terms, alpha, beta)(nodes)
        if alpha is not None:
            variances = jnp.exp(-nodes) / alpha
        else:
            variances = noise_variance(terms.misfit, design.dof) if beta is None else jnp.full_like(nodes, 1 / beta)
        log_signal = nodes + jnp.log(jnp.where(design.rank > 0, trace / design.weight, 1))
        log_density += jnp.where(self.knows_alpha & (design.rank == 0), 0, log_prior(log_signal, self.knows_alpha))
        # Fewer than two directions leave 1/α without a posterior mean, which a direction with no data needs. So the
        # prior then also expects a curve that varies no more than y does.
        starved = (design.rank < min(2, len(design.scale))) & (not self.knows_alpha)
        excess = log_signal + jnp.log(variances / (response.total / design.weight + variances))
        return log_density - jnp.where(starved, 2 * jax.nn.softplus(excess), 0), variances

    def _nodes(self, design: Design, response: Response) -> Float[Array, " node"]:
        """Start from a range that holds every peak and its tails, and close in on where the mass is."""
        own, design, response = lax.stop_gradient((self, design, response))
        low, high = _evidence.bounds(design, response, own.precisions[0])
        peak = jnp.log(own.given.prior_variance / own.given.noise_variance)
        high = jnp.where(jnp.isfinite(peak), jnp.maximum(high, peak), high)

        def log_density(nodes: Array) -> Array:
            terms = _evidence.spectral_terms(design, response, jnp.exp(nodes))
            return own._at(design, response, nodes, terms, design.eigenvalues.sum())[0]

        # The slowest tails fall by half a nat for each unit of log t.
        low, high = find_bulk(log_density, low - 1.5 * _DEPTH, high + 1.5 * _DEPTH, _DEPTH, NODES, _ZOOMS)
        return even_nodes(low, high, NODES)


def _completed(design: Design, response: Response, traced: Traced) -> tuple[Design, Response, Array]:
    """The constant spectrum, with a rotation that spans all weights, and the change along that rotation."""
    rotation, eigenvalues, response = lax.stop_gradient((traced.rotation, design.eigenvalues, response))
    known, missing = rotation.shape[1], (0, len(rotation) - rotation.shape[1])
    if known < len(rotation):
        rotation = jnp.column_stack([rotation, jnp.linalg.qr(rotation, mode="complete")[0][:, known:]])
    both = jax.scipy.linalg.block_diag(rotation, jnp.ones((), rotation.dtype))
    return (
        dataclasses.replace(design, rotation=rotation, eigenvalues=jnp.pad(eigenvalues, missing)),
        dataclasses.replace(response, projection=jnp.pad(response.projection, missing)),
        both.T @ traced.change @ both,
    )


def _perturbed(terms: Terms, mean: Array, gains: Array, change: Array) -> tuple[Terms, Array, Array]:
    """The terms, the mean and βS at one node, once ``change`` is added to [Φ y]ᵀ[Φ y]. Before, βS is diag(gains).

    The change is 0, so series give the inverse and the log determinant, with their first three derivatives. A batch of
    factorisations could deadlock under a caller's ``jacrev``.
    """
    root, errors = jnp.sqrt(gains), jnp.append(-mean, 1)
    first = root[:, None] * change[:-1, :-1] * root
    third = (second := first @ first) @ first
    inverse = jnp.eye(len(root), dtype=root.dtype) - first + second - third
    matrix, pull = root[:, None] * inverse * root, change[:-1] @ errors
    misfit = terms.misfit + errors @ change @ errors - pull @ matrix @ pull
    return Terms(terms.log_det + jnp.trace(first - second / 2 + third / 3), misfit), mean + matrix @ pull, matrix
