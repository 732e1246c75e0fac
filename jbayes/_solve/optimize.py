"""The optax loop."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jbayes.errors import DataError, ModelError

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike

# One object, so that compiled programs are found again.
LBFGS = optax.lbfgs()


def as_optimizer(optimizer: Any) -> Any:
    """A user's optimiser, or None."""
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise DataError(f"optimizer must be an optax optimiser, such as optax.adam(0.1), not {optimizer!r:.60}.")
    return optimizer


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def without_derivative(value: Any, message: str) -> Any:
    """``value``, but a derivative through it raises this error, where it would otherwise be silently wrong."""
    return value


@without_derivative.defjvp
def _raise(message: str, primals: Any, tangents: Any) -> Any:
    raise ModelError(message)


def minimize(
    loss: Callable[[Array], Array], start: Array, optimizer: Any, tolerance: ArrayLike, max_steps: int
) -> tuple[Array, Array, Array]:
    """Step until no entry of the gradient exceeds ``tolerance``. Returns the point, that largest entry, and the loss.

    An optimiser with a line search has already found the next value and gradient, and stops once it gains nothing.
    """
    # The loss is differentiated here and in the line search, and ``jit`` lets them share one trace.
    loss, optimizer = jax.jit(loss), optax.with_extra_args_support(optimizer)
    first = optimizer.init(start)
    searches = optax.tree_utils.tree_get(first, "grad") is not None

    def unfinished(carry: tuple[Any, ...]) -> Array:
        count, _, _, (_, gradient) = carry
        return (count < max_steps) & (jnp.max(jnp.abs(gradient), initial=0) > tolerance)

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        count, point, state, (value, gradient) = carry
        updates, state = optimizer.update(gradient, state, point, value=value, grad=gradient, value_fn=loss)
        moved = optax.apply_updates(point, updates)
        if not searches:
            return count + 1, moved, state, jax.value_and_grad(loss)(moved)
        new = optax.tree_utils.tree_get(state, "value"), optax.tree_utils.tree_get(state, "grad")
        level = new[0] <= value + 4 * jnp.finfo(value.dtype).eps * jnp.abs(value)
        better = (new[0] < value) | (level & (jnp.abs(new[1]).max() < jnp.abs(gradient).max()))
        point, new = jax.tree.map(functools.partial(jnp.where, better), (moved, new), (point, (value, gradient)))
        return jnp.where(better, count + 1, max_steps), point, state, new

    carry = (jnp.int32(0), start, first, jax.value_and_grad(loss)(start))
    _, point, _, (value, gradient) = lax.while_loop(unfinished, step, carry)
    return point, jnp.max(jnp.abs(gradient), initial=0), value
