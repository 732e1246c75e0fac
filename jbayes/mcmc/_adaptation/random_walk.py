"""Warm-up of a random walk: the step size of each chain, and one covariance from all of them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from jbayes._core.inputs import as_float
from jbayes._core.records import record
from jbayes.errors import DataError
from jbayes.mcmc._adaptation.metric import Moments, fit_shape
from jbayes.mcmc._adaptation.step_size import Average, StepSizeAdaptation, pooled_if_last
from jbayes.mcmc._kernel import Adaptation, Info
from jbayes.mcmc._metric import Metric
from jbayes.models import Target, unconstrained

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# On a Gaussian, the best steps are this many sds over √size. Their acceptance rate falls from the first rate, in one
# dimension, to the second (Gelman, Roberts and Gilks, 1996).
_BEST_STEP, _ONE_DIMENSION_RATE, _LIMITING_RATE = 2.38, 0.44, 0.234
# A longer step would overflow. On a flat circle every step is accepted, so there it stops at this many radians.
_MOST_LOG_STEP_SIZE, _MOST_RADIANS = 40, 10
# Each round of the probe changes a step by up to a factor of 10, so it spans this many decades.
_PROBE_ROUNDS = 12


@record
class RandomWalkTuning:
    """A step is exp(log_step_size) times standard normal noise, in the white coordinates of ``metric``."""

    metric: Metric
    log_step_size: Float[Array, " chain"]

    def step(self, noise: Float[Array, "size chain"]) -> Float[Array, "size chain"]:
        return jnp.exp(self.log_step_size) * self.metric.displacement(noise)


class Statistics(NamedTuple):
    """Sums over steps and chains. The positions are white."""

    positions: Moments
    accepted: Array
    log_step_size: Average


@dataclasses.dataclass(frozen=True, eq=False)
class RandomWalkAdaptation(Adaptation):
    """It starts from the sds or the Cholesky ``factor`` of the steps, or else from a probe of the density."""

    factor: Any = None
    dense: bool | None = None
    adapt: bool = True

    def init(self, target: Target, state: Any, num_chains: int) -> RandomWalkTuning:
        size, angles = len(state.position), target.unconstrained.angles
        log_step_size = jnp.zeros(num_chains)
        if self.factor is None:
            sds, slopes = _probe(lambda position: unconstrained.log_density(target, position), state.position)
            # On a steep slope half of all steps are accepted, however short, so they would be slow to grow.
            log_step_size += self.adapt * jnp.log(jnp.clip(slopes.max() / 4, 1, 1e4))
            factor = _BEST_STEP / math.sqrt(size) * jnp.where(angles, jnp.minimum(sds, 2), sds)
        else:
            factor = jnp.asarray(as_float("scale", self.factor))
            if len(factor) != size and factor.shape != (1,):
                raise DataError(
                    f"random_walk was given steps for {len(factor)} coordinates, but {', '.join(target.latent)} "
                    f"take {size} on the unconstrained scale."
                )
        if factor.ndim == 2:
            inverse = solve_triangular(factor, jnp.eye(size), lower=True)
            metric = Metric(state.position, factor, inverse, tuple(angles.tolist()))
        else:
            metric = Metric.of_scales(state.position, jnp.broadcast_to(factor, size), angles, self.adapt and self.dense)
        return RandomWalkTuning(metric, log_step_size)

    def update(self, tuning: RandomWalkTuning, states: Any, info: Info, progress: Array) -> tuple[Any, Any]:
        if not self.adapt:
            return tuning, None
        metric = tuning.metric
        rate = _LIMITING_RATE + (_ONE_DIMENSION_RATE - _LIMITING_RATE) / metric.size
        most = jnp.log(_MOST_RADIANS / jnp.abs(metric.factor).max()) if all(metric.angles) else _MOST_LOG_STEP_SIZE
        step_size = StepSizeAdaptation(rate, early_gain=0.6, final_gain=0.03)
        log_step_size = step_size.update(tuning.log_step_size, info.accepted, progress, most)
        positions = Moments.of(metric.whiten(states.position), metric.dense)
        statistics = Statistics(positions, info.accepted.sum(), Average.over_chains(log_step_size))
        return RandomWalkTuning(metric, log_step_size), statistics

    def retune(self, tuning: RandomWalkTuning, statistics: Statistics | None, last: Array) -> RandomWalkTuning:
        if statistics is None:
            return tuning
        metric = fit_shape(tuning.metric, statistics.positions, statistics.accepted)
        return RandomWalkTuning(metric, pooled_if_last(tuning.log_step_size, statistics.log_step_size, last))


def _probe(log_density: Callable[[Array], Array], position: Float[Array, " size"]) -> tuple[Array, Array]:
    """For each coordinate, the step whose second difference is about 1, a conditional sd, and the slope over it."""

    def along(index: Array) -> tuple[Array, Array]:
        offsets = jnp.array([-1.0, 0.0, 1.0])[:, None] * (jnp.arange(len(position)) == index)

        def refine(_: Any, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            values = lax.map(log_density, position + carry[0] * offsets)
            curvature = jnp.abs(values[0] - 2 * values[1] + values[2])
            change = jnp.where(jnp.isfinite(curvature), jnp.clip(lax.rsqrt(curvature), 1 / 30, 10), 0.25)
            return carry[0] * change, jnp.where(jnp.isfinite(curvature), jnp.abs(values[2] - values[0]) / 2, 0)

        return lax.fori_loop(0, _PROBE_ROUNDS, refine, (jnp.ones((), position.dtype), jnp.zeros((), position.dtype)))

    return lax.map(along, jnp.arange(len(position)))
