"""The covariance, the bands and the draws of a fit that learned hyperparameters. Each is computed when asked for."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from jax import lax

from jbayes._backend import map_problems
from jbayes._core import variates
from jbayes._core.lazy import in_scope, remembered
from jbayes._linalg.rows import safe_sqrt
from jbayes.regression import _spread
from jbayes.regression._chain import Chained, Hyperparameters, Tuned
from jbayes.regression._posterior import LinearResult, problem_keys
from jbayes.regression._problem import new_design
from jbayes.regression._quadrature import NODES
from jbayes.regression._spectrum import Design
from jbayes.regression._spread import Spread

if TYPE_CHECKING:
    from jaxtyping import Array

Explored = tuple[Spread, Hyperparameters] | None


def covariance(fit: LinearResult) -> Array:
    size = fit._require_memory(fit.coef.shape[-1] ** 2, "The covariance")
    return _each(_covariance, fit, size=4 * size)


def scales(fit: LinearResult, x: Array, center: Array) -> tuple[Array, Array, Array]:
    """The scale of the curve about ``center`` at each row of x, that of the noise, and the degrees of freedom."""
    rows = _rows(fit, x)
    size = 16 * rows.shape[-2] * (fit.coef.shape[-1] + 1)
    return _each(_scales, fit, size=size, x=(rows, rows.shape[:-2]), center=(center, center.shape[:-1]))


def sample(fit: LinearResult, key: Array, num_draws: int) -> dict[str, Array]:
    size = fit._require_memory(num_draws * (fit.coef.shape[-1] + 3), "The draws")
    batch = np.shape(fit.log_evidence)
    center = (fit.coef, fit.intercept), batch
    return _each(_sample, fit, num_draws, size=4 * size, **problem_keys(key, batch), center=center)


def sample_tuned_curves(fit: LinearResult, key: Array, x: Array, center: Array, num_draws: int) -> Array:
    points, batch = center.shape[-1], center.shape[:-1]
    size = fit._require_memory(points * (4 * points + 2 * num_draws), "The curves", batch)
    arguments = {**problem_keys(key, batch), "x": (x, x.shape[:-2]), "center": (center, batch)}
    return _each(_tuned_curves, fit, num_draws, size=size, **arguments)


def _rows(fit: LinearResult, x: Array) -> Array:
    return new_design(x, None if isinstance(fit._posterior, Tuned) else fit.basis, fit._num_inputs)[0]


def _arguments(fit: LinearResult) -> dict[str, Any]:
    return {name: (in_scope(tree), shape) for name, (tree, shape) in fit._arguments.items()}


def _each(function: Any, fit: LinearResult, *options: Any, size: int, **arguments: Any) -> Any:
    """``function(design, posterior, explored, *arguments, *options)`` for each problem. A chain is run only once."""
    batch, columns, explored = np.shape(fit.log_evidence), fit.coef.shape[-1], None
    work = 64 * (columns + 1) * (NODES + fit._design.eigenvalues.shape[-1])
    if isinstance(fit._posterior, Tuned):
        work += 64 * columns * fit._posterior.y.shape[-1]
    if isinstance(fit._posterior, Chained):

        def run() -> Explored:
            return map_problems(_explore, item_bytes=work, **_arguments(fit), coef=(in_scope(fit.coef), batch))

        explored = in_scope(remembered(fit, "_explored", run))
    own = {**_arguments(fit), "explored": (explored, batch), **arguments}
    return map_problems(function, *options, item_bytes=work + size, **own)


def _explore(design: Design, posterior: Chained, coef: Array) -> Explored:
    design, posterior, coef = lax.stop_gradient((design, posterior, coef))
    return posterior.explore(design, coef)


def _spread_of(design: Design, posterior: Any, explored: Explored) -> Spread:
    return posterior.spread(design) if explored is None else explored[0]


def _covariance(design: Design, posterior: Any, explored: Explored) -> Array:
    return _spread.covariance(_spread_of(design, posterior, explored))


def _scales(design: Design, posterior: Any, explored: Any, x: Array, center: Array) -> tuple[Array, Array, Array]:
    spread = _spread_of(design, posterior, explored)
    if isinstance(posterior, Tuned):
        squares = posterior.curve(design, spread, explored[1], x, center, False)
    else:
        squares = _spread.at_rows(spread, x)
    return safe_sqrt(squares)[:, None], safe_sqrt(spread.noise)[None, None], spread.dof[None, None]


def _sample(
    design: Design, posterior: Any, explored: Explored, key: Array, index: Array, center: Any, num_draws: int
) -> dict[str, Array]:
    coef, intercept = _spread.draw(variates.fold_in(key, index), _spread_of(design, posterior, explored), num_draws)
    return {"coef": center[0] + coef, **({"intercept": center[1] + intercept} if design.intercept else {})}


def _tuned_curves(
    design: Design, posterior: Tuned, explored: Any, key: Array, index: Array, x: Array, center: Array, num_draws: int
) -> Array:
    matrix = posterior.curve(design, explored[0], explored[1], x, center, True)
    return center + _spread.draw_curves(variates.fold_in(key, index), matrix, explored[0].dof, num_draws)
