"""Exact binomial and Poisson draws of any size, by order statistics (Devroye, 1986, chapter X).

``jax.random.poisson`` works in single precision, and ``jax.random.binomial`` loses its acceptance test to rounding at
huge counts. Each round here leaves about the square root of the count still to be drawn.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import lax

from jbayes._core import variates

if TYPE_CHECKING:
    from jaxtyping import Array


def binomial(key: Array, trials: Array, chance: Array) -> Array:
    """How many of ``trials`` uniform points fall below ``chance``. The i-th smallest is Beta(i, trials + 1 - i)."""

    def split(state: tuple[Array, ...]) -> tuple[Array, ...]:
        step, total, left, p = state
        size = jnp.maximum(left, 1)
        rank = jnp.clip(jnp.ceil(size * p), 1, size)
        logs = variates.log_gamma(variates.fold_in(key, step), jnp.stack([rank, size - rank + 1]))
        point = jax.nn.sigmoid(logs[0] - logs[1])
        below = (point <= p) & (p > 0)
        total = total + jnp.where(below & (left > 0), rank, 0)
        p = jnp.where(below, jnp.where(p < 1, (p - point) / (1 - point), 1), p / point)
        return step + 1, total, jnp.where(below, size - rank, rank - 1), p

    trials, chance = lax.stop_gradient(jnp.broadcast_arrays(trials, chance))
    # The count starts as NaN if an argument is.
    state: tuple[Array, ...] = (jnp.uint32(0), 0 * trials * chance, trials, chance)
    return lax.while_loop(lambda state: (state[2] > 0).any(), split, state)[1]


def poisson(key: Array, mean: Array) -> Array:
    """How many arrivals of a unit-rate process come before ``mean``. The m-th comes at a Gamma(m) time.

    m is so large that it comes later, but for a chance under 1e-30; the arrivals before it are then uniform.
    """
    first, second = variates.split(key)
    mean = lax.stop_gradient(mean)
    rank = jnp.ceil(2 * mean) + 150
    return binomial(second, rank - 1, jnp.minimum(mean / variates.gamma(first, rank), 1))
