"""Empirical Bayes from posterior draws, for densities on which the Laplace approximation fails.

Draws x at hyperparameters θ₀ give the evidence nearby: Z(θ)/Z(θ₀) is the mean of p(x, y | θ)/p(x, y | θ₀) (Geyer and
Thompson, 1992). Its gradient at θ₀ is the posterior mean of that of log p(x, y | θ).
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp

from jbayes._backend import jit
from jbayes._core import variates
from jbayes._solve.optimize import minimize
from jbayes.evidence._estimate import Estimate, Optima, efficiency
from jbayes.evidence._posterior import posterior_draws, thinned
from jbayes.evidence._reduced import Reduced
from jbayes.models import Target, unconstrained

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# The most rounds of draws, draws that are reweighted in one, and steps of the optimiser on those.
_ROUNDS, _MOST_DRAWS, _MAX_STEPS = 40, 16_384, 2000
# The reweighted draws are trusted down to this log fraction of effective ones, and have settled above that.
_TRUSTED, _SETTLED = -1.0, -0.02


def _logs(reduced: Reduced, space: Target, points: Any, position: Array) -> Float[Array, " draw"]:
    moved = dataclasses.replace(reduced, held=unconstrained.to_values(space, position))
    return lax.map(jax.checkpoint(lambda point: moved.log_density(*point)), points, batch_size=reduced.batch_size)


@jit(static_argnums=5)
def _step(reduced: Reduced, space: Target, points: Any, start: Array, blend: Array, optimizer: Any) -> Any:
    """The maximum of the reweighted evidence where the draws can tell it, or with ``blend`` = 1 a step of EM."""
    base = _logs(reduced, space, points, start)

    def loss(position: Array) -> Array:
        logs = _logs(reduced, space, points, position) - base
        trusted = logsumexp(logs) - 10 * jnp.minimum(jnp.log(efficiency(logs)) - _TRUSTED, 0) ** 2
        return -jnp.where(blend, logs.mean(), trusted)

    position = minimize(loss, start, optimizer, 1e-5, _MAX_STEPS)[0]
    return position, jnp.log(efficiency(_logs(reduced, space, points, position) - base))


@jit
def _curvature(reduced: Reduced, space: Target, points: Any, start: Array, position: Array) -> Array:
    base = _logs(reduced, space, points, start)
    return -jax.hessian(lambda at: logsumexp(_logs(reduced, space, points, at) - base))(position)


def maximize_by_draws(key: Array, reduced: Reduced, space: Target, start: Any, optimizer: Any) -> Optima:
    """Draw, step, and draw again, until a step is too short to change the draws."""
    for number in range(_ROUNDS):
        reduced = dataclasses.replace(reduced, held=space.unconstrained.to_values(start))
        draws = posterior_draws(variates.fold_in(key, number), reduced)
        points = reduced.locate_all(thinned(draws, (*reduced.continuous, *reduced.discrete), _MOST_DRAWS)[0])
        position, evenness = jax.device_get(_step(reduced, space, points, start, np.False_, optimizer))
        if evenness > _SETTLED:
            break
        if evenness < _TRUSTED:
            far, loss = jax.device_get(_step(reduced, space, points, start, np.True_, optimizer))
            position = far if loss < evenness else position
        if not np.isfinite(position).all() or number == _ROUNDS - 1:
            return _optimum(start, np.full((len(start),) * 2, np.nan), ("The steps from draws did not settle.",))
        start = position
    reasons = () if draws.converged else ("The chains have not converged.", *draws.convergence.reasons)
    return _optimum(position, np.asarray(_curvature(reduced, space, points, start, position)), reasons)


def _optimum(position: np.ndarray, curvature: np.ndarray, reasons: tuple[str, ...]) -> Optima:
    return Optima(position[None], None, curvature, Estimate(np.nan, np.nan, "draws", reasons), "draws")
