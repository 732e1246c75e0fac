"""The Bessel functions of the von Mises distribution, in forms that neither overflow nor cancel."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax.scipy import special

from jbayes._core.elementary import polynomial
from jbayes._core.special import LOG_2PI

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike

# 1 - I₁(κ)/I₀(κ) = Σₖ cₖ / κᵏ for k = 1, 2, ..., which is good to double precision from κ = 100 on.
_SERIES = (1 / 2, 1 / 8, 1 / 8, 25 / 128, 13 / 32, 1073 / 1024, 103 / 32, 375733 / 32768)


def bessel_ratio(concentration: Array) -> tuple[Array, Array]:
    """A(κ) = I₁(κ)/I₀(κ) and 1 - A(κ) for κ ≥ 0, each to full relative accuracy."""
    large = concentration >= 100
    small, inverse = jnp.where(large, 1, concentration), 1 / jnp.where(large, concentration, 100)
    ratio = special.i1e(small) * jnp.exp(-log_scaled_i0(small))
    rest = inverse * polynomial(_SERIES[::-1], inverse)
    return jnp.where(large, 1 - rest, ratio), jnp.where(large, rest, 1 - ratio)


@jax.custom_jvp
def log_scaled_i0(concentration: Array) -> Array:
    """log I₀(κ) - κ for κ ≥ 0. Its derivative is A(κ) - 1, where autodiff would cancel at large κ and give 0 at 0."""
    return jnp.log(special.i0e(concentration))


@log_scaled_i0.defjvp
def _log_scaled_i0_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return log_scaled_i0(*primals), -bessel_ratio(*primals)[1] * tangents[0]


def von_mises_log_density(angle: ArrayLike, mean: ArrayLike, concentration: ArrayLike) -> Array:
    """κ cos(θ - μ) - log 2πI₀(κ), as -2κ sin²((θ - μ)/2) - log 2π - (log I₀(κ) - κ). It is NaN for κ < 0."""
    kappa = jnp.asarray(concentration, jnp.result_type(angle, mean, concentration, float))
    value = -2 * kappa * jnp.sin(jnp.subtract(angle, mean) / 2) ** 2 - LOG_2PI - log_scaled_i0(kappa)
    return jnp.where(kappa >= 0, value, jnp.nan)
