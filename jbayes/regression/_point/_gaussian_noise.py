"""Ridge and the lasso for one problem: ½ Σ wᵢrᵢ² plus a penalty."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import lax

from jbayes._numerics.lapack import in_small_batches
from jbayes._numerics.rows import RowSummary
from jbayes.regression._point._frame import (
    Options,
    Solution,
    centered,
    finished,
    follow_path,
    frame_of,
    penalty_grid,
    working_rows,
)
from jbayes.regression._point._lasso import active_slots, largest_eigenvalue, solve_lasso
from jbayes.regression._point._tools import epsilon, implicit, masked_triangle, nonzero, reduce_rows, solve_gram

if TYPE_CHECKING:
    from jaxtyping import Array, Float


@in_small_batches
def _svd(matrix: Array) -> tuple[Array, Array, Array]:
    return tuple(jnp.linalg.svd(matrix, full_matrices=False))


def _ridge(rows: Array, target: Array, stretch: Array, penalty: Array) -> tuple[Array, Array]:
    """b = V (S² + λ)⁻¹ S Uᵀz, where USVᵀ is the design in the coordinates in which the prior is round."""
    root, reduced, fixed = *reduce_rows(*lax.stop_gradient((rows, target))), lax.stop_gradient(stretch)
    # Columns of falling size keep the small singular values accurate when the columns' units differ widely.
    order = jnp.argsort(fixed)
    left, values, right = _svd((root / fixed)[:, order])
    directions = right[:, jnp.argsort(order)] / fixed
    real = values > 4 * epsilon(rows) * len(root) ** 0.5 * jnp.linalg.norm(directions, axis=1)
    values = jnp.where(real, values, 0)

    def at(strength: Array) -> Array:
        constant = lax.stop_gradient(strength)

        def solve(value: Array) -> Array:
            along = directions @ value
            rest = (value / fixed**2 - along @ directions) * (len(root) < len(fixed))
            return (along / nonzero(values**2 + constant)) @ directions + rest / nonzero(constant)

        coef = (values / nonzero(values**2 + constant) * (reduced @ left)) @ directions
        return implicit(lambda b: (rows @ b - target) @ rows + strength * stretch**2 * b, coef, solve)

    return jax.vmap(at)(penalty), jnp.ones(len(penalty), bool)


def _lasso(rows: Array, target: Array, stretch: Array, penalty: Array) -> tuple[Array, Array]:
    """The lasso along the path. Its derivative is that of Xᵀ(Xb - y) + λ sign b = 0 on the nonzero coefficients."""
    root, reduced, fixed = *reduce_rows(*lax.stop_gradient((rows, target))), lax.stop_gradient(stretch)
    curvature = largest_eigenvalue(root)

    def step(start: Array, strength: Array) -> tuple[Array, tuple[Array, Array]]:
        coef, done = solve_lasso(root, reduced, strength * fixed, start, curvature)
        return coef, (coef, done)

    def at(strength: Array, coef: Array) -> Array:
        active = coef != 0

        def equations(b: Array) -> Array:
            slope = (rows @ jnp.where(active, b, 0) - target) @ rows + strength * stretch * jnp.sign(coef)
            return jnp.where(active, slope, b)

        def solve(value: Array) -> Array:
            slots, used = active_slots(active, len(root))
            return value.at[slots].set(solve_gram(masked_triangle(root[:, slots], used), value[slots]))

        return implicit(equations, coef, solve)

    coefs, done = follow_path(step, jnp.zeros_like(fixed), penalty)
    return jax.vmap(at)(penalty, coefs), done


def solve_summaries(
    columns: RowSummary, response: RowSummary, penalty: Float[Array, " path"] | None, options: Options
) -> tuple[Solution, Float[Array, " path"]]:
    """The path and its penalties. The two roots side by side are a root of the scatter of [X, y]."""
    frame = frame_of(columns, options.intercept, options.standardize)
    level = frame_of(response, options.intercept, True)
    rows, target = (
        working_rows(columns, frame, options.intercept),
        working_rows(response, level, options.intercept)[:, 0],
    )
    weight, unit, sparse = lax.stop_gradient(frame.weight), level.unit[0], options.prior == "laplace"
    stretch = jnp.where(frame.used & frame.valid, frame.scale / frame.unit, 1)

    # The working objective is the caller's divided by weight × unit².
    factor = weight * unit if sparse else weight
    if penalty is None:
        top = jnp.abs(target @ rows / stretch).max() if sparse else jnp.mean(frame.used / stretch**2)
        penalty = penalty_grid(top * factor, options)
    strength = penalty[:, None] / factor
    coef, done = (_lasso if sparse else _ridge)(rows, target, stretch, strength[:, 0])
    coef = jnp.where(frame.used, coef, 0)

    residual = target - coef @ rows.T
    cost = strength * (stretch * jnp.abs(coef) if sparse else (stretch * coef) ** 2 / 2)
    objective = ((residual**2).sum(1) / 2 + cost.sum(1)) * weight * unit**2
    slope = residual @ rows - strength * (stretch * jnp.sign(coef) if sparse else stretch**2 * coef)
    violation = jnp.abs(slope) - jnp.where(sparse & (coef == 0), strength * stretch, 0)
    optimality = jnp.maximum(violation.max(1), 0) / (1 + jnp.abs(coef).max(1))

    coef = coef * (unit / frame.unit)
    valid = frame.valid & level.valid & (penalty >= 0).all()
    return finished(Solution(coef, level.center - coef @ frame.center, objective, optimality, done, valid)), penalty


def solve_gaussian_noise(
    x: Float[Array, "n m"],
    y: Float[Array, " n"],
    weights: Float[Array, " n"] | None,
    penalty: Float[Array, " path"] | None,
    options: Options,
) -> tuple[Solution, Float[Array, " path"]]:
    return solve_summaries(centered(x, weights), centered(y[:, None], weights), penalty, options)
