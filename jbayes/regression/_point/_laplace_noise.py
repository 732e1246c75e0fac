"""Least absolute deviations for one problem, Σ wᵢ|rᵢ|, alone or with a penalty."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jbayes._backend import in_small_batches
from jbayes._linalg.rows import center_rows
from jbayes.regression._point._scaling import Options, Scaling, Solution, follow_path, scaling_of
from jbayes.regression._point._simplex import Point, Program, origin, solve_program
from jbayes.regression._point._tools import implicit, independent_columns, nonzero

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float


class _Data(NamedTuple):
    """The working columns after one of ones, (y - level) / unit, and the weights. With no intercept, the ones are 0."""

    rows: Float[Array, "n m+1"]
    target: Float[Array, " n"]
    weights: Float[Array, " n"]
    level: Float[Array, ""]
    unit: Float[Array, ""]
    valid: Bool[Array, ""]


def _median(y: Array, weights: Array) -> Array:
    order = jnp.argsort(y)
    below = jnp.cumsum(weights[order])
    return y[order[jnp.argmax(2 * below >= below[-1])]]


def _prepare(x: Array, y: Array, weights: Array | None, scaling: Scaling, intercept: bool) -> _Data:
    """y's level is its median and its unit a geometric mean, so that a wild outlier costs the other rows no digits."""
    valid = scaling.valid & jnp.isfinite(y).all()
    weights = jnp.where(valid, jnp.ones_like(y) if weights is None else weights, 0)
    counts = weights > 0
    level = _median(*lax.stop_gradient((y, weights))) if intercept else jnp.zeros((), y.dtype)
    target = jnp.where(counts, y - level, 0)
    counted = jnp.where(target != 0, weights, 0)
    unit = lax.stop_gradient(jnp.exp(counted @ jnp.log(nonzero(jnp.abs(target))) / nonzero(counted.sum())))
    columns = jnp.where(scaling.used, (x - lax.stop_gradient(scaling.center)) / scaling.unit, 0)
    rows = jnp.where(counts[:, None], jnp.column_stack([jnp.full_like(y, intercept), columns]), 0)
    return _Data(rows, target / unit, weights, level, unit, valid)


def _program(rows: Array, data: _Data, prior: Array, sparse: bool) -> Program:
    """The objective with Σ priorⱼ|bⱼ| if ``sparse``, and with ½ Σ priorⱼbⱼ² if not."""
    return Program(
        jnp.vstack([rows, jnp.eye(len(prior), dtype=rows.dtype)]),
        jnp.pad(data.target, (0, len(prior))),
        jnp.concatenate([data.weights, prior * sparse]),
        None if sparse else prior,
    )


def _differentiable(program: Program, point: Point) -> Array:
    """``point.coef``, with the derivative of the optimality conditions on its held rows B:

    Hb - Σ cᵢ sideᵢ aᵢ - Bᵀμ = 0 and Bb = target.
    """
    rows, target, cost, curvature = program
    held = point.held
    ties, values = jnp.where(held[:, None], rows[point.basis], 0), jnp.where(held, target[point.basis], 0)
    curvature = jnp.zeros_like(point.coef) if curvature is None else curvature
    downhill = (cost * point.side) @ rows
    # A coefficient that nothing determines, as the intercept between two medians, is kept where it is.
    loose = (curvature == 0) & (ties == 0).all(0)

    def equations(unknowns: tuple[Array, Array]) -> tuple[Array, Array]:
        coef, force = unknowns
        balance = curvature * coef - downhill - force @ ties
        return jnp.where(loose, coef - point.coef, balance), jnp.where(held, values - ties @ coef, force)

    def solve(right: tuple[Array, Array]) -> tuple[Array, Array]:
        system = jnp.block([[jnp.diag(curvature + loose), -ties.T], [-ties, jnp.diag(~held)]])
        both = in_small_batches(jnp.linalg.solve)(lax.stop_gradient(system), jnp.concatenate(right))
        return both[: len(curvature)], both[len(curvature) :]

    # The equations are linear, so one Newton step gives the multipliers μ.
    start = point.coef, jnp.zeros(held.shape, rows.dtype)
    return implicit(equations, (point.coef, -solve(lax.stop_gradient(equations(start)))[1]), solve)[0]


def _in_caller_units(
    data: _Data, scaling: Scaling, coef: Array, cost: Array, optimality: Array, done: Array
) -> Solution:
    objective = (jnp.abs(data.target - coef @ data.rows.T) @ data.weights + cost) * data.unit
    slopes = coef[..., 1:] * (data.unit / scaling.unit)
    offset = data.level + data.unit * coef[..., 0] - slopes @ lax.stop_gradient(scaling.center)
    return Solution(slopes, offset, objective, optimality, done, data.valid).checked()


def solve_lad(
    x: Float[Array, "n m"], y: Float[Array, " n"], weights: Float[Array, " n"] | None, intercept: bool
) -> tuple[Solution, Bool[Array, " m"]]:
    """The solution, and the columns that were left out as dependent."""
    scaling = scaling_of(lax.stop_gradient(center_rows(x, weights)), intercept, True)
    rank = (len(y) if weights is None else jnp.count_nonzero(weights)) - intercept
    keep, _ = independent_columns(scaling.rows, scaling.sizes, rank)
    data = _prepare(x, y, weights, scaling._replace(used=keep), intercept)
    held = ~(jnp.append(intercept, keep) & data.valid)
    program = _program(data.rows, data, jnp.zeros(len(held), y.dtype), True)
    fixed = lax.stop_gradient(program)
    point, coef, optimality, done = solve_program(fixed, origin(fixed.target, held))
    coef = _differentiable(program, point._replace(coef=coef))
    solution = _in_caller_units(data, scaling, coef, jnp.zeros((), y.dtype), optimality, done)
    return solution, ~keep & solution.valid


def _top_penalty(data: _Data, stretch: Array, sparse: bool, intercept: bool) -> Array:
    """Just above the least penalty that zeroes every coefficient; or the ridge's scale, Σ wx² / mean |y - median|."""
    if not sparse:
        spread = data.weights @ jnp.abs(data.target) / data.weights.sum() * data.unit
        return jnp.mean(data.weights @ data.rows[:, 1:] ** 2 / stretch**2) / nonzero(spread)
    signs, tied = jnp.sign(data.target), data.target == 0
    # The rows at the median share the force that balances the others.
    signs = jnp.where(tied, -intercept * (data.weights @ signs) / nonzero(data.weights @ tied), signs)
    return 1.001 * jnp.abs((data.weights * signs) @ data.rows[:, 1:] / stretch).max()


def _row_space(rows: Array, shape: Array) -> tuple[Array, Array]:
    """Fewer columns for a wide design, and the map back: under a round prior the answer lies in the rows' span."""
    root = jnp.sqrt(shape[1:] * len(shape))
    span, triangle = in_small_batches(jnp.linalg.qr)((rows[:, 1:] / root).T)
    back = jax.scipy.linalg.block_diag(jnp.ones((1, 1), rows.dtype), span / root[:, None])
    return jnp.column_stack([rows[:, 0], triangle.T]), back


def solve_laplace_noise(
    x: Float[Array, "n m"],
    y: Float[Array, " n"],
    weights: Float[Array, " n"] | None,
    penalty: Float[Array, " path"] | None,
    options: Options,
) -> tuple[Solution, Float[Array, " path"]]:
    """The path and its penalties."""
    scaling = scaling_of(center_rows(x, weights), options.intercept, options.standardize)
    data, sparse = _prepare(x, y, weights, scaling, options.intercept), options.prior == "laplace"
    stretch = jnp.where(scaling.used & data.valid, scaling.scale / scaling.unit, 1)
    if penalty is None:
        penalty = options.grid(_top_penalty(data, stretch, sparse, options.intercept))
    allowed = (penalty >= 0) & (penalty < jnp.inf)
    data, strength = data._replace(valid=data.valid & allowed.all()), jnp.where(allowed, penalty, 1)
    shape = jnp.pad(stretch if sparse else stretch**2 * data.unit, (1, 0))

    fixed, back = lax.stop_gradient(data), None
    rows, prior = fixed.rows, lax.stop_gradient(shape)
    if not sparse and x.shape[1] > len(y):
        rows, back = _row_space(rows, prior / fixed.unit)
        prior = jnp.pad(jnp.full(len(y), fixed.unit / len(shape)), (1, 0))
    first = jnp.arange(len(prior)) == 0
    held = jnp.where(first, ~(options.intercept & data.valid), sparse)

    def step(start: Point, strength: Array) -> tuple[Point, tuple[Point, Array, Array]]:
        point, coef, optimality, done = solve_program(_program(rows, fixed, strength * prior, sparse), start)
        side = jnp.pad(point.side, (0, len(shape) - len(prior)))
        return point, (point._replace(coef=coef if back is None else back @ coef, side=side), optimality, done)

    def at(strength: Array, point: Point) -> Array:
        return _differentiable(_program(data.rows, data, strength * shape, sparse), point)

    points, optimality, done = follow_path(step, origin(jnp.pad(fixed.target, (0, len(prior))), held), strength)
    coef = jnp.where(jnp.append(options.intercept, scaling.used), jax.vmap(at)(strength, points), 0)
    cost = strength * ((jnp.abs(coef) if sparse else coef**2 / 2) @ shape)
    return _in_caller_units(data, scaling, coef, cost, optimality, done), penalty
