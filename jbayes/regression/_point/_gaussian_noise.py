"""Ridge and the lasso for one problem: ½ Σ wᵢrᵢ² plus a penalty."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jbayes._backend import in_small_batches
from jbayes._linalg.rows import center_rows
from jbayes.regression._point._lasso import active_slots, largest_eigenvalue, solve_lasso
from jbayes.regression._point._scaling import Options, Scaling, Solution, follow_path, scaling_of
from jbayes.regression._point._tools import epsilon, implicit, masked_triangle, nonzero, solve_gram, triangle_of

if TYPE_CHECKING:
    from jaxtyping import Array, Float


def _reduce_rows(rows: Array, target: Array) -> tuple[Float[Array, "k m"], Float[Array, " k"]]:
    """Constant R and z with at most m rows, such that ‖z - Rb‖² and ‖target - rows b‖² differ by a constant."""
    both = lax.stop_gradient(jnp.column_stack([rows, target]))
    both = triangle_of(both)[:-1] if len(rows) > rows.shape[1] else both
    return both[:, :-1], both[:, -1]


def _ridge(sizes: Array, rows: Array, target: Array, stretch: Array, penalty: Array) -> tuple[Array, Array]:
    """b = V (S² + λ)⁻¹ S Uᵀz, where USVᵀ is the design in the coordinates in which the prior is round."""
    root, reduced, fixed = *_reduce_rows(rows, target), lax.stop_gradient(stretch)
    # Columns of falling size keep the small singular values accurate when the columns' units differ widely.
    order = jnp.argsort(fixed)
    left, values, right = in_small_batches(lambda own: tuple(jnp.linalg.svd(own, False)))((root / fixed)[:, order])
    directions = right[:, jnp.argsort(order)] / fixed
    # A singular value is 0 if the rounding errors of the columns, of these ``sizes``, could have made it.
    real = values > 4 * epsilon(rows) * len(root) ** 0.5 * jnp.linalg.norm(directions * sizes, axis=1)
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
    root, reduced, fixed = *_reduce_rows(rows, target), lax.stop_gradient(stretch)
    curvature = largest_eigenvalue(lambda coef: (root @ coef) @ root, fixed)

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


class Squares(NamedTuple):
    """The sum of squares in working coordinates, where the columns and y have norm 1.

    ``solve(stretch, penalties)`` gives the path and whether each solve ended. ``measure(path)`` gives each point's
    residual sum of squares and Xᵀr. ``cross`` is Xᵀy.
    """

    solve: Callable[[Array, Array], tuple[Array, Array]]
    measure: Callable[[Array], tuple[Array, Array]]
    cross: Array


def solve_path(
    scaling: Scaling, level: Scaling, squares: Squares, penalty: Array | None, options: Options
) -> tuple[Solution, Array]:
    """Carry the penalties to working coordinates, solve, check the optimality conditions, and carry the answer back."""
    weight, unit, sparse = lax.stop_gradient(scaling.weight), level.unit[0], options.prior == "laplace"
    stretch = jnp.where(scaling.used & scaling.valid, scaling.scale / scaling.unit, 1)
    # The working objective is the caller's divided by weight × unit².
    factor = weight * unit if sparse else weight
    if penalty is None:
        top = jnp.abs(squares.cross / stretch).max() if sparse else jnp.mean(scaling.used / stretch**2)
        penalty = options.grid(top * factor)
    strength = penalty[:, None] / factor
    coef, done = squares.solve(stretch, strength[:, 0])
    coef = jnp.where(scaling.used, coef, 0)

    misfit, downhill = squares.measure(coef)
    cost = strength * (stretch * jnp.abs(coef) if sparse else (stretch * coef) ** 2 / 2)
    objective = (misfit / 2 + cost.sum(1)) * weight * unit**2
    slope = downhill - strength * (stretch * jnp.sign(coef) if sparse else stretch**2 * coef)
    violation = jnp.abs(slope) - jnp.where(sparse & (coef == 0), strength * stretch, 0)
    optimality = jnp.maximum(violation.max(1), 0) / (1 + jnp.abs(coef).max(1))

    coef = coef * (unit / scaling.unit)
    valid = scaling.valid & level.valid & (penalty >= 0).all()
    return Solution(coef, level.center - coef @ scaling.center, objective, optimality, done, valid).checked(), penalty


def solve_gaussian_noise(
    x: Float[Array, "n m"],
    y: Float[Array, " n"],
    weights: Float[Array, " n"] | None,
    penalty: Float[Array, " path"] | None,
    options: Options,
) -> tuple[Solution, Float[Array, " path"]]:
    """The path and its penalties."""
    scaling = scaling_of(center_rows(x, weights), options.intercept, options.standardize)
    level = scaling_of(center_rows(y[:, None], weights), options.intercept, True)
    rows, target = scaling.rows, level.target

    def measure(coef: Array) -> tuple[Array, Array]:
        residual = target - coef @ rows.T
        return (residual**2).sum(1), residual @ rows

    solver: Any = _lasso if options.prior == "laplace" else functools.partial(_ridge, scaling.sizes)
    solve = functools.partial(solver, rows, target)
    return solve_path(scaling, level, Squares(solve, measure, target @ rows), penalty, options)
