"""The von Mises model with its prior: the direction is integrated out exactly, and log κ by quadrature."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp

from jbayes._numerics.bessel import log_scaled_i0
from jbayes._numerics.records import record
from jbayes._numerics.special import LOG_2PI
from jbayes.circular._angles import Resultant
from jbayes.circular._table import Table, find_bulk, tabulate

if TYPE_CHECKING:
    from jaxtyping import Array, Float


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


def log_joint(data: Resultant, prior: Prior, log_kappa: Array) -> Array:
    """log p(θ, log κ) + n log 2π, from p(θ | κ) = I₀(c) / (I₀(κ₀) (2πI₀(κ))ⁿ), with c the concentration of μ."""
    kappa = jnp.exp(log_kappa)
    mean = given_concentration(data, prior, kappa)
    scaled = log_scaled_i0(mean.length) - log_scaled_i0(prior.strength) - data.count * log_scaled_i0(kappa)
    return scaled - mean.deficit + prior.log_density(kappa) + log_kappa


def tabulate_concentration(data: Resultant, prior: Prior) -> tuple[Table, Array]:
    """The posterior of log κ, and the log evidence per radian: NaN if the posterior runs off to κ = ∞."""

    def log_density(log_kappa: Array) -> Array:
        return log_joint(data, prior, log_kappa)

    dtype = data.length.dtype
    limit = jnp.asarray(min(150, 0.7 * math.log(jnp.finfo(dtype).max)), dtype)
    table = tabulate(log_density, *find_bulk(log_density, limit))
    runaway = (table.high >= limit) & (table.mass[-1].sum() > 1e-4)
    return table, jnp.where(runaway, jnp.nan, table.log_normalizer - data.count * LOG_2PI)
