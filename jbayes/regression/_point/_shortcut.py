"""The lasso for one large, tall problem on a CPU, by gradient steps on the Gram matrix, with no factorisation.

That is over three times as fast as QR. The steps get down to rounding error only if the problem is well-conditioned.
Where they do not, or the objective would cancel, the shortcut gives up, and the general solver takes over.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._backend import prefers_numpy
from jbayes._core.precision import to_numpy
from jbayes._linalg.gram import Scatter
from jbayes._linalg.rows import RowSummary
from jbayes.regression._point._gaussian_noise import Squares, solve_path
from jbayes.regression._point._lasso import Descent, descend, largest_eigenvalue
from jbayes.regression._point._scaling import Options, Solution, follow_path, scaling_of
from jbayes.regression._point._tools import epsilon
from jbayes.regression._reduce import scatter_in_blocks

if TYPE_CHECKING:
    from jaxtyping import Array

    from jbayes.regression._problem import Problem

# With fewer columns, factorisations cost too little to be worth avoiding.
_LEAST_WIDTH = 64
# A problem that needs more gradient steps is ill-conditioned.
_MOST_STEPS = 500


def attempt_lasso(problem: Problem, penalty: Any, options: Options) -> tuple[Solution, Array] | None:
    """The path and its penalties, or None if the shortcut does not apply or gave up."""
    count, width = problem.design.shape[-2:]
    if not prefers_numpy() or problem.batch or np.ndim(penalty) > 1 or not _LEAST_WIDTH <= width <= count / 2:
        return None
    with np.errstate(all="ignore"):
        scatter = _in_place(problem) or scatter_in_blocks(problem)
    solution, penalty = to_numpy(_solve(scatter, penalty, options))
    return (solution, penalty) if solution.converged.all() else None


def _in_place(problem: Problem) -> Scatter | None:
    """The scatter with the means taken from the products, which halves the time; or None if that loses a digit."""
    x: Any = problem.design
    y: Any = problem.y
    count = len(y)
    ones: Any = np.ones_like(y)
    mean = ones @ x / count
    # The first rows are enough to tell that it is not worth trying.
    if problem.weights is not None or (mean**2 >= 0.9 * np.mean(x[:_LEAST_WIDTH] ** 2, axis=0)).any():
        return None
    squares, y_mean = x.T @ x, y.mean()
    if (count * mean**2 >= 0.9 * squares.diagonal()).any():
        return None
    y = y - y_mean
    xy, yy = y @ x - y.sum() * mean, y @ y - y.sum() ** 2 / count
    means: Any = np.append(mean, y_mean)
    products: Any = np.block([[squares - count * np.outer(mean, mean), xy[:, None]], [xy, yy]])
    return Scatter(ones.sum(), means, products)


@jax.jit(static_argnums=2)
def _solve(scatter: Scatter, penalty: Array | None, options: Options) -> tuple[Solution, Array]:
    weight, mean, restored = scatter.weight, scatter.mean[:-1], not options.intercept
    y_mean, products = scatter.mean[-1], scatter.products
    xx, xy, yy = products[:-1, :-1], products[-1, :-1], products[-1, -1]
    # A scaling reads only the norms of a root's columns.
    norms = jnp.sqrt(jnp.diag(xx))
    scaling = scaling_of(RowSummary(weight, mean, norms[None]), options.intercept, options.standardize)
    level = scaling_of(RowSummary(weight, y_mean[None], jnp.sqrt(yy)[None, None]), options.intercept, True)
    inverse, rounding = scaling.used / scaling.unit, 4 * epsilon(mean)
    gram = (xx / weight + restored * jnp.outer(mean, mean)) * jnp.outer(inverse, inverse)
    cross = (xy / weight + restored * y_mean * mean) * inverse / level.unit
    curvature = largest_eigenvalue(lambda coef: gram @ coef, cross)

    def arrived(state: Descent) -> Array:
        return state.move <= rounding * jnp.maximum(jnp.abs(state.coef).max(), 1 / curvature)

    def solve(stretch: Array, strengths: Array) -> tuple[Array, Array]:
        def step(last: tuple[Array, Array], strength: Array) -> tuple[Any, Any]:
            def more(state: Descent) -> Array:
                return last[1] & ~arrived(state) & (state.steps < _MOST_STEPS)

            state = descend(lambda coef: cross - gram @ coef, strength * stretch, last[0], curvature, more)
            coef = jnp.where(jnp.abs(state.coef) <= rounding, 0, state.coef)
            cancels = 1 - coef @ cross < epsilon(cross) ** 0.3 * (1 + curvature * coef @ coef)
            return ((coef, arrived(state) & ~cancels),) * 2

        return follow_path(step, (jnp.zeros_like(cross), (norms > 0).all() & level.used[0]), strengths)

    def measure(coef: Array) -> tuple[Array, Array]:
        downhill = cross - coef @ gram
        return 1 - (coef * (cross + downhill)).sum(1), downhill

    return solve_path(scaling, level, Squares(solve, measure, cross), penalty, options)
