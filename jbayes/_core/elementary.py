"""Functions that inner loops spend their time in, as straight-line code that a CPU vectorises.

In float64, XLA calls the C library's ``log`` for one number at a time, and its ``erf_inv`` evaluates three polynomials.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._core.platform import on_cpu

if TYPE_CHECKING:
    from jaxtyping import Array

# log((1 + s)/(1 - s)) = s Σ 2s²ᵏ/(2k + 1), highest power first. These terms reach float64's precision for |s| < 0.172.
_SERIES = tuple(2 / (2 * k + 1) for k in range(9, -1, -1))
_ROOT_HALF_BITS, _MANTISSA_BITS = np.float64(math.sqrt(0.5)).view(np.int64), np.int64(52)

# fmt: off
# c, P and Q of `normal_quantile`, highest power first: minimax fits with relative errors of 3e-13 and 6e-8.
_QUANTILES = {
    "float64": (
        2.0,
        (0.0008888959080907243, -0.00010536298126905069, 0.003449688670183647, 0.011563252246355304,
         0.018032082485287464, 0.06923492140432459, 0.07300318384946865, 0.31815041050999654, 0.18915404888330845,
         0.9388931038674425, 0.11440623870390774, 1.253314137315222),
        (0.0006279487406677934, -0.0012963581819767443, 0.006685843806114488, -0.012062125369380217,
         0.0659719986326519, -0.13999691529653485, 0.448065062788613, -0.6753763486280575, 1.2798477450347598,
         -0.955914579758363, 1.0),
    ),
    "float32": (
        3.0,
        (0.496911274061475, 1.306688249713387, 2.118187702890033, 2.467297959112091, 1.9875206972029806,
         1.2533141537410881),
        (0.33221630573975863, 0.18467446424905018, 1.2140626883700565, 0.015017172584912052, 1.0),
    ),
}
# fmt: on


def polynomial(coefficients: Iterable[Any], x: Array) -> Any:
    """By Horner's rule, highest power first. ``jnp.polyval`` would make a loop of it."""
    return functools.reduce(lambda total, coefficient: total * x + coefficient, coefficients)


def _is_slow(x: Array) -> bool:
    return x.dtype == np.float64 and on_cpu()


def _log_of_normal(x: Array, less_one: Array | None = None) -> Array:
    """For a positive normal x = 2ᵉm with √½ ≤ m < √2. ``less_one`` is x - 1 before any rounding."""
    bits = lax.bitcast_convert_type(x, np.int64)
    exponent = (bits - _ROOT_HALF_BITS) >> _MANTISSA_BITS
    f = lax.bitcast_convert_type(bits - (exponent << _MANTISSA_BITS), np.float64) - 1
    f = f if less_one is None else lax.select(exponent == 0, less_one, f)
    s = f / (2 + f)
    return exponent.astype(np.int32).astype(x.dtype) * math.log(2) + s * polynomial(_SERIES, s * s)


@jax.jit
def _log_of_any(x: Array, less_one: Array | None = None) -> Array:
    special = jnp.where(x == 0, -jnp.inf, jnp.where(x > 0, x, jnp.nan))
    return jnp.where((x > 0) & (x < jnp.inf), _log_of_normal(x, less_one), special)


@jax.custom_jvp
def log(x: Array) -> Array:
    """``jnp.log`` of floats, to within a few roundings."""
    return _log_of_any(x) if _is_slow(x) else jnp.log(x)


@jax.custom_jvp
def log1p(x: Array) -> Array:
    """``jnp.log1p`` of floats, to within a few roundings."""
    return _log_of_any(1 + x, x) if _is_slow(x) else jnp.log1p(x)


log.defjvps(lambda tangent, _, x: tangent / x)
log1p.defjvps(lambda tangent, _, x: tangent / (1 + x))


@jax.jit
def normal_quantile(x: Array) -> Array:
    """Φ⁻¹((1 + x)/2) for |x| < 1, as x P(t)/Q(t) with t = √(c² - log(1 - x²)) - c. It is exactly odd.

    XLA stores a quotient of two arrays, whereas it would compute a product again for each use.
    """
    c, above, below = _QUANTILES[x.dtype.name]
    size = jnp.abs(x)
    t = jnp.sqrt(c * c - (_log_of_normal if _is_slow(x) else jnp.log)((1 - size) * (1 + size))) - c
    return x * polynomial(above, t) / polynomial(below, t)
