"""A short adaptive Metropolis chain over a fit's hyperparameters, from which its bands are estimated.

It moves along one axis of the posterior's covariance at a time, which it learns in warm-up (Haario, Saksman and
Tamminen, 2001), by Bactrian steps (Yang and Rodríguez, 2013). Its key is fixed, so a fit has one set of bands.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jbayes._core import variates
from jbayes._linalg import Dense

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# Sweeps between updates of the covariance.
_WINDOW = 32
# A Bactrian step is ±_HUMP plus noise. It is most efficient at this length in sds, and is then accepted this often.
_HUMP, _LENGTH, _ACCEPTANCE = 0.95, 2.3, 0.3
# The fraction of steps that are as long as the prior is wide, so that the chain can reach another mode.
_LONG_STEPS = 0.1
# Up to this many operations in one factorisation, a thorough chain takes a few seconds.
_CHEAP = 2**24


class Schedule(NamedTuple):
    """Windows of warm-up and of sampling, and the sweeps between the draws that are kept."""

    warmup: int
    sampling: int
    thin: int

    @classmethod
    def for_work(cls, operations: int) -> Schedule:
        """A large problem gets a shorter chain: each step costs more, and its data leave less to be uncertain of."""
        return cls(5, 16, 2) if operations <= _CHEAP else cls(3, 2, 2)


def explore(
    log_density: Callable[[Array, Any], Array],
    start: Float[Array, " d"],
    widths: Float[Array, " d"],
    schedule: Schedule,
    rest: Any = None,
    gibbs: Callable[[Array, Array, Any], Any] | None = None,
) -> tuple[Float[Array, "draw d"], Any]:
    """Draws of ``point`` and ``rest`` from ``log_density(point, rest)``. A NaN density is a rejection.

    ``widths`` are the prior's scales. ``gibbs(key, point, rest)`` draws a new ``rest`` before each sweep.
    """
    size, key = len(start), jax.random.key(0, impl="threefry2x32")

    def sweep(state: tuple[Any, ...], count: Array) -> tuple[tuple[Any, ...], Any]:
        point, rest, value, axes = state
        keys = variates.split(variates.fold_in(key, count), 3)
        if gibbs is not None:
            rest = gibbs(keys[0], point, rest)
            value = log_density(point, rest)
        noise, (sign, kind, threshold) = variates.normal(keys[1], (size,)), variates.uniform(keys[2], (3, size))
        steps, long = jnp.where(sign < 0.5, -_HUMP, _HUMP) + (1 - _HUMP**2) ** 0.5 * noise, kind < _LONG_STEPS
        moves = jnp.where(long, jnp.diag(widths * noise), axes * steps).T

        def step(carry: tuple[Array, Array], given: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
            (point, value), (move, threshold) = carry, given
            new = log_density(point + move, rest)
            accepted = (jnp.log(threshold) < new - value) | (jnp.isnan(value) & ~jnp.isnan(new))
            return (jnp.where(accepted, point + move, point), jnp.where(accepted, new, value)), accepted

        (point, value), accepted = lax.scan(step, (point, value), (moves, threshold))
        # The gain starts high, since a step may have to shrink by many orders of magnitude, as for a period.
        gain = jnp.where(count < schedule.warmup * _WINDOW, 4 * lax.rsqrt(1 + count.astype(start.dtype)), 0)
        axes *= jnp.exp(jnp.where(long, 0, gain * (accepted.astype(start.dtype) - _ACCEPTANCE)))
        return (point, rest, value, axes), (point, rest)

    def window(state: tuple[Any, ...], index: Array) -> tuple[tuple[Any, ...], Any]:
        (*state_after, axes), draws = lax.scan(sweep, state, index * _WINDOW + jnp.arange(_WINDOW))
        white = _LENGTH * Dense(axes).whiten(draws[0] - draws[0].mean(0))
        # The present axes count for a few draws in each dimension, which keeps the estimate of full rank.
        pooled = (white.T @ white + 4 * size * jnp.eye(size, dtype=start.dtype)) / (_WINDOW + 4 * size)
        axes = jnp.where((index > 0) & (index < schedule.warmup - 1), axes @ Dense.of(pooled).factor, axes)
        return (*state_after, axes), jax.tree.map(lambda leaf: leaf[:: schedule.thin], draws)

    first = start, rest, log_density(start, rest), jnp.diag(widths / 4)
    _, draws = lax.scan(window, first, jnp.arange(schedule.warmup + schedule.sampling))
    return jax.tree.map(lambda leaf: lax.collapse(leaf[schedule.warmup :], 0, 2), draws)


def mean_over(function: Callable[[Any], Any], draws: Any) -> Any:
    """The mean of ``function`` over the draws, one at a time, so that only one result is ever in memory."""
    count, shapes = len(jax.tree.leaves(draws)[0]), jax.eval_shape(function, jax.tree.map(lambda leaf: leaf[0], draws))

    def add(total: Any, draw: Any) -> tuple[Any, None]:
        return jax.tree.map(lambda so_far, own: so_far + own / count, total, function(draw)), None

    return lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), draws)[0]
