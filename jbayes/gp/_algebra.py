"""The evidence and the posterior of a Gaussian process, from the covariance K of the observations.

A flat intercept is integrated out. Then P = K⁻¹ - K⁻¹11ᵀK⁻¹/(1ᵀK⁻¹1) takes the place of K⁻¹.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from jbayes._numerics.special import LOG_2PI

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# A triangle up to this size is inverted whole.
_LEAF = 160


class Solved(NamedTuple):
    """L with LLᵀ = K, L⁻¹(y - intercept), L⁻¹1 / ‖L⁻¹1‖, and the intercept's mean and sd. Without one, those are 0."""

    factor: Float[Array, "n n"]
    white: Float[Array, " n"]
    ones: Float[Array, " n"]
    intercept: Array
    intercept_std: Array
    log_evidence: Array


def solve(covariance: Float[Array, "n n"], y: Float[Array, " n"], intercept: bool) -> Solved:
    factor, origin = lax.linalg.cholesky(covariance, symmetrize_input=False), y[0] * intercept
    white, ones = solve_triangular(factor, jnp.stack([y - origin, jnp.ones_like(y)], 1), lower=True).T
    std = lax.rsqrt(ones @ ones) * intercept
    ones, shift = ones * std, (ones * std) @ white
    white -= shift * ones
    value = -(white @ white + (len(y) - intercept) * LOG_2PI) / 2 - jnp.log(jnp.diagonal(factor)).sum()
    return Solved(factor, white, ones, origin + shift * std, std, value + jnp.log(std) if intercept else value)


def _invert(factor: Float[Array, "n n"]) -> tuple[Array, Array]:
    """L⁻¹ and (LLᵀ)⁻¹, by halves, which skips most of the zeros that whole products would multiply."""
    if (size := len(factor)) <= _LEAF:
        inverse = solve_triangular(factor, jnp.eye(size, dtype=factor.dtype), lower=True)
        return inverse, inverse.T @ inverse
    half = size // 2
    (top, top_square), (bottom, bottom_square) = _invert(factor[:half, :half]), _invert(factor[half:, half:])
    corner = -bottom @ (factor[half:, :half] @ top)
    cross = bottom.T @ corner
    inverse = jnp.block([[top, jnp.zeros_like(corner.T)], [corner, bottom]])
    return inverse, jnp.block([[top_square + corner.T @ corner, cross.T], [cross, bottom_square]])


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def log_evidence(covariance: Float[Array, "n n"], y: Float[Array, " n"], intercept: bool) -> Array:
    """Its derivative is (aaᵀ - P)/2 in K and -a in y, with a = Py, which is far cheaper than that of the factor."""
    return solve(covariance, y, intercept).log_evidence


@log_evidence.defjvp
def _tangent(intercept: bool, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    found = solve(*primals, intercept)
    a, b = solve_triangular(found.factor, jnp.stack([found.white, found.ones], 1), lower=True, trans="T").T
    slope = (a * a[:, None] + b * b[:, None] - _invert(found.factor)[1]) / 2
    return found.log_evidence, jnp.sum(slope * tangents[0]) - a @ tangents[1]


def conditional(found: Solved, cross: Float[Array, "n p"]) -> tuple[Array, Array, Array]:
    """At new points, the mean, and V and r such that the covariance is the prior's - VᵀV + rrᵀ."""
    white = solve_triangular(found.factor, cross, lower=True)
    return found.intercept + found.white @ white, white, found.intercept_std - found.ones @ white
