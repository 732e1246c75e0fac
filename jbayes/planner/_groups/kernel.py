"""A sweep of three moves: HMC on the hyperparameters, and for all groups at once HMC and an independence proposal."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._backend import Effort, jit, vmap_last
from jbayes._core import variates
from jbayes._tracing.cotangents import with_finite_cotangents
from jbayes.mcmc import (
    DIVERGENCE_THRESHOLD,
    Adaptation,
    Average,
    HmcMap,
    Info,
    IntegratorState,
    Kernel,
    Metric,
    Moments,
    Schedule,
    StepSizeAdaptation,
    StudentTMixture,
    Targets,
    VectorizedKernel,
    acceptance_probability,
    choose,
    finite_or_zero,
    fit_to_gradients,
    leapfrog,
    metropolis,
    pooled_if_last,
    typical_chains,
)
from jbayes.models import Target, Values, unconstrained
from jbayes.planner._analysis.nodes import Point
from jbayes.planner._fields.density import Density, data_nodes
from jbayes.planner._fields.hyperparameters import hyperparameters_at, space_of
from jbayes.planner._groups.structure import Groups
from jbayes.planner._groups.transport import Statistics, Transport, refitted, times, transposed

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# θ's trajectory takes up to so many steps for a little over a quarter turn, which offsets the pull of the held noise.
_DURATION, _MOST_STEPS = 2.0, 8
# A group takes this many steps, of up to this size.
_GROUP_STEPS, _LONGEST_STEP = 3, 0.7
# Each step size is multiplied by a uniform number to this power, so that a group can enter and leave a steep region.
_JITTER = 0.25
# A run raises this if it diverges.
_TARGET_ACCEPTANCE = np.float64(0.8)
# From dispersed starts, most chains reach the posterior in a third of this many sweeps.
_WARMUP = 160
# A group's independence proposal is all Student-t, with no normal core.
_PROPOSAL = StudentTMixture(weight=1.0)


class Moved(NamedTuple):
    """What the adaptation needs of a sweep. The step and changes are those of θ's move: zero if it was rejected."""

    log_density: Array
    noise: Array
    gradient: Array
    gradient_change: Array
    step: Array
    force_change: Array
    probability: Array
    group_probabilities: Array


class State(NamedTuple):
    theta: Float[Array, "h *chain"]
    position: Float[Array, "k group *chain"]
    moved: Moved


class Tuning(NamedTuple):
    transport: Transport
    metric: Metric
    log_step_size: Float[Array, " chain"]
    log_group_step_sizes: Float[Array, "group chain"]


class _Evaluated(NamedTuple):
    """The log density in (θ, z): in all and of each group, and its gradients in θ and z."""

    total: Array
    logs: Array
    force: Array
    gradient: Array


@jit(effort=Effort.ONCE, static_argnums=0)
def _read(groups: Groups, data: Values) -> Any:
    point = Point(data)
    return [point[node] for node in data_nodes(groups.graph)], groups.owners(point)


@dataclasses.dataclass(frozen=True, eq=False)
class SideBySide(VectorizedKernel):
    """Given θ, each group's proposal is accepted on its own, so no group's step size or rejection holds up another.

    Once prepared, it holds the ``data`` that the density reads, and the ``owners`` of the summands' entries.
    """

    groups: Groups
    target_acceptance: Any = _TARGET_ACCEPTANCE
    finite_cotangents: bool = False
    data: Any = None
    owners: Any = None

    def prepare(self, target: Target) -> SideBySide:
        data, owners = _read(self.groups, target.data)
        return dataclasses.replace(self, data=data, owners=owners)

    def _map_hmc(self, function: HmcMap, names: tuple[str, ...]) -> Kernel:
        return function(self, names)

    def init(self, target: Target, values: Values) -> State:
        theta = unconstrained.to_vector(space_of(self.groups, target.data), values)
        position, zero = self.groups.unconstrain(values), jnp.zeros(())
        blank, step = jnp.zeros_like(position), jnp.zeros_like(theta)
        return State(theta, position, Moved(zero, blank, blank, blank, step, step, zero, blank[0]))

    def values(self, target: Target, state: State) -> Values:
        return hyperparameters_at(self.groups, target.data, state.theta)[0] | self.groups.constrain(state.position)[0]

    def log_density(self, data: Values, theta: Array, position: Array) -> tuple[Array, Float[Array, " group"]]:
        """That of one chain, and each group's part of it."""
        groups = self.groups
        (shared, total), (own, logs) = hyperparameters_at(groups, data, theta), groups.constrain(position)
        point = Density(self.data, {}, groups.graph).point({**data, **shared, **own})
        total += logs.sum()
        for node, owners in zip(groups.summands, self.owners, strict=True):
            total += point[node].sum()
            if owners is not None:
                logs = logs.at[owners].add(point[node], mode="drop", wrap_negative_indices=False)
        return total, logs

    def step_all(self, key: Array, targets: Targets, states: State, tuning: Tuning) -> tuple[State, Info]:
        if self.owners is None:
            return self.prepare(targets.shared).step_all(key, targets, states, tuning)
        keys, transport, data = variates.split(key, 4), tuning.transport, targets.shared.data
        density = functools.partial(self.log_density, data)
        slopes = jax.value_and_grad(
            with_finite_cotangents(density) if self.finite_cotangents else density, (0, 1), has_aux=True
        )

        def mapped(theta: Array, noise: Array) -> tuple[Array, Array]:
            tilt = transport.at(theta)
            return tilt.apply(times(transport.root, noise)), tilt.logs.sum((0, 1))

        def evaluate(theta: Array, noise: Array) -> _Evaluated:
            (position, log_jacobian), pull_back = jax.vjp(mapped, theta, noise)
            (total, logs), (force, gradient) = vmap_last(slopes, theta, position)
            through, gradient = pull_back((gradient, jnp.ones_like(log_jacobian)))
            return _Evaluated(total + log_jacobian, logs, finite_or_zero(force + through), finite_or_zero(gradient))

        noise = times(transport.inverse, transport.at(states.theta).invert(states.position))
        theta, before, after, log_ratio = _move_hyperparameters(keys[0], evaluate, states.theta, noise, tuning)
        tilt = transport.at(theta)

        def of_groups(noise: Array) -> tuple[Array, Array]:
            (_, logs), (_, gradient) = vmap_last(slopes, theta, tilt.apply(times(transport.root, noise)))
            return logs, times(transposed(transport.root), tilt.pull_back(gradient))

        new, logs, log_ratios = _move_groups(keys[1], of_groups, noise, after, jnp.exp(tuning.log_group_step_sizes))
        new = _redraw_groups(keys[2], lambda noise: of_groups(noise)[0], new, logs, transport)
        metric, probabilities = tuning.metric, acceptance_probability(log_ratios)
        moved = Moved(
            before.total,
            noise,
            before.gradient,
            after.gradient - before.gradient,
            metric.inverse @ (theta - states.theta),
            metric.whiten_gradient(after.force - before.force),
            acceptance_probability(log_ratio),
            probabilities,
        )
        # One group at random stands for all, so that the rate of divergences does not grow with their number.
        watched = (len(log_ratios) * variates.uniform(keys[3])).astype(int)
        divergent = ~(jnp.minimum(log_ratio, log_ratios[watched]) > -DIVERGENCE_THRESHOLD)
        info = Info((moved.probability + probabilities.mean(0)) / 2, divergent=divergent)
        return State(theta, tilt.apply(times(transport.root, new)), moved), info

    @property
    def adaptation(self) -> Adaptation:
        return _Learning(StepSizeAdaptation(self.target_acceptance, early_gain=1.0, final_gain=0.15, least=-30.0))

    def schedule(self, target: Target) -> Schedule:
        groups = self.groups
        work = sum(node.size for node in groups.summands) + groups.count * groups.size**2
        return Schedule(_WARMUP, work=work)


def _jittered(key: Array, step_sizes: Array) -> Array:
    return step_sizes * variates.uniform(key, step_sizes.shape) ** _JITTER


def _move_hyperparameters(key: Array, evaluate: Any, theta: Array, noise: Array, tuning: Tuning) -> tuple[Any, ...]:
    """HMC with the noise held. A step of size zero evaluates the start, so the program holds the gradient once."""
    keys, metric, log_step_size = variates.split(key, 3), tuning.metric, tuning.log_step_size
    count = jnp.clip(jnp.round(_DURATION / jnp.exp(log_step_size.mean())), 1, _MOST_STEPS).astype(int)
    step_size = _jittered(keys[0], jnp.exp(log_step_size))
    first = variates.normal(keys[1], theta.shape)

    def density_and_gradient(theta: Array) -> tuple[_Evaluated, Array]:
        found = evaluate(theta, noise)
        return found, found.force

    def integrate(number: Array, carry: tuple[IntegratorState, _Evaluated]) -> tuple[IntegratorState, _Evaluated]:
        state = leapfrog(density_and_gradient, metric, carry[0], jnp.where(number > 0, step_size, 0))
        return state, choose(number > 0, carry[1], state.log_density)

    blank = _Evaluated(*map(jnp.zeros_like, (step_size, noise[0], theta, noise)))
    start = IntegratorState(theta, blank, blank.force, blank.force, first)
    (new, after, _, _, last), before = lax.fori_loop(0, count + 1, integrate, (start, blank))
    log_ratio = after.total - before.total - jnp.sum(last**2 - first**2, axis=0) / 2
    (theta, after), _ = metropolis(keys[2], (theta, before), (new, after), log_ratio)
    return theta, before, after, log_ratio


def _move_groups(key: Array, evaluate: Any, noise: Array, start: _Evaluated, step_sizes: Array) -> tuple[Array, ...]:
    keys = variates.split(key, 3)
    time, first = _jittered(keys[0], step_sizes), variates.normal(keys[1], noise.shape)
    size = len(noise)
    white = Metric.of_scales(jnp.zeros(size), jnp.ones(size), np.zeros(size, bool), dense=False)
    state = IntegratorState(noise, start.logs, start.gradient, start.gradient, first)
    new, logs, _, _, last = lax.fori_loop(0, _GROUP_STEPS, lambda _, own: leapfrog(evaluate, white, own, time), state)
    log_ratios = logs - start.logs - jnp.sum(last**2 - first**2, axis=0) / 2
    return *metropolis(keys[2], (noise, start.logs), (new, logs), log_ratios)[0], log_ratios


def _redraw_groups(key: Array, evaluate: Any, noise: Array, logs: Array, transport: Transport) -> Array:
    """A proposal from all chains' spread frees a group that is stuck in a poor mode."""
    keys = variates.split(key, 3)
    # With one part to pick from, the first uniform number need not be drawn.
    uniforms = 0.0, *variates.uniform(keys[0], (_PROPOSAL.num_uniforms - 1, *logs.shape))
    white = _PROPOSAL.draw(variates.normal(keys[1], noise.shape), uniforms)
    squares = (jnp.sum(x**2, axis=0) for x in (times(transport.spread_inverse, noise), white))
    old, new = (_PROPOSAL.log_parts(square, len(noise))[1] for square in squares)
    proposed = times(transport.spread, white)
    log_ratios = evaluate(proposed) - logs + old - new
    return metropolis(keys[2], noise, proposed, log_ratios)[0]


@dataclasses.dataclass(frozen=True, eq=False)
class _Learning(Adaptation):
    rule: StepSizeAdaptation

    def init(self, target: Target, state: State, num_chains: int) -> Tuning:
        (_, count), theta = state.position.shape, state.theta
        metric = Metric.of_scales(theta, jnp.full(len(theta), count**-0.5), np.zeros(len(theta), bool), dense=True)
        log_steps = (jnp.full((*shape, num_chains), math.log(_LONGEST_STEP / 4)) for shape in ((), (count,)))
        return Tuning(Transport.about(theta, state.position), metric, *log_steps)

    def update(self, tuning: Tuning, states: State, info: Info, progress: Array) -> tuple[Tuning, Any]:
        moved, typical = states.moved, typical_chains(states.moved.log_density)
        shared = self.rule.update(tuning.log_step_size, moved.probability, progress, math.log(_DURATION / 2))
        own = self.rule.update(
            tuning.log_group_step_sizes, moved.group_probabilities, progress, math.log(_LONGEST_STEP)
        )
        sums = Statistics.of(states.theta, moved.noise, moved.gradient, moved.step, moved.gradient_change, typical)
        secants = [Moments.of(x, True, typical) for x in (moved.step, moved.force_change)]
        averages = Average.over_chains(shared), Average.over_chains(own)
        return tuning._replace(log_step_size=shared, log_group_step_sizes=own), (sums, secants, averages)

    def retune(self, tuning: Tuning, statistics: Any, last: Array) -> Tuning:
        """The last window only settles the step sizes. The curvature at fixed noise comes from the moves' secants."""
        sums, (steps, changes), averages = statistics
        new = (
            refitted(tuning.transport, sums, tuning.metric.inverse),
            fit_to_gradients(tuning.metric, steps, changes, steps.count),
        )
        kept = choose(last, (tuning.transport, tuning.metric), new)
        return Tuning(*kept, *(pooled_if_last(own, mean, last) for own, mean in zip(tuning[2:], averages, strict=True)))
