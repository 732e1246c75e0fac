"""Densities and quantiles of the Beta, Gamma and Student-t laws that keep their digits at any size of parameter.

JAX's incomplete beta and gamma functions lose accuracy as their parameters grow, and the former has no derivative in
them. Here all three laws are read off one variable, v = logit(x) - log(a / b) with x ~ Beta(a, b). Its density is
log-concave with its mode at 0, so one fixed quadrature rule gives every tail.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln, ndtri, xlogy

from jbayes._core.special import LOG_2PI, _stirling_error
from jbayes._solve.roots import find_root

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike

# Leading terms of a tail that are summed exactly. What is left of it is then smooth enough for the rule.
_LIFT = 8
# The rule spans the stretch over which the log density falls by this much.
_DEPTH = 38.0
# From here on, Stirling's series has double precision.
_LARGE = 15.0
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(24)


def log_peak(a: Array) -> Array:
    """a log a - a - log Γ(a): the log density of the log of a Gamma(a) variable, at its mode."""
    large, small = jnp.where(a >= _LARGE, a, _LARGE), jnp.where(a >= _LARGE, 1.0, a)
    stirling = (jnp.log(large) - LOG_2PI) / 2 - _stirling_error(large)
    return jnp.where(a >= _LARGE, stirling, small * jnp.log(small) - small - gammaln(small))


def gamma_log_density(x: Array, shape: Array, rate: ArrayLike) -> Array:
    """log Gamma(x | shape, rate), written around the mean m, where r = x / m and log r - (r - 1) stays small."""
    inverse_mean = rate / shape
    ratio = x * inverse_mean
    near = jnp.abs(ratio - 1) < 0.5
    gap = jnp.where(near, ratio - 1, 0)
    far = xlogy(shape - 1, x) + shape * (jnp.log(inverse_mean) + 1 - ratio)
    kernel = jnp.where(near, shape * (jnp.log1p(gap) - gap) - jnp.log(x), far)
    return jnp.where(x < 0, -jnp.inf, kernel + log_peak(shape))


def _rise(step: Array, a: Array, b: Array, odds: Array) -> Array:
    """log f(u + step) - log f(u), where f is the density of u = logit(x) and ``odds`` is exp(u)."""
    # The density is the same with the roles of a and b swapped. Working from the rarer side avoids cancellation.
    swap = odds > 1
    step, rare, fraction = jnp.where(swap, -step, step), jnp.where(swap, b, a), jnp.where(swap, 1, odds) / (1 + odds)
    capped = jnp.minimum(step, 0.9 * math.log(jnp.finfo(step.dtype).max))
    return rare * step - (a + b) * (jnp.log1p(fraction * jnp.expm1(capped)) + (step - capped))


def offset_log_density(v: Array, a: Array, b: Array) -> Array:
    """The log density of v."""
    return log_peak(a) + log_peak(b) - log_peak(a + b) + _rise(v, a, b, a / b)


def _reach(a: Array, b: Array, odds: Array) -> Array:
    """How far to the left of log(odds) the log density has fallen by ``_DEPTH``, by Newton's method on its log."""

    def slope(odds: Array) -> Array:
        return (a - b * odds) / (1 + odds)

    def improve(_: int, reach: Array) -> Array:
        fall = -_rise(-reach, a, b, odds)
        return jnp.maximum(reach + jnp.log(_DEPTH / fall) * fall / slope(odds * jnp.exp(-reach)), reach / 4)

    curvature = (a + b) / (1 + odds) * odds / (1 + odds)
    parabola = 2 * _DEPTH / (slope(odds) + jnp.sqrt(slope(odds) ** 2 + 2 * _DEPTH * curvature))
    return lax.fori_loop(0, 2, improve, parabola)


def _mills_ratio(v: Array, a: Array, b: Array) -> Array:
    """The mass below v over the density at v, by Iₓ(a, b) = xᵃ(1 - x)ᵇ / (a B(a, b)) + Iₓ(a + 1, b) and then the rule.

    It needs x ≤ (a + 1) / (a + b + 2).
    """
    odds = a / b * jnp.exp(v)
    reach = _reach(*lax.stop_gradient((a + _LIFT, b, odds)))
    steps = reach[..., None] * jnp.asarray((_NODES + 1) / 2, v.dtype)
    heights = jnp.exp(_rise(-steps, a[..., None] + _LIFT, b[..., None], odds[..., None]))
    ratio = reach * (heights * jnp.asarray(_WEIGHTS / 2, v.dtype)).sum(-1)
    for lift in reversed(range(_LIFT)):
        ratio = (1 + ratio * odds / (1 + odds) * (a + b + lift)) / (a + lift)
    return ratio


@jax.jit
def offset_log_cdf(v: Array, a: Array, b: Array) -> Array:
    """The log of the distribution function of v."""
    v, a, b = jnp.broadcast_arrays(v, a, b)
    left = v <= jnp.log1p(1 / a) - jnp.log1p(1 / b)
    ratio = _mills_ratio(jnp.where(left, v, -v), jnp.where(left, a, b), jnp.where(left, b, a))
    tail = offset_log_density(v, a, b) + jnp.log(ratio)
    return jnp.where(left, tail, jnp.log1p(-jnp.exp(jnp.where(left, -1, tail))))


def _cornish_fisher(z: Array, a: Array, b: Array) -> Array:
    """The quantile of v at the normal deviate z, with an error of the order of z³ / min(a, b) standard deviations."""
    return z * jnp.sqrt(1 / a + 1 / b) + (1 / b - 1 / a) * (z * z + 2) / 6


@jax.jit
def offset_quantile(probability: Array, a: Array, b: Array) -> Array:
    """The quantile of v. The log of its distribution function is concave, which suits Newton's method."""
    probability, a, b = jnp.broadcast_arrays(probability, a, b)
    lower = probability <= 0.5
    tail, a, b = jnp.where(lower, probability, 1 - probability), jnp.where(lower, a, b), jnp.where(lower, b, a)
    expansion = _cornish_fisher(ndtri(tail), a, b)
    # Beyond this size the expansion is the more exact, as rounding enters the density in proportion to √size.
    normal = jnp.minimum(a, b) > float(jnp.finfo(a.dtype).eps) ** (-2 / 3)
    a, b = jnp.where(normal, 1, a), jnp.where(normal, 1, b)

    # Far to the left the log distribution function is a straight line, which lies above it everywhere.
    intercept = log_peak(a) + log_peak(b) - log_peak(a + b) + (a + b) * jnp.log1p(a / b) - jnp.log(a)
    rough = _cornish_fisher(ndtri(tail), jnp.maximum(a, 1), jnp.maximum(b, 1))
    rough += jnp.log(jnp.maximum(a, 1) / a) - jnp.log(jnp.maximum(b, 1) / b)
    line = (jnp.log(tail) - intercept) / a
    start = jnp.where(a < 1, line, jnp.maximum(line, rough))
    root = find_root(
        lambda v: offset_log_cdf(v, a, b),
        lambda v: jnp.exp(offset_log_density(v, a, b) - offset_log_cdf(v, a, b)),
        jnp.log(tail),
        lax.stop_gradient(start),
        lax.stop_gradient(1 / a + 1 / b + 16 * jnp.sqrt(1 / a + 1 / b)),
    )
    return jnp.where(lower, 1, -1) * jnp.where(normal, expansion, root)


def boundless(a: Array) -> Array:
    """A b so large that v is log(G / a) with G ~ Gamma(a, 1), to rounding."""
    return lax.stop_gradient(a + 100) / jnp.finfo(a.dtype).eps


def beta_quantile(probability: Array, a: Array, b: Array) -> Array:
    return jax.nn.sigmoid(offset_quantile(probability, a, b) + jnp.log(a / b))


def gamma_quantile(probability: Array, shape: Array, rate: ArrayLike) -> Array:
    return shape / rate * jnp.exp(offset_quantile(probability, shape, boundless(shape)))


def student_quantile(probability: Array, dof: Array) -> Array:
    """t = √ν sinh(v / 2), where a = b = ν / 2."""
    return jnp.sqrt(dof) * jnp.sinh(offset_quantile(probability, dof / 2, dof / 2) / 2)
