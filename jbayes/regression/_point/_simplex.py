"""Minimising Σ cᵢ|yᵢ - aᵢᵀb| + ½ Σ hⱼbⱼ² exactly, by a simplex method with long steps.

The *basis* is m independent rows, and the columns of its inverse are the edges: each moves one basis row's residual and
no other's. A basis row is *held* at zero residual, or is free. The gradient along the edges gives each held row's
multiplier u, and the point is optimal when |u| ≤ c for the held rows and u = 0 for the free ones.

A step lets go of a row that breaks this, and goes to the exact minimum along a line, passing as many kinks as pay
(Barrodale and Roberts, 1973). With no quadratic term the line is an edge, and the answer is a vertex. With one, it is
the Newton step over the free rows.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._backend import in_small_batches
from jbayes.regression._point._tools import epsilon, masked_triangle, nonzero, solve_gram

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int

# The rounding error of a multiplier, in units of ε times the size of its terms.
_NOISE = 4


class Program(NamedTuple):
    """The last m rows are the identity with target 0: they carry a Laplace prior, or cost nothing.

    ``rows`` has columns of like size, and ``target`` is of order 1.
    """

    rows: Float[Array, "n m"]
    target: Float[Array, " n"]
    cost: Float[Array, " n"]
    curvature: Float[Array, " m"] | None


class Point(NamedTuple):
    """Where the method stands. ``side`` is the sign of each residual, and 0 for a held row."""

    coef: Float[Array, " m"]
    residual: Float[Array, " n"]
    side: Float[Array, " n"]
    basis: Int[Array, " m"]
    held: Bool[Array, " m"]


def origin(target: Float[Array, " n"], held: Bool[Array, " m"]) -> Point:
    """The point b = 0, whose basis is the identity rows.

    Ties would let the method cycle, so each target is shifted by a few units of rounding, in no pattern that a design
    could share. Residuals are only ever updated from here, so that rounding cannot contradict their recorded sides.
    """
    count, width = len(target), len(held)
    index = jnp.arange(count, dtype=target.dtype)
    shifted = target + 16 * epsilon(target) * (1 + jnp.abs(target)) * jnp.sin(index * index + 1)
    side = jnp.where(shifted < 0, -1, jnp.ones_like(target))
    return Point(
        jnp.zeros(width, target.dtype),
        shifted.at[count - width :].set(0),
        side.at[count - width :].set(jnp.where(held, 0, 1).astype(side.dtype)),
        jnp.arange(count - width, count, dtype=jnp.int32),
        held,
    )


def _first_crossing(kinks: Array, jumps: Array, curvature: Array, descent: Array) -> Array:
    """The least t ≥ 0 where the slope, curvature t + Σ jumps[kinks ≤ t] - descent, is not negative.

    Positive floats are ordered like their bits, so bisecting the bits finds it exactly, and faster than a sort.
    """
    integer = np.dtype(f"int{8 * kinks.dtype.itemsize}")

    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = low + (high - low + 1) // 2
        length = lax.bitcast_convert_type(middle, kinks.dtype)
        rising = curvature * length + jnp.where(kinks <= length, jumps, 0).sum() >= descent
        return jnp.where(rising, low, middle), jnp.where(rising, middle, high)

    bracket = np.array(-1, integer), np.array(np.inf, kinks.dtype).view(integer)
    return lax.bitcast_convert_type(lax.fori_loop(0, 8 * integer.itemsize - 1, halve, bracket)[1], kinks.dtype)


def _multipliers(program: Program, point: Point, edges: Array) -> tuple[Array, Array]:
    """u = edgesᵀ(Σ cᵢ sideᵢ aᵢ - hb), and the size of the terms in that sum."""
    downhill, size = (program.cost * point.side) @ program.rows, (program.cost @ jnp.abs(program.rows)).max()
    if program.curvature is not None:
        downhill, size = downhill - program.curvature * point.coef, size + program.curvature * jnp.abs(point.coef)
    return downhill @ edges, jnp.broadcast_to(size, downhill.shape) @ jnp.abs(edges)


def _excess(program: Program, point: Point, multiplier: Array) -> Array:
    """By how much each basis row's multiplier is beyond its bound."""
    return jnp.abs(multiplier) - jnp.where(point.held, program.cost[point.basis], 0)


def _to_minimum(curvature: Array, edges: Array, free: Array, slope: Array) -> Array:
    """How far to go along each free edge E to the minimum of the quadratic: (EᵀHE)⁻¹ slope."""
    # The line search sets the length, so only the shape of H matters. An intercept has no curvature of its own; while
    # no row ties it down, it gets very little, so that it moves first.
    shape = jnp.sqrt(curvature / nonzero(curvature.max()))
    least = jnp.min(jnp.where(shape > 0, shape, 1))
    shape = jnp.where(shape > 0, shape, jnp.where(free.all() | (shape == 0).all(), least * epsilon(edges) ** 0.25, 0))
    return solve_gram(masked_triangle(shape[:, None] * edges, free), jnp.where(free, slope, 0))


class _State(NamedTuple):
    point: Point
    edges: Array
    multiplier: Array
    noise: Array
    steps: Array


def _improvable(program: Program, state: _State) -> Array:
    """Which basis rows call for a step. With no quadratic term a free row always does, so as to end on a vertex."""
    beyond = _excess(program, state.point, state.multiplier) > state.noise
    return beyond | ~state.point.held if program.curvature is None else beyond


def _priced(program: Program, point: Point, edges: Array, count: Array) -> _State:
    multiplier, size = _multipliers(program, point, edges)
    return _State(point, edges, multiplier, _NOISE * epsilon(edges) * size, count)


def _step(program: Program, state: _State) -> _State:
    (coef, residual, side, basis, held), edges, multiplier, noise, count = state
    rows, _, cost, curvature = program
    slots, indices = jnp.arange(len(coef)), jnp.arange(len(side))

    beyond, wanted = _excess(program, state.point, multiplier), _improvable(program, state)
    wanted = jnp.where((wanted & ~held).any(), wanted & ~held, wanted)
    slot = jnp.argmax(jnp.where(wanted, beyond / jnp.linalg.norm(edges, axis=0), -jnp.inf))
    sign = jnp.where(multiplier[slot] < 0, -1, jnp.ones((), coef.dtype))
    side = jnp.where(held[slot] & (indices == basis[slot]), -sign, side)
    held &= slots != slot

    if curvature is None:
        direction, line_curvature = sign * edges[:, slot], jnp.zeros((), coef.dtype)
        # Stopping just short of a level slope keeps rounding from carrying the step along a flat stretch.
        descent = jnp.maximum(beyond[slot] - noise[slot] / 2, noise[slot] / 2)
    else:
        slope = jnp.where(slots == slot, sign * beyond, multiplier)
        steps = _to_minimum(curvature, edges, ~held, slope)
        steps /= nonzero(jnp.abs(steps).max())
        direction = edges @ steps
        line_curvature, descent = curvature @ direction**2, steps @ slope

    rate = rows @ direction
    real = jnp.abs(rate) > 16 * epsilon(rows) * jnp.linalg.norm(rows, axis=1) * jnp.linalg.norm(direction)
    rate = jnp.where(real & (side != 0), rate, 0)
    kinks = jnp.where((side * rate > 0) & (cost > 0), jnp.maximum(side * residual, 0) / jnp.abs(rate), jnp.inf)
    length = _first_crossing(kinks, 2 * cost * jnp.abs(rate), line_curvature, descent)
    found = length < jnp.inf
    length = jnp.where(found, length, 0)
    row = jnp.argmax(jnp.where(kinks == length, jnp.abs(rate), 0))
    hit = found & (kinks[row] == length)

    pivots = rows[row] @ edges
    if curvature is not None:
        slot = jnp.argmax(jnp.where(held, -1, jnp.abs(pivots) / jnp.linalg.norm(edges, axis=0)))
    swapped, entered = hit & (slots == slot), hit & (indices == row)
    point = Point(
        coef + length * direction,
        jnp.where(entered, 0, residual - length * rate),
        jnp.where(entered, 0, jnp.where(kinks < length, -side, side)),
        jnp.where(swapped, row.astype(basis.dtype), basis),
        held | swapped,
    )
    edges = edges - jnp.outer(edges[:, slot], jnp.where(hit, (pivots - swapped) / pivots[slot], 0))
    # A line with no minimum means that rounding has won, so the remaining steps are given up.
    return _priced(program, point, edges, jnp.where(found, count + 1, 2**30))


def _minimize(program: Program, start: Point) -> _State:
    count, width = program.rows.shape
    limit = 200 + 20 * width * (count - width).bit_length()

    def unfinished(state: _State) -> Array:
        return _improvable(program, state).any() & (state.steps < limit)

    def refreshed(point: Point, count: Array) -> _State:
        return _priced(program, point, in_small_batches(jnp.linalg.inv)(program.rows[point.basis]), count)

    def run(state: _State) -> _State:
        # Updating the inverse gathers error, so it is computed afresh now and then, and before any verdict.
        stop = state.steps + 50 + width
        state = lax.while_loop(lambda s: unfinished(s) & (s.steps < stop), lambda s: _step(program, s), state)
        return refreshed(state.point, state.steps)

    return lax.while_loop(unfinished, run, refreshed(start, jnp.int32(0)))


def solve_program(program: Program, start: Point) -> tuple[Point, Float[Array, " m"], Float[Array, ""], Array]:
    """The last point, the minimiser, its violation of the optimality conditions, and whether the method ended itself.

    ``start`` may be the last point for other costs. The minimiser is that point, moved onto the targets without their
    shifts, and the violation is measured from those too.
    """
    state = _minimize(program, start)
    rows, target, cost, curvature = program
    coef, _, side, basis, held = state.point
    for _ in range(2):
        coef += state.edges @ jnp.where(held, target[basis] - rows[basis] @ coef, 0)
    size = 1 + jnp.abs(coef).max()
    if curvature is None:
        # More rows than the basis may pass through a vertex, so a zero need not be held to be one.
        coef = jnp.where((side[-len(coef) :] == 0) | (jnp.abs(coef) <= 16 * epsilon(coef) * size), 0, coef)

    residual = target - rows @ coef
    wrong = jnp.where(side == 0, jnp.abs(residual), -side * residual)
    primal = jnp.where(cost > 0, wrong / (jnp.abs(target) + (1 + jnp.abs(rows).sum(1)) * size), 0)
    dual = _excess(program, state.point, state.multiplier) / nonzero(state.noise / (_NOISE * epsilon(coef)))
    violation = jnp.maximum(jnp.maximum(primal.max(), dual.max()), 0)
    return state.point, coef, violation, ~_improvable(program, state).any()
