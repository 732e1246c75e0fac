"""Warm-up of an independence sampler: the approximation that it proposes from, and how often it walks instead."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp

from jbayes._core.records import record
from jbayes.mcmc._adaptation.metric import Moments, fit_to_positions, typical_chains
from jbayes.mcmc._adaptation.random_walk import RandomWalkAdaptation, RandomWalkTuning
from jbayes.mcmc._kernel import Adaptation, Info
from jbayes.mcmc._metric import Metric, SkewedMetric
from jbayes.mcmc._student_t import StudentTMixture
from jbayes.models import Target

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# No independence proposal is made before this progress, so that each chain can first reach the mode of its start.
FIRST_PROPOSAL = 0.3
# The weight of the Student-t at first, and its bounds. Without it, a chain that reached a heavy tail would stay there.
_FIRST_WEIGHT, _LEAST_WEIGHT, _MOST_WEIGHT = 0.25, 0.08, 0.9
# A random walk is the rarer the more independence proposals are accepted, and rarest from this rate on.
_GOOD_RATE = 0.4
# The bounds of its probability. While it is being tuned, it needs more steps.
_LEAST_WALK, _LEAST_WALK_IN_TUNING, _MOST_WALK = 0.08, 0.3, 0.8
# The least and the most that a skewed metric's power may be in size, and the most for its product with the sd.
# At 1 it undoes a log, and so covers an sd whose likelihood levels off toward 0. Beyond, the weights have no bound.
_LEAST_POWER, _MOST_POWER, _MOST_SKEW = 1e-100, 1.0, 0.6
# A skewed metric serves scales, whose tails a short window often misses. So its Student-t is this much wider.
_WIDTH_IF_SKEWED = 1.6
# A window's skewness counts half once it has this many accepted proposals.
_MOVES_FOR_SKEWNESS = 50


@record
class IndependenceTuning:
    """A proposal is a step of ``walk`` with ``walk_probability``, and else from ``mixture`` under ``metric``.

    ``rejections`` counts the independence proposals that each chain has rejected since it last accepted one.
    """

    metric: Metric
    mixture: StudentTMixture
    walk: RandomWalkTuning
    walk_probability: Array
    rejections: Float[Array, " chain"]
    progress: Array


class Statistics(NamedTuple):
    """Sums over steps. The first three are of typical chains, and the next three of independence proposals.

    ``heavy`` sums the probability that a white position belongs to the mixture's Student-t. ``cubes`` are of the
    offsets from a skewed metric's centre.
    """

    positions: Moments
    moves: Array
    heavy: Array
    proposed: Array
    accepted: Array
    rejections: Array
    walk: Any
    cubes: Array | None


@dataclasses.dataclass(frozen=True, eq=False)
class IndependenceAdaptation(Adaptation):
    """With no adaptation for the ``walk``, its steps take the approximation's shape. It may be ``skewed``."""

    walk: RandomWalkAdaptation | None
    skewed: bool = False

    def init(self, target: Target, state: Any, num_chains: int) -> IndependenceTuning:
        metric = Metric.of_scales(state.position, jnp.ones(len(state.position)), target.unconstrained.angles)
        walk = self.walk.init(target, state, num_chains) if self.walk else _walk_under(metric, num_chains)
        metric = SkewedMetric(**vars(metric), powers=jnp.full(metric.size, _LEAST_POWER)) if self.skewed else metric
        mixture = StudentTMixture(jnp.full((), _FIRST_WEIGHT), width=_WIDTH_IF_SKEWED if self.skewed else 1.0)
        return IndependenceTuning(metric, mixture, walk, jnp.ones(()), jnp.zeros(num_chains), jnp.zeros(()))

    def update(self, tuning: IndependenceTuning, states: Any, info: Info, progress: Array) -> tuple[Any, Statistics]:
        counted, white = typical_chains(states.log_density), tuning.metric.whiten(states.position)
        core, heavy = tuning.mixture.log_parts(jnp.sum(white**2, axis=0), len(white))
        independent, walk, walk_statistics = states.independent, tuning.walk, None
        if self.walk:
            stepped, walk_statistics = self.walk.update(walk, states, info, progress)
            walk = RandomWalkTuning(walk.metric, jnp.where(independent, walk.log_step_size, stepped.log_step_size))
        rejections = jnp.where(independent, (tuning.rejections + 1) * (1 - info.accepted), tuning.rejections)
        sums = (
            counted * info.accepted,
            jnp.where(counted, 1 / (1 + jnp.exp(core - heavy)), 0),
            1.0 * independent,
            independent * info.accepted,
            independent * rejections,
        )
        positions = Moments.of(white, tuning.metric.dense, counted)
        cubes = jnp.where(counted, tuning.metric.offset(states.position) ** 3, 0).sum(1) if self.skewed else None
        statistics = Statistics(positions, *jnp.stack(sums).sum(1), walk_statistics, cubes)  # type: ignore[call-arg]
        return dataclasses.replace(tuning, walk=walk, rejections=rejections, progress=progress), statistics

    def retune(self, tuning: IndependenceTuning, statistics: Statistics, last: Array) -> IndependenceTuning:
        metric = fit_to_positions(tuning.metric, statistics.positions, statistics.moves)
        if isinstance(metric, SkewedMetric):
            metric = dataclasses.replace(metric, powers=_powers(tuning, statistics))
        if self.walk:
            walk = self.walk.retune(tuning.walk, statistics.walk, last)
        else:
            walk = _walk_under(metric, len(tuning.rejections))
        # One step of EM, once there is a fit to measure the chains against.
        weight = jnp.clip(statistics.heavy / statistics.positions.count, _LEAST_WEIGHT, _MOST_WEIGHT)
        weight = jnp.where((statistics.proposed > 0) & (weight > 0), weight, tuning.mixture.weight)
        mixture = dataclasses.replace(tuning.mixture, weight=weight)
        rate = (statistics.accepted + 1) / (statistics.proposed + 2)
        least = jnp.where(last | (self.walk is None), _LEAST_WALK, _LEAST_WALK_IN_TUNING)
        probability = jnp.where(tuning.progress < FIRST_PROPOSAL, 1, jnp.clip(1 - rate / _GOOD_RATE, least, _MOST_WALK))
        return IndependenceTuning(metric, mixture, walk, probability, tuning.rejections, tuning.progress)


def _powers(tuning: Any, statistics: Any) -> Array:
    """Raising a power by ε adds 3 ε sd⁴ to the third moment, so this step removes it once the chains have settled."""
    metric, positions = tuning.metric, statistics.positions
    mean = metric.displacement(positions.mean)
    variances = (
        jnp.diagonal(metric.factor @ positions.covariance @ metric.factor.T)
        if metric.dense
        else metric.factor**2 * positions.variances
    )
    third = statistics.cubes / positions.count - 3 * mean * variances - mean**3
    trust = (statistics.proposed > 0) * statistics.moves / (statistics.moves + _MOVES_FOR_SKEWNESS)
    most = jnp.fmin(_MOST_POWER, _MOST_SKEW / jnp.sqrt(variances))
    powers = jnp.clip(
        metric.powers - jnp.nan_to_num(trust * third / (3 * variances**2), posinf=0, neginf=0), -most, most
    )
    return jnp.where(jnp.abs(powers) > _LEAST_POWER, powers, _LEAST_POWER)


def _walk_under(metric: Metric, num_chains: int) -> RandomWalkTuning:
    return RandomWalkTuning(metric, jnp.full(num_chains, math.log(2 / math.sqrt(max(metric.size, 1)))))
