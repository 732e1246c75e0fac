"""The nearest mode of a log density, and the Laplace approximation there."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxprs_in_params

from jbayes._core.special import LOG_2PI

if TYPE_CHECKING:
    from jaxtyping import Array, Float


class Mode(NamedTuple):
    """``root`` is R, where RRᵀ is the inverse of the curvature, and ``log_mass`` is Laplace's approximation."""

    position: Any
    log_density: Any
    root: Any
    log_mass: Any
    found: Any


class _Search(NamedTuple):
    """The next trial is ``length`` times ``direction`` from the best point so far, where the sds are about ``unit``."""

    length: Any
    direction: Any
    unit: Any
    done: Any
    best: Mode


def reverse_only(function: Callable[..., Any], *arguments: Any) -> bool:
    """Whether a function holds a ``custom_vjp``, as an ODE solver does. Such a gradient has no forward derivative."""

    def holds(jaxpr: Any) -> bool:
        return any(
            equation.primitive.name.startswith("custom_vjp") or any(map(holds, jaxprs_in_params(equation.params)))
            for equation in jaxpr.eqns
        )

    return holds(jax.make_jaxpr(function)(*arguments).jaxpr)


def find_mode(function: Callable[[Array], Array], start: Float[Array, " size"], max_steps: int = 150) -> Mode:
    """Newton's method on the absolute curvature, with shorter steps after a failure. No unit affects it."""
    function = jax.jit(function)
    return find_mode_by_gradient(jax.value_and_grad(function), start, reverse_only(function, start), max_steps)


def find_mode_by_gradient(
    slope: Callable[[Array], tuple[Array, Array]], start: Float[Array, "*block size"], inexact: bool, max_steps: int
) -> Mode:
    """:func:`find_mode`, given the value and gradient. Independent blocks, with a value each, climb side by side.

    An ``inexact`` slope comes from a solver or a quadrature. Its curvature is taken from differences, and the search
    stops within a hundredth of an sd, since the value and the gradient may disagree below that.
    """
    *blocks, size = start.shape
    advance = functools.partial(_advance, inexact=inexact)

    def step(carry: tuple[Any, _Search]) -> tuple[Any, _Search]:
        count, search = carry
        position = search.best.position + search.length[..., None] * search.direction
        measured = _by_differences(slope, position, search.unit) if inexact else _by_autodiff(slope, position)
        return count + 1, (jax.vmap(advance) if blocks else advance)(search, position, *measured)

    low, no = jnp.full(blocks, -jnp.inf, start.dtype), jnp.zeros(blocks, bool)
    nowhere = Mode(start, low, jnp.broadcast_to(jnp.eye(size), (*start.shape, size)), low, no)
    first = _Search(jnp.ones_like(low), jnp.zeros_like(start), jnp.where(start == 0, 1, jnp.abs(start)), no, nowhere)
    return lax.while_loop(lambda carry: (carry[0] < max_steps) & ~carry[1].done.all(), step, (0, first))[1].best


def _by_autodiff(slope: Callable[..., Any], position: Array) -> tuple[Array, Array, Array]:
    def along(offset: Array) -> tuple[Array, tuple[Array, Array]]:
        value, gradient = slope(position + offset)
        return gradient, (value, gradient)

    hessian, (value, gradient) = jax.jacfwd(along, has_aux=True)(jnp.zeros(position.shape[-1], position.dtype))
    return value, gradient, hessian


def _by_differences(slope: Callable[..., Any], position: Array, unit: Array) -> tuple[Array, Array, Array]:
    """Central differences over a small part of an sd. They run one by one, as a solver's steps differ between them."""
    size = position.shape[-1]
    width, axes = jnp.finfo(position.dtype).eps ** 0.2 * unit, jnp.eye(size, dtype=position.dtype)
    offsets = jnp.concatenate([jnp.zeros_like(axes[:1]), axes, -axes])
    values, gradients = lax.map(lambda offset: slope(position + width * offset), offsets)
    hessian = jnp.moveaxis(gradients[1 : size + 1] - gradients[size + 1 :], 0, -1) / (2 * width[..., None, :])
    return values[0], gradients[0], hessian


def _advance(search: _Search, position: Array, value: Array, gradient: Array, hessian: Array, inexact: bool) -> _Search:
    eps, size, best = jnp.finfo(position.dtype).eps, len(position), search.best
    first, finite = best.log_density == -jnp.inf, jnp.isfinite(value + gradient.sum() + hessian.sum())
    unit = lax.rsqrt(jnp.where(finite & (jnp.diagonal(hessian) != 0), jnp.abs(jnp.diagonal(hessian)), 1))
    scaled = jnp.where(finite, -hessian * unit * unit[:, None], jnp.eye(size))
    bends, axes = jnp.linalg.eigh(scaled) if size > 1 else (scaled[0], jnp.eye(1))
    sizes = jnp.maximum(jnp.abs(bends), eps**0.75)
    root = unit[:, None] * axes * lax.rsqrt(sizes)
    log_mass = value + jnp.log(unit).sum() + (size * LOG_2PI - jnp.log(sizes).sum()) / 2
    white, rounding = gradient @ root, 16 * eps * jnp.abs(value)
    direction, done, shortest = root @ white, white @ white < eps**0.75 + rounding, eps
    if inexact:
        # A solver can take without end at a wild value, so no step does much more than double a coordinate.
        reach = 1 + jnp.abs(position)
        direction, unit = direction / jnp.maximum(jnp.max(jnp.abs(direction) / reach), 1), jnp.minimum(unit, reach)
        # The curvature counts once its differences were as wide as it says that they should be.
        done = (white @ white < eps**0.25 + rounding) & jnp.all(jnp.abs(jnp.log(search.unit / unit)) < 2)
        rounding, shortest = rounding + eps**0.25 / 8, eps**0.75
    new = Mode(position, value, root, log_mass, done & (bends[0] > eps**0.75))
    accepted = _Search(jnp.where(first, 1, jnp.minimum(4 * search.length, 1)), direction, unit, done, new)
    rejected = search._replace(length=search.length / 4, done=search.done | first | (search.length < shortest))
    better = finite & (value >= best.log_density - rounding) & ~search.done
    return jax.tree.map(functools.partial(jnp.where, better), accepted, rejected)
