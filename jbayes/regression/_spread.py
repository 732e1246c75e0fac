"""How far the truth may lie from a point estimate whose hyperparameters were learned.

The measure is the posterior mean of (w - ŵ)(w - ŵ)ᵀ, with the hyperparameters integrated out. Bands and draws are those
of the Student-t distribution about ŵ that has this covariance, and the degrees of freedom that the residuals have.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jbayes._core import variates
from jbayes._core.records import record, static
from jbayes._linalg import Complement, Spectral
from jbayes.regression._posterior import PlugIn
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


@record
class Learned(PlugIn):
    """The posterior at the optimum of some hyperparameters, with what it takes to integrate over them instead."""

    knows_alpha: bool = static()
    knows_beta: bool = static()

    @property
    def precisions(self) -> tuple[Array | None, Array | None]:
        """α and β, or None for one that was learned."""
        alpha = 1 / self.given.prior_variance if self.knows_alpha else None
        return alpha, 1 / self.given.noise_variance if self.knows_beta else None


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


@jax.jit(static_argnums=3)
def draw_curves(key: Array, matrix: Float[Array, "p p"], dof: Array, num_draws: int) -> Float[Array, "draw p"]:
    """Errors of a curve whose squared scale is ``matrix``, which may have any rank."""
    first, second = variates.split(key)
    errors = Spectral.of_covariance(matrix).sample(variates.normal(first, (num_draws, len(matrix))))
    return variates.student_stretch(second, dof, (num_draws, 1)) * errors
