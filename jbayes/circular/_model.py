"""The von Mises model with its prior: the direction is integrated out exactly, and log κ by quadrature."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import lax

from jbayes._core.bessel import log_scaled_i0
from jbayes._core.records import record
from jbayes._core.special import LOG_2PI
from jbayes._solve.quadrature import Table, find_bulk, tabulate
from jbayes.circular._angles import Resultant

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# Each zoom on so many nodes narrows the range of u about tenfold.
_SEARCH_NODES = 32


@record
class Prior:
    """μ ~ von Mises(direction, strength), independent of κ ~ concentration, or if that is None p(κ) = 1/(1 + κ)²."""

    direction: Float[Array, ""]
    strength: Float[Array, ""]
    concentration: Any

    def log_density(self, kappa: Array) -> Array:
        return -2 * jnp.log1p(kappa) if self.concentration is None else self.concentration.log_prob(kappa)


def given_concentration(data: Resultant, prior: Prior, kappa: Array) -> Resultant:
    """Given κ, μ is von Mises. Its direction and concentration are those of κ Σ wₙ exp(iθₙ) + κ₀ exp(iμ₀)."""
    return Resultant(data.direction, kappa * data.length, kappa * data.deficit).plus(prior.direction, prior.strength)


def log_concentration(data: Resultant, u: Array) -> Array:
    """The variable of integration is u, with log κ = u - exp(-u) - ½ log(1 + n).

    Below κ = 1/√n the likelihood is flat, and this squeezes the long tail that log κ has there.
    """
    return u - jnp.exp(-u) - lax.stop_gradient(jnp.log1p(data.count)) / 2


def log_joint(data: Resultant, prior: Prior, u: Array) -> Array:
    """log p(θ, u) + n log 2π, from p(θ | κ) = I₀(c) / (I₀(κ₀) (2πI₀(κ))ⁿ), with c the concentration of μ."""
    log_kappa = log_concentration(data, u)
    kappa = jnp.exp(log_kappa)
    mean = given_concentration(data, prior, kappa)
    scaled = log_scaled_i0(mean.length) - log_scaled_i0(prior.strength) - data.count * log_scaled_i0(kappa)
    return scaled - mean.deficit + prior.log_density(kappa) + log_kappa + jnp.log1p(jnp.exp(-u))


def integrate_concentration(data: Resultant, prior: Prior) -> tuple[Table, Array]:
    """The posterior of u, and the log evidence per radian: NaN if the posterior runs off to κ = ∞."""
    log_density = functools.partial(log_joint, data, prior)
    reach = 0.6 * math.log(jnp.finfo(data.length.dtype).max)
    lowest, highest = jnp.array([-math.log(reach), min(reach, 150)], data.length.dtype)
    # Beyond this depth the density is lost in the rounding of its peak.
    depth = -math.log(jnp.finfo(lowest.dtype).eps)
    table = tabulate(log_density, *find_bulk(log_density, lowest, highest, depth, _SEARCH_NODES))
    runaway = (table.high >= highest) & (table.mass[-1].sum() > 1e-4)
    return table, jnp.where(runaway, jnp.nan, table.log_normalizer - data.count * LOG_2PI)
