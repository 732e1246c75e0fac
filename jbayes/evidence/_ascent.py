"""Climbing an exact or Laplace evidence from several starts, and telling its optima apart."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._numerics.lapack import unblocked
from jbayes._numerics.newton import climb
from jbayes._numerics.optimize import minimize
from jbayes._numerics.pieces import map_pieces
from jbayes._numerics.records import record
from jbayes._numerics.special import LOG_2PI
from jbayes.errors import ModelError
from jbayes.evidence._reduced import Reduced
from jbayes.models import Target, _unconstrained

if TYPE_CHECKING:
    from jaxtyping import Array

_MAX_STEPS, _RESTARTS = 5000, 4
# An optimum is reached when a Newton step would gain less than this, and is flat if an sd there is above that.
_LAST_GAIN, FLAT = 1e-7, 30.0
_SCAN = np.arange(-70.0, 71.0, 2.0)


@record
class Objective:
    """The log evidence as a function of the unconstrained hyperparameters. Modes are sought from ``inner``."""

    reduced: Reduced
    space: Target
    inner: Any

    def __call__(self, position: Array) -> Array:
        reduced = dataclasses.replace(self.reduced, held=_unconstrained.to_values(self.space, position))
        if not reduced.size:
            return reduced.log_density(self.inner, {})
        fixed = lax.stop_gradient(reduced)
        mode = climb(lambda vector: fixed.log_density(vector, {}), self.inner)

        def white(offset: Array) -> Array:
            return reduced.log_density(mode.position + mode.root @ offset, {})

        # One Newton step from the mode stays there, and has the mode's derivative.
        offset = jax.grad(white)(jnp.zeros(reduced.size))
        log_det = jnp.linalg.slogdet(-jax.hessian(white)(offset))[1] - 2 * jnp.linalg.slogdet(mode.root)[1]
        return jnp.where(mode.found, white(offset) + (reduced.size * LOG_2PI - log_det) / 2, jnp.nan)


@functools.lru_cache(maxsize=32)
def _ascent(optimizer: Any) -> Any:
    def one(frame: tuple[Array, Array], objective: Objective) -> Array:
        start, root = frame
        tolerance = jnp.finfo(start.dtype).eps ** 0.4
        white = minimize(lambda u: -objective(start + root @ u), 0 * start, optimizer, tolerance, _MAX_STEPS)[0]
        return start + root @ white

    return jax.jit(jax.vmap(one, (0, None)))


@jax.jit
@unblocked
def _slope(objective: Objective, position: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(objective)(position)


def _inspect(objective: Objective, position: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, Any]:
    """The value, the curvature, a root of its absolute inverse, and what a Newton step would gain.

    The curvature comes from differences of the gradient, first over a guessed step and then over a part of an sd.
    """
    value, gradient = jax.device_get(_slope(objective, position))
    widest = 1 + np.abs(position)
    units = widest
    for share in (1e-6, 1e-4):
        steps = np.diag(share * units)
        rises = [np.subtract(*(_slope(objective, position + side * step)[1] for side in (-1, 1))) for step in steps]
        curvature = np.array(rises) / (2 * share * units[:, None])
        with np.errstate(all="ignore"):
            units = np.fmin(np.abs(np.diagonal(curvature)) ** -0.5, 100 * widest)
    curvature = (curvature + curvature.T) / 2
    if not np.isfinite(value + curvature.sum()):
        return -np.inf, curvature, np.eye(len(position)), np.inf
    bends, axes = np.linalg.eigh(curvature * units * units[:, None])
    root = units[:, None] * axes / np.sqrt(np.maximum(np.abs(bends), 1e-4))
    return value, curvature, root, np.sum((gradient @ root) ** 2) / 2 if bends[0] > -1e-3 else np.inf


def _off_plateau(objective: Objective, start: np.ndarray) -> tuple[Any, ...]:
    """A position and its inspection. Each flat coordinate is scanned, as a scale far too small has no gradient."""
    position, found = start, _inspect(objective, start)
    height, curvature = found[:2]
    for step in np.eye(len(position), dtype=position.dtype)[np.abs(np.diagonal(curvature)) < FLAT**-2]:
        trials = position + _SCAN[:, None].astype(position.dtype) * step
        heights = np.nan_to_num([_slope(objective, trial)[0] for trial in trials], nan=-np.inf, posinf=-np.inf)
        if heights.max() > height + 1e-3:
            position, height = trials[heights.argmax()], heights.max()
    return position, *(found if position is start else _inspect(objective, position))


def climb_all(objective: Objective, starts: Any, optimizer: Any) -> tuple[Any, Any, Any, tuple[str, ...]]:
    """The distinct optima, their heights, the curvature at the best, and what is wrong.

    Starts that stop short go on in coordinates whitened by the curvature there, so units do not hold them back.
    """
    positions, roots = starts, np.stack([np.eye(starts.shape[1])] * len(starts))
    size = objective.reduced.item_bytes * (1 + objective.reduced.size)
    for _ in range(_RESTARTS):
        positions = map_pieces(_ascent(optimizer), [(positions, roots)], objective, item_bytes=size)
        inspected = (_off_plateau(objective, position) for position in positions)
        positions, heights, curvatures, roots, gains = map(np.array, zip(*inspected, strict=True))
        reached = gains < _LAST_GAIN + 100 * np.finfo(positions.dtype).eps * np.abs(heights)
        if np.all(reached | (heights == -np.inf)):
            break
    if not np.isfinite(heights).any():
        raise ModelError(
            "The evidence is not finite at any start. Give each variable that the data leave undetermined a proper "
            "prior, or try gradients='draws'."
        )
    order = np.argsort(-heights - 1e-5 * reached)
    kept = [order[0]]
    for index in (index for index in order[1:] if reached[index]):
        gaps = [(heights[k] - heights[index], positions[index] - positions[k], curvatures[k]) for k in kept]
        if all(drop > 1e-4 or gap @ curvature @ gap > 1 for drop, gap, curvature in gaps):
            kept.append(index)
    reasons = () if reached[order[0]] else ("The optimiser did not converge. The evidence may grow without bound.",)
    return positions[kept], heights[kept], curvatures[order[0]], reasons
