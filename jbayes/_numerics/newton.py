"""The nearest mode of a log density, and the Laplace approximation there."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jbayes._numerics.special import LOG_2PI

if TYPE_CHECKING:
    from jaxtyping import Array, Float


class Mode(NamedTuple):
    """``root`` is R, where RRᵀ is the inverse of the curvature, and ``log_mass`` is Laplace's approximation."""

    position: Any
    log_density: Any
    root: Any
    log_mass: Any
    found: Any


def climb(function: Callable[[Array], Array], start: Float[Array, " size"], max_steps: int = 150) -> Mode:
    """Newton's method on the absolute curvature, with shorter steps after a failure. No unit affects it."""
    eps, size = jnp.finfo(start.dtype).eps, len(start)

    def slope(position: Array) -> tuple[Array, tuple[Array, Array]]:
        value, gradient = jax.value_and_grad(function)(position)
        return gradient, (value, gradient)

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        count, length, direction, _, mode = carry
        position = mode.position + length * direction
        hessian, (value, gradient) = jax.jacfwd(slope, has_aux=True)(position)
        finite = jnp.isfinite(value + gradient.sum() + hessian.sum())
        unit = lax.rsqrt(jnp.where(finite & (jnp.diagonal(hessian) != 0), jnp.abs(jnp.diagonal(hessian)), 1))
        bends, axes = jnp.linalg.eigh(jnp.where(finite, -hessian * unit * unit[:, None], jnp.eye(size)))
        sizes = jnp.maximum(jnp.abs(bends), eps**0.75)
        root = unit[:, None] * axes * lax.rsqrt(sizes)
        white = gradient @ root
        done = white @ white < eps**0.75 + 16 * eps * jnp.abs(value)
        log_mass = value + jnp.log(unit).sum() + (size * LOG_2PI - jnp.log(sizes).sum()) / 2
        new = Mode(position, value, root, log_mass, done & (bends[0] > eps**0.75))
        better = finite & (value >= mode.log_density - 16 * eps * jnp.abs(value))
        accepted = jnp.where(count == 0, 1.0, jnp.minimum(4 * length, 1)), root @ white, done, new
        rejected = length / 4, direction, (count == 0) | (length < eps), mode
        return count + 1, *jax.tree.map(lambda a, b: jnp.where(better, a, b), accepted, rejected)

    low, no = jnp.full((), -jnp.inf, start.dtype), jnp.zeros((), bool)
    carry = 0, jnp.ones((), start.dtype), jnp.zeros_like(start), no, Mode(start, low, jnp.eye(size), low, no)
    return lax.while_loop(lambda carry: (carry[0] < max_steps) & ~carry[3], step, carry)[4]
