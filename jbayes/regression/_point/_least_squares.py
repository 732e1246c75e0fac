"""Least squares for one problem, refined until it is the exact solution for the numbers as given, rounded."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax import lax

from jbayes._core import compensated
from jbayes._core.slopes import with_slope
from jbayes._linalg.rows import center_rows, safe_sqrt
from jbayes.regression._point._scaling import (
    Scaling,
    Solution,
    finished,
    rounding_sizes,
    scaling_of,
    working_rows,
    working_target,
)
from jbayes.regression._point._tools import epsilon, implicit, independent_columns, nonzero, solve_gram

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

# A round that helps gains a bit at the least, and nearly always several digits.
_MOST_REFINEMENTS = 20


class Errors(NamedTuple):
    covariance: Float[Array, "m m"]
    coef_se: Float[Array, " m"]
    intercept_se: Float[Array, ""]
    noise_std: Float[Array, ""]
    residual_std: Float[Array, ""]
    dof: Float[Array, ""]
    exact: Bool[Array, ""]


def _residuals(x: Array, y: Array, weights: Array | None, coef: Array, intercept: Array) -> tuple[Array, Array, Array]:
    """r = y - intercept - Xb, XᵀWr and Σwr, each rounded only at the end."""
    fitted = compensated.total(compensated.multiply(x, compensated.exact(-coef)), axis=1)
    residual = compensated.add(compensated.add(compensated.exact(y), compensated.exact(-intercept)), fitted)
    weighted = residual if weights is None else compensated.multiply(weights, residual)
    products = compensated.multiply(x, compensated.Pair(weighted.high[:, None], weighted.low[:, None]))
    return residual.high, compensated.total(products, axis=0).high, compensated.total(weighted, axis=0).high


class _Refined(NamedTuple):
    coef: Array
    intercept: Array
    residual: Array
    slope: Array
    change: Array
    previous: Array
    steps: Array


def _refine(
    data: tuple[Array, Array, Array | None],
    scaling: Scaling,
    triangle: Array,
    start: _Refined,
    size: Array,
    intercept: bool,
) -> _Refined:
    """Add (TᵀT)⁻¹XᵀWr to the coefficients until that stops helping. Each round gains about -log₁₀(κε) digits."""
    x = data[0]

    def step(state: _Refined) -> _Refined:
        residual, products, total = _residuals(*data, state.coef, state.intercept)
        slope = jnp.where(scaling.used, (products - scaling.center * total) / scaling.weight / scaling.unit, 0)
        working = solve_gram(triangle, slope)
        move, lift = working / scaling.unit, total / scaling.weight * intercept
        return _Refined(
            state.coef + move,
            state.intercept + (lift - scaling.center @ move),
            residual - lift - (x - scaling.center) @ move,
            slope,
            jnp.abs(working).max() / nonzero(size),
            state.change,
            state.steps + 1,
        )

    def helps(state: _Refined) -> Array:
        shrinking = (state.steps < 3) | (state.change < state.previous / 2)
        return (state.change > 2 * epsilon(x)) & shrinking & (state.steps < _MOST_REFINEMENTS)

    return lax.while_loop(helps, step, start)


def solve_least_squares(
    x: Float[Array, "n m"], y: Float[Array, " n"], weights: Float[Array, " n"] | None, intercept: bool
) -> tuple[Solution, Bool[Array, " m"], Errors]:
    """The solution, the columns that were left out as dependent, and the errors: cov b = (XᵀWX)⁻¹ RSS / dof."""
    columns, response = center_rows(x, weights), center_rows(y[:, None], weights)
    scaling, level = scaling_of(columns, intercept, True), scaling_of(response, intercept, True)
    repeats = jnp.ones_like(y) if weights is None else weights
    rows, target = working_rows(columns, scaling, intercept), working_target(response, level, intercept) * level.unit
    sizes = lax.stop_gradient(rounding_sizes(scaling))
    keep, triangle = independent_columns(lax.stop_gradient(rows), sizes, jnp.count_nonzero(repeats) - intercept)
    rows = jnp.where(keep, rows, 0)

    first = solve_gram(triangle, lax.stop_gradient(target @ rows))
    size = lax.stop_gradient(jnp.abs(first).max() + jnp.linalg.norm(target))
    coef, far = first / scaling.unit, jnp.full((), jnp.inf, y.dtype)
    start = _Refined(coef, level.center[0] - scaling.center @ coef, y, first, far, far, jnp.int32(0))
    data, fixed, start = lax.stop_gradient(((x, y, weights), scaling._replace(used=keep), start))
    refined = _refine(data, fixed, triangle, start, size, intercept)

    def gram(value: Array) -> Array:
        return rows.T @ (rows @ value) + (~keep * value.T).T

    def solve(value: Array) -> Array:
        return solve_gram(triangle, value)

    working = implicit(lambda b: gram(b) - target @ rows, refined.coef * scaling.unit, solve)
    coef = with_slope(refined.coef, working / scaling.unit)
    offset = with_slope(refined.intercept, level.center[0] - scaling.center @ coef)
    squares = repeats @ with_slope(refined.residual, y - level.center - (x - scaling.center) @ coef) ** 2
    optimality = jnp.abs(refined.slope).max() / nonzero(size * sizes.max())
    settled = refined.change <= epsilon(y) ** 0.5 * sizes.max()
    solution = finished(Solution(coef, offset, squares / 2, optimality, settled, scaling.valid & level.valid))

    # The inverse is applied to the identity and to the centre, whose quadratic form cancels if taken from the matrix.
    right = jnp.where(keep[:, None], jnp.column_stack([jnp.diag(1 / scaling.unit), scaling.center / scaling.unit]), 0)
    inverse = implicit(lambda value: gram(value) - right, solve(lax.stop_gradient(right)), solve) / fixed.weight
    lever = intercept / scaling.weight + right[:, -1] @ inverse[:, -1]
    dof = scaling.weight - keep.sum() - intercept
    exact = jnp.sqrt(squares) <= epsilon(y) * jnp.sqrt(repeats @ (jnp.abs(y) + jnp.abs(x) @ jnp.abs(coef)) ** 2)
    errors = _errors(inverse[:, :-1] / scaling.unit[:, None], lever, squares, scaling.weight, dof, keep, solution.valid)
    return solution, ~keep & solution.valid, Errors(*errors, dof, exact & solution.valid)


def _errors(
    inverse: Array, lever: Array, squares: Array, weight: Array, dof: Array, keep: Array, valid: Array
) -> tuple[Array, Array, Array, Array, Array]:
    """The first five :class:`Errors`. What the data leave undetermined has an infinite error."""
    known = dof > 0
    std = safe_sqrt(squares / jnp.where(known, dof, 1))

    def stated(value: Array, unknown: Array) -> Array:
        return jnp.where(valid, jnp.where(unknown, jnp.inf, value), jnp.nan)

    return (
        stated(std**2 * (inverse + inverse.T) / 2, jnp.diag(~keep) | (~known & (inverse != 0))),
        stated(std * safe_sqrt(jnp.diag(inverse)), ~keep | ~known),
        stated(std * safe_sqrt(lever), ~known & (lever > 0)),
        jnp.where(valid, safe_sqrt(squares / weight), jnp.nan),
        stated(std, ~known),
    )
