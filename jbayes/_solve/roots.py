"""Roots of increasing functions, such as quantiles, by Newton's method safeguarded with bisection."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import lax

from jbayes._core.slopes import with_slope

if TYPE_CHECKING:
    from jaxtyping import Array

# Enough to widen a bracket by twenty orders of magnitude, and then to bisect it down to rounding.
_MAX_STEPS = 200


def find_root(
    function: Callable[[Array], Array], derivative: Callable[[Array], Array], value: Array, start: Array, width: Array
) -> Array:
    """Solve function(x) = value on the real line, entry by entry. ``width`` is the rough scale of x.

    Newton steps are kept inside the bracket found so far, whose open side widens geometrically.
    """
    eps = jnp.finfo(start.dtype).eps

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, x, low, high, reach, last, done = state
        excess = function(x) - value
        low, high = jnp.where(excess <= 0, x, low), jnp.where(excess >= 0, x, high)
        bounded = jnp.isfinite(high - low)
        newton = x - excess / derivative(x)
        move = jnp.abs(newton - x)
        trusted = (newton >= low) & (newton <= high) & (move <= jnp.where(bounded, last / 2, reach))
        new = jnp.where(trusted, newton, jnp.where(bounded, (low + high) / 2, x - jnp.sign(excess) * reach))
        new = jnp.where(done, x, new)
        last = jnp.abs(new - x)
        done = ~(last > eps**0.75 * width + 2 * eps * jnp.abs(x))
        return count + 1, new, low, high, 3 * reach, last, done

    far, no = jnp.full_like(start, jnp.inf), jnp.zeros(start.shape, bool)
    state: Any = jnp.int32(0), start, -far, far, jnp.broadcast_to(2 * width, far.shape), far, no
    root = lax.stop_gradient(lax.while_loop(lambda s: (s[0] < _MAX_STEPS) & ~jnp.all(s[-1]), step, state)[1])
    # The derivative of the implicit function is that of a last Newton step.
    return with_slope(root, (value - function(root)) / lax.stop_gradient(derivative(root)))
