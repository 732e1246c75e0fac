"""Warm-up of Hamiltonian Monte Carlo: the step size, the trajectory length and the metric, from all chains."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jbayes._core.records import record
from jbayes.mcmc._acceptance import choose
from jbayes.mcmc._adaptation.low_rank import Sketch, fit_low_rank
from jbayes.mcmc._adaptation.metric import (
    Moments,
    equalizing_stretch,
    fit_to_gradients,
    typical_chains,
    variances_under,
)
from jbayes.mcmc._adaptation.step_size import Average, StepSizeAdaptation, earliness, pooled_if_last
from jbayes.mcmc._adaptation.trajectory_length import TrajectoryLength
from jbayes.mcmc._kernel import Adaptation, Info
from jbayes.mcmc._metric import MANY_DIMENSIONS, LowRankMetric, Metric
from jbayes.models import Target

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# Leapfrog steps are unstable on a standard normal distribution from a size of 2 on.
_MOST_LOG_STEP_SIZE = 0.5
# Early on the metric may be far too narrow. So the log step size may be this much larger, and the target acceptance
# rate is this much lower.
_EARLY_ROOM, _EARLY_DISCOUNT = 10.0, 0.2
# A divergence lowers the log step size by this, and early on by up to 1 more.
_DIVERGENCE_PENALTY = 0.3


@record
class HmcTuning:
    """``mean_log_step_size`` turns the trajectory's length into one number of leapfrog steps for all chains.

    ``updates`` counts the steps that it has learned from.
    """

    metric: Metric
    log_step_size: Float[Array, " chain"]
    mean_log_step_size: Array
    trajectory: TrajectoryLength
    updates: Array


class Statistics(NamedTuple):
    """Sums over steps and typical chains. Positions and gradients are white, but for any low-rank axes."""

    positions: Moments
    gradients: Moments
    accepted: Array
    log_step_size: Average
    log_length: Average
    sketch: Sketch | None


@dataclasses.dataclass(frozen=True, eq=False)
class HmcAdaptation(Adaptation):
    target_acceptance: Any
    max_steps: int
    dense: bool | None

    def init(self, target: Target, state: Any, num_chains: int) -> HmcTuning:
        size = len(state.position)
        metric = Metric.of_scales(state.position, jnp.ones(size), target.unconstrained.angles, self.dense)
        metric = metric.with_low_rank() if self.dense is None else metric
        # The best step size falls as size^(-1/4) (Beskos et al., 2013).
        first = jnp.full((), math.log(0.3 * max(size, 1) ** -0.25))
        trajectory = TrajectoryLength.initial(size, self.max_steps)
        return HmcTuning(metric, jnp.full(num_chains, first), first, trajectory, jnp.zeros((), int))

    def update(self, tuning: HmcTuning, states: Any, info: Info, progress: Array) -> tuple[HmcTuning, Statistics]:
        metric = tuning.metric.diagonal if isinstance(tuning.metric, LowRankMetric) else tuning.metric
        position, early = metric.whiten(states.position), earliness(progress)
        # A flat circle has no gradient, yet its width is finite.
        gradient = states.gradient - np.array(metric.angles)[:, None] * metric.offset(states.position) / 4
        gradient = metric.whiten_gradient(gradient)
        counted = typical_chains(states.log_density) & jnp.isfinite(jnp.sum(gradient**2, axis=0))

        def average(values: Array) -> Average:
            return Average.over_chains(1.0 * values, counted)

        step_size = StepSizeAdaptation(self.target_acceptance - _EARLY_DISCOUNT * early, early_gain=1.5, final_gain=0.1)
        log_step_size = step_size.update(
            tuning.log_step_size - (_DIVERGENCE_PENALTY + early) * info.divergent,
            # A shorter step seldom avoids the edge of the support, so meeting it counts as half a rejection.
            jnp.where(states.outside, self.target_acceptance / 2, states.acceptance_probability),
            progress,
            most=_MOST_LOG_STEP_SIZE + _EARLY_ROOM * early,
        )
        steps = average(log_step_size)
        ascent, outside = average(states.chees_gradient).mean(), average(states.outside).mean()
        trajectory = tuning.trajectory.updated(ascent, outside, len(counted), steps.mean(), self.max_steps, progress)
        statistics = Statistics(
            Moments.of(position, metric.dense, counted),
            Moments.of(gradient, metric.dense, counted),
            average(info.accepted).total,
            steps,
            Average(steps.count * trajectory.log_length, steps.count),
            None if metric is tuning.metric else Sketch.of(position, gradient, counted, tuning.updates),
        )
        return HmcTuning(tuning.metric, log_step_size, steps.mean(), trajectory, tuning.updates + 1), statistics

    def retune(self, tuning: HmcTuning, statistics: Statistics, last: Array) -> HmcTuning:
        metric, variances, lowered = _fit_metric(tuning.metric, statistics, last)
        # The step size stays in proportion to the curvature, which the gradients' variance measures.
        shift = jnp.nan_to_num(jnp.log(lowered) / 2, nan=0, posinf=0, neginf=0)
        pooled = pooled_if_last(tuning.log_step_size, statistics.log_step_size, last)
        own, mean = (
            jnp.minimum(log_step_size + shift, _MOST_LOG_STEP_SIZE)
            for log_step_size in (pooled, jnp.where(last, pooled[0], tuning.mean_log_step_size))
        )
        trajectory = tuning.trajectory.retuned(statistics.log_length, variances, self.max_steps, last)
        return HmcTuning(metric, own, mean, trajectory, tuning.updates)


def _fit_metric(old: Metric, statistics: Statistics, last: Array) -> tuple[Metric, Array, Array]:
    """The new metric, its white positions' variances, and the factor by which it lowers those of the gradients."""
    positions, gradients, accepted, *_, sketch = statistics
    if sketch is not None and isinstance(old, LowRankMetric):
        new, variances, lowered = fit_low_rank(old, positions, gradients, sketch, accepted)
        # The narrowest direction that a fit overlooks limits the step size, so the last window tunes that alone.
        return choose(last, old, new), variances, jnp.where(last, 1, lowered)
    metric = fit_to_gradients(old, positions, gradients, accepted)
    if not metric.dense and metric.size > MANY_DIMENSIONS:
        metric = metric.stretched(equalizing_stretch(variances_under(old, metric, positions, gradients)[0]))
    variances, curvature = variances_under(old, metric, positions, gradients)
    return metric, variances, gradients.variances.sum() / curvature
