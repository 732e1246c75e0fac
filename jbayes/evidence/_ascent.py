"""The maxima of an exact evidence, or of Laplace's approximation to one, by optax from several starts."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._backend import jit, map_problems
from jbayes._core.failures import defined
from jbayes._core.records import record, static
from jbayes._core.special import LOG_2PI
from jbayes._solve.multistart import distinct, select_starts
from jbayes._solve.newton import find_mode, inverse_root
from jbayes._solve.optimize import minimize
from jbayes.evidence._estimate import Estimate, Optima
from jbayes.evidence._modes import MODEST
from jbayes.evidence._reduced import Reduced
from jbayes.models import Target, unconstrained

if TYPE_CHECKING:
    from jaxtyping import Array

# The steps of one run of the optimiser, and the runs from one start.
_MAX_STEPS, _RESTARTS = 5000, 4
# An optimum is reached when a Newton step would gain less than this, and is flat if an sd there is above that.
_LAST_GAIN, FLAT = 1e-7, 30.0
# A flat coordinate is tried at these offsets, which for a scale span sixty orders of magnitude.
_SCAN = np.arange(-70.0, 71.0, 2.0)
# A solver's value is too rough for so small a gain, and it can take without end further out than this.
_SOLVER_GAIN, _SOLVER_SCAN = 1e-4, 6
# A solver's derivatives come from differences over this part of an sd.
_WIDTH = 0.05
# Starts are picked from as many candidates as take about so many bytes of work, within these limits.
_SCREENING, _FEWEST, _MOST = 1 << 26, 64, 1024
_UNREACHED = "The optimiser did not converge. The evidence may grow without bound."


@record
class Objective:
    """The log evidence as a function of the unconstrained hyperparameters. Modes are sought from ``inner``."""

    reduced: Reduced
    space: Target
    inner: Any
    solved: bool = static()

    def __call__(self, position: Array) -> Array:
        reduced = dataclasses.replace(self.reduced, held=unconstrained.to_values(self.space, position))
        if not reduced.size:
            return reduced.log_density(self.inner, {})
        fixed = lax.stop_gradient(reduced)
        mode = find_mode(lambda vector: fixed.log_density(vector, {}), self.inner)

        def white(offset: Array) -> Array:
            return reduced.log_density(mode.position + mode.root @ offset, {})

        # One Newton step from the mode stays there, and has the mode's derivative.
        if self.solved:
            height, _, curvatures = _differences(white, _differences(white, jnp.zeros(reduced.size))[1])
            log_det = jnp.log(curvatures).sum()
        else:
            offset = jax.grad(white)(jnp.zeros(reduced.size))
            height, log_det = white(offset), jnp.linalg.slogdet(-jax.hessian(white)(offset))[1]
        log_det -= 2 * jnp.linalg.slogdet(mode.root)[1]
        return jnp.where(mode.found, height + (reduced.size * LOG_2PI - log_det) / 2, jnp.nan)


def _differences(function: Callable[[Array], Array], center: Array) -> tuple[Array, Array, Array]:
    """The value, the gradient and the curvature along each axis, all of which reverse mode can differentiate."""
    steps = _WIDTH * jnp.eye(len(center))
    values = lax.map(function, center + jnp.concatenate([0 * steps[:1], steps, -steps]))
    up, down = jnp.split(values[1:] - values[0], 2)
    return values[0], (up - down) / (2 * _WIDTH), -(up + down) / _WIDTH**2


def _height(position: Array, objective: Objective) -> Array:
    return objective(position)


def num_candidates(reduced: Reduced, count: int) -> int:
    """How many points to pick ``count`` starts from."""
    return max(count, int(np.clip(_SCREENING // (reduced.work * (1 + reduced.size) ** 2), _FEWEST, _MOST)))


def screened(objective: Objective, points: np.ndarray, count: int) -> np.ndarray:
    """``count`` starts: mostly the highest peaks among the points, and the rest as they come."""
    if objective.reduced.size > MODEST:
        return points[:count]
    size = objective.reduced.item_bytes
    heights: Any = map_problems(_height, item_bytes=size, x=(points, (len(points),)), objective=(objective, ()))
    return select_starts(points, heights, count - count // 4, total=count)


def _from_start(whitening: tuple[Array, Array], objective: Objective, optimizer: Any) -> Any:
    start, root = whitening
    tolerance = jnp.finfo(start.dtype).eps ** (0.2 if objective.solved else 0.4)
    white = minimize(lambda u: -objective(start + root @ u), 0 * start, optimizer, tolerance, _MAX_STEPS)[0]
    return start + root @ white


@jit
def _slope(objective: Objective, position: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(objective)(position)


class Quadratic(NamedTuple):
    """A function near a point. ``root`` is that of the inverse curvature, and a Newton step would add ``gain``."""

    height: Any
    curvature: np.ndarray
    root: np.ndarray
    gain: Any


def fit_quadratic(slope: Callable[[np.ndarray], Any], position: np.ndarray, units: np.ndarray) -> Quadratic:
    """The curvature comes from differences of the gradient, first over a guessed step and then over a part of an sd."""
    value, gradient = slope(position)
    sds = widest = units + np.abs(position)
    for fraction in (1e-6, 1e-4):
        steps = np.diag(fraction * sds).astype(position.dtype)
        rises = [np.subtract(*(slope(position + side * step)[1] for side in (-1, 1))) for step in steps]
        curvature, guessed = np.array(rises) / (2 * fraction * sds[:, None]), sds
        with np.errstate(all="ignore"):
            sds = np.fmin(np.abs(np.diagonal(curvature)) ** -0.5, 100 * widest)
        # A guessed step that was a fit part of an sd needs no second try.
        if position.dtype == np.float64 and np.all((sds < guessed) & (guessed < 1000 * sds)):
            break
    curvature = (curvature + curvature.T) / 2
    if not np.isfinite(value + curvature.sum()):
        return Quadratic(-np.inf, curvature, np.diag(units), np.inf)
    root, eigenvalues = inverse_root(curvature, sds, 1e-4)
    return Quadratic(value, curvature, root, np.sum((gradient @ root) ** 2) / 2 if eigenvalues[0] > -1e-3 else np.inf)


def _off_plateau(objective: Objective, start: np.ndarray, units: np.ndarray) -> tuple[Any, ...]:
    """A position and its quadratic. Each flat coordinate is scanned, as a scale far too small has no gradient."""

    def slope(position: np.ndarray) -> Any:
        return jax.device_get(_slope(objective, position))

    position, found = start, fit_quadratic(slope, start, units)
    height, curvature = found[:2]
    scan = _SCAN[np.abs(_SCAN) <= _SOLVER_SCAN] if objective.solved else _SCAN
    for step in np.diag(units)[np.abs(np.diagonal(curvature)) < (FLAT * units) ** -2]:
        trials = (position + scan[:, None] * step).astype(start.dtype)
        heights = defined(np.array([slope(trial)[0] for trial in trials]))
        if heights.max() > height + 1e-3:
            position, height = trials[heights.argmax()], heights.max()
    return position, *(found if position is start else fit_quadratic(slope, position, units))


def maximize(objective: Objective, starts: np.ndarray, units: np.ndarray, optimizer: Any) -> Optima | None:
    """The optima, or None if the objective is finite at no start. ``units`` are the lengths of the first steps.

    Starts that stop short go on in coordinates whitened by the curvature there, so units do not hold them back.
    """
    positions, roots = starts, np.stack([np.diag(units)] * len(starts))
    size = objective.reduced.item_bytes * (1 + objective.reduced.size)
    least = _SOLVER_GAIN if objective.solved else _LAST_GAIN
    for _ in range(_RESTARTS):
        whitenings = (positions, roots), (len(starts),)
        positions = map_problems(_from_start, optimizer, item_bytes=size, starts=whitenings, objective=(objective, ()))
        ends = (_off_plateau(objective, position, units) for position in positions)
        positions, heights, curvatures, roots, gains = map(np.array, zip(*ends, strict=True))
        reached = gains < least + 100 * np.finfo(positions.dtype).eps * np.abs(heights)
        if np.all(reached | (heights == -np.inf)):
            break
    if not np.isfinite(heights).any():
        return None
    # Of two ends at one optimum, one that has converged is preferred. Only the best end counts even if it has not.
    scores = heights + 100 * least * reached
    counts = reached | (np.arange(len(scores)) == scores.argmax())
    kept = distinct(np.where(counts, scores, -np.inf), positions, roots, 1.0, 1000 * least)[0]
    method, se = ("laplace", np.nan) if objective.reduced.size else ("exact", 0)
    estimate = Estimate(heights[kept[0]], np.float64(se), method, () if reached[kept[0]] else (_UNREACHED,))
    return Optima(positions[kept], heights[kept], curvatures[kept[0]], estimate, method)
