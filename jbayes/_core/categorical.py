"""Sums over the states of a discrete variable, which lie on the first axis, and draws of one."""

from __future__ import annotations

import functools
import itertools
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

# Up to this many states, a sum over them is written out, which makes a mixture's labels five times as fast to draw.
FEW_STATES = 8


def over_states(combine: Any, array: Float[Array, "state ..."]) -> Float[Array, "..."]:
    """The reduction of the first axis by a ufunc."""
    return functools.reduce(combine, list(array)) if len(array) <= FEW_STATES else combine.reduce(array, axis=0)


def pick(uniform: Float[Array, "..."], logs: Float[Array, "state ..."]) -> tuple[Int[Array, "..."], Bool[Array, "..."]]:
    """A state with probability in proportion to exp(logs), and whether any state was possible."""
    top = over_states(jnp.maximum, logs)
    weights = jnp.exp(logs - top)
    if len(logs) <= FEW_STATES:
        *below, total = itertools.accumulate(list(weights))
        chosen = sum((part / total < uniform for part in below), jnp.zeros(top.shape, int))
    else:
        # A parallel cumulative sum may round upward at a state of no weight.
        running = jnp.where(weights > 0, jnp.cumsum(weights, 0), 0)
        chosen = jnp.argmax(running >= uniform * running.max(0), 0)
    return chosen, top > -jnp.inf
