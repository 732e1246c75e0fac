"""Special functions that keep their digits where the textbook formula cancels."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import lax
from jax.scipy import special

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike

LOG_2PI = math.log(2 * math.pi)
# Pairs of terms that give double precision below 30 degrees of freedom.
_DEPTH = 24


def _stirling_error(x: Array) -> Array:
    """log Γ(x) - (x - ½) log x + x - ½ log 2π, to double precision for x ≥ 15, and single from 4."""
    r = 1 / (x * x)
    return (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r * (1 / 1680 - r / 1188)))) / x


def log_rising(a: ArrayLike, n: ArrayLike) -> Array:
    """log Γ(a + n) - log Γ(a) for n ≥ 0, accurate also when a is so large that the two terms agree in every digit."""
    large = jnp.asarray(a) >= (15 if jnp.result_type(a, float) == jnp.float64 else 4)
    x, small = jnp.where(large, a, 15.0), jnp.where(large, 1.0, a)
    series = (x - 0.5) * jnp.log1p(n / x) + n * (jnp.log(x + n) - 1) + _stirling_error(x + n) - _stirling_error(x)
    return jnp.where(large, series, special.gammaln(small + n) - special.gammaln(small))


def radial_student_log_density(dof: Array, square: Array, size: int) -> Array:
    """The standard Student-t log density in ``size`` dimensions, at a point of this squared length."""
    constant = log_rising(dof / 2, size / 2) - size / 2 * jnp.log(math.pi * dof)
    return constant - (dof + size) / 2 * jnp.log1p(square / dof)


def student_log_density(t: Array, dof: Array) -> Array:
    """The standard Student-t log density; the normal one where ``dof`` is infinite."""
    normal = jnp.isinf(dof)
    student = radial_student_log_density(jnp.where(normal, 1.0, dof), t * t, 1)
    return jnp.where(normal, -0.5 * (t * t + LOG_2PI), student)


def student_cdf(t: Array, dof: Array) -> Array:
    """The standard Student-t distribution function; the normal one where ``dof`` is infinite.

    The incomplete beta function slows down and loses digits as dof grows, so from 30 on, Hill's (1970, Algorithm 395)
    transformation to a normal deviate takes over. It is good to about 1e-11 there.
    """
    t = jnp.clip(t, -1e18, 1e18)
    a = jnp.clip(dof, 30, 1e15) - 0.5
    b = 48 * a * a
    y = a * jnp.log1p(t * t / (a + 0.5))
    # A square root at 0 would leave the median without a derivative.
    tiny = jnp.abs(t) < 1e-8
    root = jnp.where(tiny, t * jnp.sqrt(a / (a + 0.5)), jnp.sign(t) * jnp.sqrt(jnp.where(tiny, 1, y)))
    many = special.ndtr(root * (1 + (y + 3 - (((0.4 * y + 3.3) * y + 24) * y + 85.5) / (0.8 * y * y + 100 + b)) / b))
    few = dof < 30
    return lax.cond(jnp.any(few), lambda: jnp.where(few, _few_cdf(t, jnp.minimum(dof, 30)), many), lambda: many)


def _few_cdf(t: Array, dof: Array) -> Array:
    """The incomplete beta function's continued fraction, summed from a fixed depth upward. JAX's own is far slower."""
    far = t * t > 3 * dof / (dof + 2)
    a, b, x = jnp.where(far, dof / 2, 0.5), jnp.where(far, 0.5, dof / 2), jnp.where(far, dof, t * t) / (dof + t * t)

    def rise(step: Array, below: Array) -> Array:
        m = (_DEPTH - step).astype(x.dtype)
        even = 1 + m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m) * below)
        return 1 - (a + m - 1) * (a + b + m - 1) * x / ((a + 2 * m - 2) * (a + 2 * m - 1) * even)

    part = t * jnp.exp(student_log_density(t, dof)) / lax.fori_loop(0, _DEPTH, rise, jnp.ones_like(x))
    return jnp.where(far, (t > 0) - part / dof, 0.5 + part)
