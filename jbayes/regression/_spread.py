"""How far the truth may lie from a point estimate whose hyperparameters were learned.

The measure is the posterior mean of (w - ŵ)(w - ŵ)ᵀ, with the hyperparameters integrated out. Bands and draws are those
of the Student-t distribution about ŵ that has this covariance, and the degrees of freedom that the residuals have.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jbayes._core import variates
from jbayes._core.records import record
from jbayes._linalg import Complement, Dense, Spectral
from jbayes._linalg.rows import safe_sqrt
from jbayes.regression._posterior import noise_across
from jbayes.regression._spectrum import Design

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# The fewest whole degrees of freedom at which Student's t has a variance to match.
_FEWEST_DOF = 3


@record
class Spread:
    """A Student-t distribution about 0, by its squared scales.

    ``matrix`` is for the curve's level at the design's offset, followed by the weights along its rotation. ``rest`` is
    for the weights across the rotation.
    """

    design: Design
    matrix: Float[Array, "k+1 k+1"]
    rest: Float[Array, ""]
    noise: Float[Array, ""]
    dof: Float[Array, ""]

    @property
    def complement(self) -> Complement:
        return Complement(self.design.rotation, self.rest)


def log_prior(log_signal: Array, knows_alpha: bool) -> Array:
    """The density of log g, up to a constant, where g is the signal's prior variance over the noise's.

    That is the hyper-g prior p(g) ∝ (1 + g)^(-3/2) of Liang et al. (2008). It is flat near g = 0, which the evidence
    cannot tell from a small g. A given α makes g the noise's precision, and the prior is then flat in log g there.
    """
    upper_tail = -jax.nn.softplus(log_signal) / 2
    return upper_tail if knows_alpha else upper_tail + jax.nn.log_sigmoid(log_signal)


def noise_variance(misfit: Array, dof: Array) -> Array:
    """The posterior mean of σ² given t = β/α, under p(σ) ∝ 1/σ. With too few rows for a mean, its scale."""
    return misfit / jnp.where(dof >= _FEWEST_DOF, dof - 2, dof)


def student(dof: Array, effective: Array) -> tuple[Array, Array]:
    """The degrees of freedom that ``effective`` parameters leave, and what turns a variance into a squared scale."""
    left = jnp.maximum(dof - effective, _FEWEST_DOF)
    return jnp.where(dof >= _FEWEST_DOF, left, dof), jnp.where(dof >= _FEWEST_DOF, 1 - 2 / left, 1)


def covariance(spread: Spread) -> Float[Array, "m m"]:
    design = spread.design
    matrix = design.rotation @ spread.matrix[1:, 1:] @ design.rotation.T + spread.complement.matrix()
    return jnp.where(spread.dof <= 2, jnp.inf, matrix / design.scale[:, None] / design.scale / (1 - 2 / spread.dof))


def at_rows(spread: Spread, rows: Float[Array, "p m"]) -> Float[Array, " p"]:
    """The squared scale of the curve."""
    scaled = spread.design.scaled(rows)
    rotated = jnp.pad(scaled @ spread.design.rotation, [(0, 0), (1, 0)], constant_values=1)
    return jnp.maximum(jnp.sum(rotated @ spread.matrix * rotated, axis=1), 0) + spread.complement.variances_of(scaled)


def draw(key: Array, spread: Spread, num_draws: int) -> tuple[Float[Array, "draw m"], Float[Array, " draw"]]:
    """Errors of the coefficients and of the intercept."""
    design, keys, size = spread.design, variates.split(key, 3), len(spread.matrix)
    sds = safe_sqrt(jnp.diagonal(spread.matrix))
    units = jnp.where(sds > 0, sds, 1)
    # A diagonal just over 1 lets the correlations be factorised where an entry is certain, or two move as one.
    diagonal = 1 + 16 * size * jnp.finfo(sds.dtype).eps
    correlation = Dense.of(jnp.where(jnp.eye(size, dtype=bool), diagonal, spread.matrix / units[:, None] / units))
    errors = variates.normal(keys[0], (num_draws, size)) @ correlation.root * sds
    weights = errors[:, 1:] @ design.rotation.T + spread.complement.sample(noise_across(keys[1], design, num_draws))
    factors = variates.student_stretch(keys[2], spread.dof, (num_draws, 1))
    coef = factors * weights / design.scale
    return coef, factors[:, 0] * errors[:, 0] - coef @ design.offset


@jax.jit(static_argnums=3)
def draw_curves(key: Array, matrix: Float[Array, "p p"], dof: Array, num_draws: int) -> Float[Array, "draw p"]:
    """Errors of a curve whose squared scale is ``matrix``, which may have any rank."""
    first, second = variates.split(key)
    errors = Spectral.of_covariance(matrix).sample(variates.normal(first, (num_draws, len(matrix))))
    return variates.student_stretch(second, dof, (num_draws, 1)) * errors
