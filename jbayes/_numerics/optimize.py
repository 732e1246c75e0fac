"""The optax loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike


def scalar_newton(max_step: ArrayLike) -> optax.GradientTransformationExtraArgs:
    """Newton's method for one parameter, always downhill and at most ``max_step`` far, with autodiff curvature."""

    def update(gradient: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Array, Any]:
        curvature = jax.jvp(jax.grad(extra["value_fn"]), (params,), (jnp.ones_like(params),))[1]
        step = gradient / jnp.maximum(jnp.abs(curvature), jnp.finfo(params.dtype).tiny)
        return -jnp.clip(step, -jnp.asarray(max_step), max_step), state

    return optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), update)


def minimize(
    loss: Callable[[Array], Array], start: Array, optimizer: Any, tolerance: ArrayLike, max_steps: int
) -> tuple[Array, Array]:
    """Step until no entry of the gradient exceeds ``tolerance``. Returns the point and that largest entry there."""
    optimizer = optax.with_extra_args_support(optimizer)

    def unfinished(carry: tuple[Any, ...]) -> Array:
        count, _, _, (_, gradient) = carry
        return (count < max_steps) & (jnp.max(jnp.abs(gradient)) > tolerance)

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        count, point, state, (value, gradient) = carry
        updates, state = optimizer.update(gradient, state, point, value=value, grad=gradient, value_fn=loss)
        point = optax.apply_updates(point, updates)
        return count + 1, point, state, jax.value_and_grad(loss)(point)

    carry = (jnp.int32(0), start, optimizer.init(start), jax.value_and_grad(loss)(start))
    _, point, _, (_, gradient) = lax.while_loop(unfinished, step, carry)
    return point, jnp.max(jnp.abs(gradient))
