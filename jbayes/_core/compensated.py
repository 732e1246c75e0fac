"""Sums of products in about twice the working precision, for residuals that cancel.

A compiler may fuse a product into the sum that follows it, which breaks Dekker's and Veltkamp's transformations. Here
factors are split by masking bits, and every product that matters is exact, so that fusing changes nothing.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

if TYPE_CHECKING:
    from jaxtyping import Array


class Pair(NamedTuple):
    """The unevaluated sum high + low, where ``high`` is that sum rounded. It carries no derivative."""

    high: Array
    low: Array


def exact(value: Array) -> Pair:
    # The barrier hides constants, which XLA would reassociate: (x + a) + b becomes x + (a + b).
    return Pair(*lax.optimization_barrier((lax.stop_gradient(value), jnp.zeros_like(value))))


def _two_sum(a: Array, b: Array) -> Pair:
    """a + b with its rounding error (Knuth)."""
    total = a + b
    part = total - a
    return Pair(total, (a - (total - part)) + (b - part))


def _split(value: Array) -> tuple[Array, Array]:
    """The value rounded to half its bits, and the rest. A product of two such halves is exact."""
    integer = np.dtype(f"int{8 * value.dtype.itemsize}").type
    unit = 1 << (jnp.finfo(value.dtype).nmant + 2) // 2
    bits = (lax.bitcast_convert_type(value, integer) + integer(unit // 2)) & integer(-unit)
    high = lax.bitcast_convert_type(bits, value.dtype)
    return high, value - high


def add(a: Pair, b: Pair) -> Pair:
    """a + b, with an error of order ε²(|a| + |b|)."""
    high, error = _two_sum(a.high, b.high)
    return _two_sum(high, error + (a.low + b.low))


def multiply(a: Array, b: Pair) -> Pair:
    """a b, with an error of order ε²|a b|."""
    (a1, a2), (b1, b2) = _split(lax.stop_gradient(a)), _split(b.high)
    high, error = _two_sum(a1 * b1, a1 * b2 + a2 * b1)
    return _two_sum(high, error + (a2 * b2 + a * b.low))


def total(terms: Pair, axis: int) -> Pair:
    """The sum along ``axis``, in any order."""
    zero = np.zeros((), terms.high.dtype)
    return Pair(*lax.reduce(tuple(terms), (zero, zero), lambda a, b: tuple(add(Pair(*a), Pair(*b))), (axis,)))
