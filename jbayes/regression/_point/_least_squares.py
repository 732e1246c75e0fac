"""Least squares for one problem, refined until it is the exact solution for the numbers as given, rounded."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jbayes._core import compensated
from jbayes._core.slopes import with_slope
from jbayes._linalg.rows import center_rows, safe_sqrt
from jbayes.regression._point._scaling import Scaling, Solution, scaling_of
from jbayes.regression._point._tools import epsilon, implicit, independent_columns, nonzero, solve_gram

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# A round that helps gains a bit at the least, and nearly always several digits.
_MOST_REFINEMENTS = 20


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


def _refine(data: Any, scaling: Scaling, triangle: Array, start: _Refined, size: Array, intercept: bool) -> _Refined:
    """Add (TᵀT)⁻¹XᵀWr to the coefficients until that stops helping. Each round gains about -log₁₀(κε) digits."""
    x, y, weights = data

    def step(state: _Refined) -> _Refined:
        residual, products, total = _residuals(x, y, weights, state.coef, state.intercept)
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
) -> tuple[Solution, dict[str, Array]]:
    """The solution, and the further fields of a ``LeastSquaresEstimate``, with cov b = (XᵀWX)⁻¹ RSS / dof."""
    scaling, level = (scaling_of(center_rows(own, weights), intercept, True) for own in (x, y[:, None]))
    repeats = jnp.ones_like(y) if weights is None else weights
    rows, target, sizes = scaling.rows, level.target * level.unit, scaling.sizes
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

    solve = functools.partial(solve_gram, triangle)
    working = implicit(lambda b: gram(b) - target @ rows, refined.coef * scaling.unit, solve)
    coef = with_slope(refined.coef, working / scaling.unit)
    offset = with_slope(refined.intercept, level.center[0] - scaling.center @ coef)
    squares = repeats @ with_slope(refined.residual, y - level.center - (x - scaling.center) @ coef) ** 2
    optimality = jnp.abs(refined.slope).max() / nonzero(size * sizes.max())
    settled = refined.change <= epsilon(y) ** 0.5 * sizes.max()
    solution = Solution(coef, offset, squares / 2, optimality, settled, scaling.valid & level.valid).checked()

    # The inverse is applied to the identity and to the centre, whose quadratic form cancels if taken from the matrix.
    right = jnp.where(keep[:, None], jnp.column_stack([jnp.diag(1 / scaling.unit), scaling.center / scaling.unit]), 0)
    inverse = implicit(lambda value: gram(value) - right, solve(lax.stop_gradient(right)), solve) / fixed.weight
    lever = intercept / scaling.weight + right[:, -1] @ inverse[:, -1]
    dof = scaling.weight - keep.sum() - intercept
    exact = jnp.sqrt(squares) <= epsilon(y) * jnp.sqrt(repeats @ (jnp.abs(y) + jnp.abs(x) @ jnp.abs(coef)) ** 2)
    known, inverse = dof > 0, inverse[:, :-1] / scaling.unit[:, None]
    std = safe_sqrt(squares / jnp.where(known, dof, 1))

    def stated(value: Array, unknown: Array | bool) -> Array:
        """What the data leave undetermined has an infinite error."""
        return jnp.where(solution.valid, jnp.where(unknown, jnp.inf, value), jnp.nan)

    return solution, dict(
        dependent=~keep & solution.valid,
        covariance=stated(std**2 * (inverse + inverse.T) / 2, jnp.diag(~keep) | (~known & (inverse != 0))),
        coef_se=stated(std * safe_sqrt(jnp.diag(inverse)), ~keep | ~known),
        intercept_se=stated(std * safe_sqrt(lever), ~known & (lever > 0)),
        noise_std=stated(safe_sqrt(squares / scaling.weight), False),
        residual_std=stated(std, ~known),
        dof=dof,
        exact=exact & solution.valid,
    )
