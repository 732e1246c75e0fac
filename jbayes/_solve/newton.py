"""The nearest mode of a log density by Newton's method, and the Laplace approximation there.

Each step uses the absolute values of the Hessian's eigenvalues, so it goes uphill from anywhere (Nocedal and Wright,
2006, section 3.4). The Hessian is first scaled to a unit diagonal, so the units of the coordinates do not matter.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jbayes._backend import computed_once
from jbayes._core.failures import defined
from jbayes._core.precision import array_module
from jbayes._core.special import LOG_2PI
from jbayes._tracing.jaxprs import equations

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# A rejected step is shortened by this factor, and an accepted one may grow by it, up to a whole Newton step.
_BACKTRACK = 4
# From this many dimensions on, a Hessian costs far more than three values. A line search over these fractions of a step
# then halves the number of Hessians that a start from the prior needs.
_LINE_SEARCH_SIZE, _FRACTIONS = 4, (1.0, 0.4, 0.1)


class Mode(NamedTuple):
    """``root`` is R, where RRᵀ is the inverse of the curvature, and ``log_mass`` is Laplace's approximation.

    ``step`` is the next Newton step, which would double the digits of the position. ``decrement`` is its squared length
    in sds, or twice what it would gain.
    """

    position: Any
    log_density: Any
    root: Any
    log_mass: Any
    found: Any
    step: Any
    decrement: Any


class _Search(NamedTuple):
    """The next trial is ``length`` times the step from the best point so far, where the sds are about ``unit``."""

    length: Any
    unit: Any
    done: Any
    best: Mode


def reverse_only(function: Callable[..., Any], *arguments: Any) -> bool:
    """Whether a function holds a ``custom_vjp``, as an ODE solver does. Such a gradient has no forward derivative."""
    return any(e.primitive.name.startswith("custom_vjp") for e in equations(jax.make_jaxpr(function)(*arguments)))


def find_mode(
    function: Callable[[Array], Any],
    start: Float[Array, "*block size"],
    max_steps: int = 150,
    *,
    tolerance: Any = None,
    longest_step: float | None = None,
    gives_gradient: bool = False,
) -> Mode:
    """The mode that Newton's method reaches from ``start``. Independent blocks, with a value each, go side by side.

    Args:
        function: The log density. If it ``gives_gradient`` beside its value, as a quadrature does, or holds a solver,
            it is inexact. Its curvature is then taken from differences, and the search stops within a hundredth of an
            sd, since the value and the gradient may disagree below that.
        tolerance: The decrement at which to stop, by default one that leaves about a millionth of an sd.
        longest_step: How far a coordinate may move at once.
    """
    (*blocks, size), eps = start.shape, float(jnp.finfo(start.dtype).eps)
    function = jax.jit(function)
    inexact = gives_gradient or reverse_only(function, start)
    tolerance = eps ** (0.25 if inexact else 0.75) if tolerance is None else tolerance
    searches = size >= _LINE_SEARCH_SIZE and not blocks and not inexact
    update = functools.partial(_update, inexact=inexact, tolerance=tolerance, longest=longest_step)

    def value_and_grad(position: Array) -> tuple[Array, Array]:
        if gives_gradient:
            return function(position)
        value, pull = jax.vjp(function, position)
        return value, pull(jnp.ones_like(value))[0]

    def step(carry: tuple[Any, _Search]) -> tuple[Any, _Search]:
        count, search = carry
        search = search._replace(length=_line_search(function, search)) if searches else search
        position = search.best.position + search.length[..., None] * search.best.step
        derivatives = _by_differences if inexact else _by_autodiff
        measured = computed_once(functools.partial(derivatives, value_and_grad), position, search.unit)
        return count + 1, (jax.vmap(update) if blocks else update)(search, position, *measured)

    low, no = jnp.full(blocks, -jnp.inf, start.dtype), jnp.zeros(blocks, bool)
    root = jnp.broadcast_to(jnp.eye(size, dtype=start.dtype), (*start.shape, size))
    nowhere = Mode(start, low, root, low, no, jnp.zeros_like(start), -low)
    first = _Search(jnp.ones_like(low), jnp.where(start == 0, 1, jnp.abs(start)), no, nowhere)
    return lax.while_loop(lambda carry: (carry[0] < max_steps) & ~carry[1].done.all(), step, (0, first))[1].best


def inverse_root(curvature: Any, unit: Any, floor: float) -> tuple[Any, Any]:
    """R, where RRᵀ is the inverse of the absolute curvature, and the eigenvalues for coordinates in ``unit``s.

    None counts as less than ``floor``. It computes in NumPy unless it is traced.
    """
    xp, scaled = array_module(), curvature * unit * unit[:, None]
    eigenvalues, axes = xp.linalg.eigh(scaled) if len(unit) > 1 else (scaled[0], xp.ones_like(scaled))
    return unit[:, None] * axes / xp.sqrt(xp.maximum(xp.abs(eigenvalues), floor)), eigenvalues


def _by_autodiff(value_and_grad: Callable[..., Any], position: Array, _: Array) -> tuple[Array, Array, Array]:
    def along(offset: Array) -> tuple[Array, tuple[Array, Array]]:
        value, gradient = value_and_grad(position + offset)
        return gradient, (value, gradient)

    hessian, (value, gradient) = jax.jacfwd(along, has_aux=True)(jnp.zeros(position.shape[-1], position.dtype))
    return value, gradient, hessian


def _by_differences(value_and_grad: Callable[..., Any], position: Array, unit: Array) -> tuple[Array, Array, Array]:
    """Central differences over a small part of an sd. They run one by one, as a solver's steps differ between them."""
    size = position.shape[-1]
    width, axes = jnp.finfo(position.dtype).eps ** 0.2 * unit, jnp.eye(size, dtype=position.dtype)
    offsets = jnp.concatenate([jnp.zeros_like(axes[:1]), axes, -axes])
    values, gradients = lax.map(lambda offset: value_and_grad(position + width * offset), offsets)
    hessian = jnp.moveaxis(gradients[1 : size + 1] - gradients[size + 1 :], 0, -1) / (2 * width[..., None, :])
    return values[0], gradients[0], hessian


def _line_search(function: Callable[[Array], Array], search: _Search) -> Array:
    """The best of a few lengths, or a shorter one if none gains. Near the mode, where rounding decides, the longest."""
    best, eps = search.best, jnp.finfo(search.length.dtype).eps
    lengths = search.length * jnp.array(_FRACTIONS, search.length.dtype)
    values = defined(jax.vmap(function)(best.position + lengths[:, None] * best.step))
    length = jnp.where(values.max() > best.log_density, lengths[values.argmax()], lengths[-1] / _BACKTRACK)
    return jnp.where(best.decrement < eps**0.25, search.length, length)


def _update(
    search: _Search,
    position: Array,
    value: Array,
    gradient: Array,
    hessian: Array,
    inexact: bool,
    tolerance: Any,
    longest: float | None,
) -> _Search:
    """Accept a trial and plan the next step, or shorten the last one."""
    eps, size, best = float(jnp.finfo(position.dtype).eps), len(position), search.best
    first, finite = best.log_density == -jnp.inf, jnp.isfinite(value + gradient.sum() + hessian.sum())
    curvature, floor = jnp.where(finite, -hessian, jnp.eye(size, dtype=position.dtype)), eps**0.75
    unit = lax.rsqrt(jnp.where(jnp.diagonal(curvature) != 0, jnp.abs(jnp.diagonal(curvature)), 1))
    root, eigenvalues = inverse_root(curvature, unit, floor)
    log_det = jnp.log(jnp.maximum(jnp.abs(eigenvalues), floor)).sum() - 2 * jnp.log(unit).sum()
    white, definite = gradient @ root, eigenvalues[0] > floor
    step, decrement, rounding = root @ white, white @ white, 16 * eps * jnp.abs(value)
    # Only a mode may be left early. Near a saddle the steps are short too, and then grow again.
    done = decrement < jnp.where(definite | inexact, tolerance, floor) + rounding
    # Where the density is a small difference of large terms, rounding stops the decrement from falling.
    done |= definite & (decrement < eps**0.5) & (decrement > 0.9 * best.decrement)
    if inexact:
        # A solver can take without end at a wild value, so no step does much more than double a coordinate.
        reach = 1 + jnp.abs(position)
        step, unit = step / jnp.maximum(jnp.max(jnp.abs(step) / reach), 1), jnp.minimum(unit, reach)
        # The curvature counts once its differences were as wide as it says that they should be.
        done &= jnp.all(jnp.abs(jnp.log(search.unit / unit)) < 2)
    if longest is not None:
        step /= jnp.maximum(jnp.max(jnp.abs(step)) / longest, 1)
    new = Mode(position, value, root, value + (size * LOG_2PI - log_det) / 2, done & definite, step, decrement)

    # After a line search, the next one starts from a whole step again.
    whole = first | (size >= _LINE_SEARCH_SIZE and not inexact)
    accepted = _Search(jnp.where(whole, 1, jnp.minimum(_BACKTRACK * search.length, 1)), unit, done, new)
    stuck = search.length * jnp.sqrt(jnp.maximum(best.decrement, 1)) < (floor if inexact else eps)
    rejected = search._replace(length=search.length / _BACKTRACK, done=search.done | first | stuck)
    # Near the mode, errors in the value can hide the gain.
    slack = rounding + jnp.where(inexact | (best.decrement < eps**0.25), eps**0.25 / 8, 0)
    better = finite & (value >= best.log_density - slack) & ~search.done
    return jax.tree.map(functools.partial(jnp.where, better), accepted, rejected)
