"""Learning the step, trajectory length and metric of Hamiltonian Monte Carlo from all chains."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jbayes._core.records import record
from jbayes.mcmc._ensemble import Frame, Moments, first_frame, fit_gradients, moments, transform, typical
from jbayes.mcmc._kernel import Adaptation, Info
from jbayes.models import Target

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# The longest trajectory that suits a standard normal distribution.
_GAUSSIAN_LENGTH = 2.5
# With fewer chains than this, the slope beyond the best length is all noise, and the length would wander to its limit.
# So it is pulled back by this much per √chain, which is well under the slope where trajectories are too short.
_FEW_CHAINS, _PULL = 8, 0.125


@record
class Dynamics:
    """Leapfrog steps of exp(log_step) in the white coordinates of ``frame``, for a time of up to exp(log_length).

    ``shared_step`` is the log step that turns this time into one number of steps for all chains, at most ``limit``.
    ``emphasis`` weighs the coordinates in the ChEES criterion, and ``slope_size`` is the mean square of its slope.
    """

    frame: Frame
    log_step: Float[Array, " chain"]
    shared_step: Array
    log_length: Array
    limit: Array
    emphasis: Float[Array, " size"]
    slope_size: Array

    @property
    def longest(self) -> Array:
        """The most leapfrog steps in a trajectory."""
        return jnp.clip(jnp.exp(self.log_length - self.shared_step), 1, self.limit)


class Statistics(NamedTuple):
    """Sums over steps and typical chains. Positions and gradients are white."""

    positions: Moments
    gradients: Moments
    moves: Array
    log_step: Array
    log_length: Array


@dataclasses.dataclass(frozen=True, eq=False)
class DynamicsAdaptation(Adaptation):
    """Each chain steers its own step, so one that starts far out catches up. All share the metric and the length."""

    acceptance: float
    max_steps: int
    dense: bool | None

    def init(self, target: Target, state: Any, num_chains: int) -> Dynamics:
        size = len(state.position)
        frame = first_frame(state.position, jnp.ones(size), target.unconstrained.angles, self.dense)
        step, length = jnp.full((), math.log(0.3 * max(size, 1) ** -0.25)), jnp.full((), math.log(_GAUSSIAN_LENGTH))
        limit = jnp.full((), min(2.0, float(self.max_steps)))
        return Dynamics(frame, jnp.full(num_chains, step), step, length, limit, jnp.ones(size), jnp.zeros(()))

    def update(self, tuning: Dynamics, states: Any, info: Info, progress: Array) -> tuple[Dynamics, Statistics]:
        frame, counted = tuning.frame, typical(states.log_density)
        offset = frame.offset(states.position)
        # A flat circle has no gradient, yet its width is finite.
        gradient = states.gradient - np.array(frame.angles)[:, None] * offset / 4
        white, gradient = transform(frame.inverse, offset), transform(frame.factor.T, gradient)
        counted &= jnp.isfinite(jnp.sum(gradient**2, axis=0))
        count = counted.sum()

        def mean(values: Array) -> Array:
            return jnp.where(counted, values, 0).sum() / jnp.maximum(count, 1)

        early = (1 - progress) ** 3
        # A shorter step seldom avoids the edge of the support, so meeting it counts as half a rejection.
        chance = jnp.where(states.blocked, self.acceptance / 2, states.chance)
        change = (0.1 + 1.5 * early) * (chance - self.acceptance + 0.2 * early) - (0.3 + early) * info.divergent
        log_step = jnp.clip(tuning.log_step + change, -60, 0.5 + 10 * early)
        shared_step = mean(log_step)

        # Normalised gradient ascent on the ChEES criterion (Hoffman, Radul and Sountsov, 2021).
        slope = mean(states.slope)
        slope_size = jnp.where(tuning.slope_size > 0, 0.8 * tuning.slope_size + 0.2 * slope**2, slope**2)
        slope_size = jnp.where(jnp.isfinite(slope_size), slope_size, 0)
        ascent = jnp.where(slope_size > 0, slope / jnp.sqrt(slope_size), 0) - 2 * mean(states.blocked)
        if len(counted) < _FEW_CHAINS:
            ascent -= _PULL * len(counted) ** 0.5 * jnp.clip(tuning.log_length - math.log(_GAUSSIAN_LENGTH), 0, 1)
        log_length = tuning.log_length + (0.05 + 0.2 * (1 - progress)) * ascent
        # While chains fall toward the bulk, a long trajectory would fling them far beyond it.
        limit = jnp.minimum(2 * 2 ** (14 * progress), self.max_steps)
        most = jnp.maximum(shared_step + jnp.log(limit), math.log(_GAUSSIAN_LENGTH))
        log_length = jnp.clip(log_length, jnp.minimum(shared_step, 0), most)

        statistics = Statistics(
            moments(white, counted, frame.dense),
            moments(gradient, counted, frame.dense),
            count * mean(info.accepted),
            count * shared_step,
            count * log_length,
        )
        return Dynamics(frame, log_step, shared_step, log_length, limit, tuning.emphasis, slope_size), statistics

    def retune(self, tuning: Dynamics, statistics: Statistics, last: Array) -> Dynamics:
        positions, gradients = statistics.positions, statistics.gradients
        frame = fit_gradients(tuning.frame, positions, gradients, statistics.moves)
        if frame.dense:
            change = tuning.frame.inverse @ frame.factor
            bend = jnp.sum(change * (gradients.covariance @ change))
            back = frame.inverse @ tuning.frame.factor
            variances = jnp.sum(back * (back @ positions.covariance), axis=1)
        else:
            change = tuning.frame.inverse * frame.factor
            bend, variances = jnp.sum(change**2 * gradients.variances), positions.variances / change**2
        # The steps keep their size in proportion to the curvature, which the gradients' variance measures.
        shift = jnp.nan_to_num(jnp.log(gradients.variances.sum() / bend) / 2, nan=0, posinf=0, neginf=0)
        seen = positions.count > 0
        mean_step = jnp.where(seen, statistics.log_step / positions.count, tuning.shared_step)
        shared_step = jnp.minimum(jnp.where(last, mean_step, tuning.shared_step) + shift, 0.5)
        log_step = jnp.where(last, shared_step, jnp.minimum(tuning.log_step + shift, 0.5))
        log_length = jnp.where(last & seen, statistics.log_length / positions.count, tuning.log_length)
        emphasis = jnp.nan_to_num(variances / variances.max(), nan=1)
        limit = jnp.where(last, self.max_steps, tuning.limit)
        return Dynamics(frame, log_step, shared_step, log_length, limit, emphasis, jnp.zeros(()))
