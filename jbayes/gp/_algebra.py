"""The evidence and the posterior of a Gaussian process, from the covariance K of the observations.

A flat intercept is integrated out. Then P = K⁻¹ - K⁻¹11ᵀK⁻¹/(1ᵀK⁻¹1) takes the place of K⁻¹.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jbayes._core.special import LOG_2PI
from jbayes._linalg import Dense
from jbayes.gp._kernels import Kernel

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# The inverse is found in this many strips of columns, unless they would be too narrow for BLAS to be efficient.
_STRIPS, _NARROWEST = 6, 128


class Solved(NamedTuple):
    """L with LLᵀ = K, L⁻¹(y - intercept), L⁻¹1 / ‖L⁻¹1‖, and the intercept's mean and sd. Without one, those are 0."""

    factor: Float[Array, "n n"]
    white: Float[Array, " n"]
    ones: Float[Array, " n"]
    intercept: Array
    intercept_std: Array
    log_evidence: Array


def solve(covariance: Float[Array, "n n"], y: Float[Array, " n"], intercept: bool) -> Solved:
    matrix, origin = Dense.of(covariance, symmetrize=False), y[0] * intercept
    white, ones = matrix.whiten(jnp.stack([y - origin, jnp.ones_like(y)]))
    std = lax.rsqrt(ones @ ones) * intercept
    ones, shift = ones * std, (ones * std) @ white
    white -= shift * ones
    value = -(white @ white + (len(y) - intercept) * LOG_2PI + matrix.logdet()) / 2
    return Solved(matrix.factor, white, ones, origin + shift * std, std, value + jnp.log(std) if intercept else value)


def _folded_inverse(factor: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """(LLᵀ)⁻¹ with its lower triangle added to the upper, which has the same product with any symmetric matrix.

    A strip of columns needs only the part of L from its own diagonal on, which saves three fifths of the work.
    """
    size, strips = len(factor), []
    width = max(-(-size // _STRIPS), _NARROWEST)
    for start in range(0, size, width):
        unit = jnp.eye(min(width, size - start), size - start, dtype=factor.dtype)
        strip = Dense(factor[start:, start:]).solve(unit)
        strips.append(jnp.pad(2 * jnp.triu(strip) - unit * strip, [(0, 0), (start, 0)]))
    return jnp.concatenate(strips)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def log_evidence(covariance: Float[Array, "n n"], y: Float[Array, " n"], intercept: bool) -> Array:
    """Its derivative is (aaᵀ - P)/2 in K and -a in y, with a = Py, which is far cheaper than that of the factor."""
    return solve(covariance, y, intercept).log_evidence


@log_evidence.defjvp
def _tangent(intercept: bool, primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    found = solve(*primals, intercept)
    a, b = Dense(found.factor).unwhiten(jnp.stack([found.white, found.ones]))
    slope = (a * a[:, None] + b * b[:, None] - _folded_inverse(found.factor)) / 2
    return found.log_evidence, jnp.sum(slope * tangents[0]) - a @ tangents[1]


def covariance_of(kernel: Kernel, x: Array, noise_variance: Array) -> Float[Array, "n n"]:
    return kernel._between(x, x, True) + noise_variance * jnp.eye(len(x), dtype=x.dtype)


def curve_given(kernel: Kernel, solved: Solved, x: Array, rows: Array, pairs: bool) -> tuple[Array, Array]:
    """The curve's posterior mean at the ``rows``, and its variance there or its covariance for all ``pairs``."""
    white, prior = Dense(solved.factor).whiten(kernel._between(x, rows, True).T).T, kernel._between(rows, rows, pairs)
    mean, rest = solved.intercept + solved.white @ white, solved.intercept_std - solved.ones @ white
    if pairs:
        return mean, prior - white.T @ white + rest * rest[:, None]
    return mean, jnp.maximum(prior - jnp.sum(white**2, 0) + rest**2, 0)
