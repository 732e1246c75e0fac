"""Hamiltonian Monte Carlo (Duane et al., 1987), and MALA (Roberts and Tweedie, 1996), its case of one leapfrog step."""

from __future__ import annotations

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._core import variates
from jbayes._core.angles import wrap_where
from jbayes._core.elementary import normal_quantile
from jbayes._core.inputs import as_count
from jbayes._tracing.cotangents import with_finite_cotangents
from jbayes.errors import DataError, ModelError
from jbayes.mcmc._acceptance import acceptance_probability, choose, metropolis_at
from jbayes.mcmc._adaptation.hmc import HmcAdaptation, HmcTuning
from jbayes.mcmc._integrator import DIVERGENCE_THRESHOLD, IntegratorState, finite_or_zero, leapfrog
from jbayes.mcmc._kernel import Adaptation, HmcMap, Info, Kernel, Schedule, Targets, VectorizedKernel
from jbayes.mcmc._nuts import Tree, grow_tree
from jbayes.mcmc._smoothness import gradient_fault
from jbayes.models import Target, Values, unconstrained

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

LogDensity = Callable[[Target, "Array"], "Array"]
# A trajectory takes a uniform fraction of the longest time, from this one up, so that none returns to its start.
_SHORTEST_FRACTION = 0.2
# With this probability a chain takes shorter steps, down to this fraction, to get into and out of a narrow region.
_JITTER_PROBABILITY, _SHORTEST_STEP = 0.15, 0.1
# The least target acceptance rate of a run, and of each retry after divergences.
ACCEPTANCES = np.array([0.0, 0.95, 0.99])
# A tree of depth 10, as in Stan.
_MOST_NUTS_STEPS = 1023


def hmc(*, dense: bool | None = None, target_acceptance: float = 0.8, max_steps: int = 256) -> Kernel:
    """Hamiltonian Monte Carlo on the unconstrained scale, with trajectories of random length.

    The step size, the longest trajectory (by ChEES) and the metric, or mass matrix, are learned from all chains during
    warm-up, and then frozen. All chains take the same number of leapfrog steps, so none waits for another.
    ``draws.num_divergent`` counts divergences.

    Args:
        dense: Whether the metric holds all correlations or none. By default it holds all in up to 100 dimensions,
            and in up to 5,000 the eight widest or narrowest directions, if any stands out.
        target_acceptance: The acceptance rate that sets the step size. ``jb.sample`` raises it if a run diverges.
        max_steps: The most leapfrog steps in a trajectory.

    >>> target = jb.Model(x=dist.Normal(3.0, 2.0).expand([50])).condition()
    >>> round(float(jb.sample(jax.random.key(0), target, kernel=jb.mcmc.hmc())["x"].std()), 1)
    2.0
    """
    return Hamiltonian(_as_rate(target_acceptance), as_count("max_steps", max_steps, 1), dense)


def nuts(*, dense: bool | None = None, target_acceptance: float = 0.8, max_steps: int = _MOST_NUTS_STEPS) -> Kernel:
    """The No-U-Turn sampler (Hoffman and Gelman, 2014): HMC whose every trajectory goes on until it turns back.

    It suits a posterior whose width varies from place to place. Elsewhere :func:`hmc` is faster, since here each chain
    waits for the longest trajectory among those beside it. The arguments, step size and metric are as there.

    >>> target = jb.Model(x=dist.StudentT(5.0, 3.0, 2.0).expand([5])).condition()
    >>> round(float(jb.sample(jax.random.key(0), target, kernel=jb.mcmc.nuts())["x"].mean()))
    3
    """
    return Hamiltonian(_as_rate(target_acceptance), as_count("max_steps", max_steps, 1), dense, no_u_turn=True)


def mala(*, dense: bool | None = None, target_acceptance: float = 0.574) -> Kernel:
    """The Metropolis-adjusted Langevin algorithm on the unconstrained scale: one gradient for each step.

    The arguments, and what is learned during warm-up, are as for :func:`hmc`.

    >>> target = jb.Model(x=dist.Gamma(3.0, 1.0)).condition()
    >>> round(float(jb.sample(jax.random.key(0), target, kernel=jb.mcmc.mala())["x"].mean()))
    3
    """
    return Hamiltonian(_as_rate(target_acceptance), 1, dense)


def with_smaller_steps(kernel: Kernel, retries: Any) -> Kernel:
    """``kernel`` after this many runs that diverged. The rate is an argument of the compiled program."""

    def raised(block: Hamiltonian, _: Any) -> Kernel:
        rate = np.maximum(block.target_acceptance, ACCEPTANCES[retries])
        return dataclasses.replace(block, target_acceptance=rate.astype(block.target_acceptance.dtype))

    return kernel._map_hmc(raised, ())


def as_nuts(block: Hamiltonian, _: Any) -> Kernel:
    return dataclasses.replace(block, no_u_turn=True, max_steps=_MOST_NUTS_STEPS)


def _as_rate(value: Any) -> np.float64:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise DataError(f"target_acceptance must be a number between 0 and 1, not {value!r}.")
    return np.float64(value)


class State(NamedTuple):
    """A point, with a density and gradient that count only if ``known``. The rest is for the adaptation to read.

    The last trajectory had this ``acceptance_probability`` and ``chees_gradient``, which is weighted by it. It ended
    ``outside`` the support if it did so without having diverged.
    """

    position: Float[Array, "size *chain"]
    log_density: Float[Array, "*chain"]
    gradient: Float[Array, "size *chain"]
    known: Bool[Array, "*chain"]
    acceptance_probability: Float[Array, "*chain"]
    chees_gradient: Float[Array, "*chain"]
    outside: Bool[Array, "*chain"]


@dataclasses.dataclass(frozen=True, eq=False)
class Hamiltonian(VectorizedKernel):
    """A ``fixed`` schedule takes the place of the one that suits the target."""

    target_acceptance: Any
    max_steps: int
    dense: bool | None
    fixed: Schedule | None = None
    finite_cotangents: bool = False
    no_u_turn: bool = False

    def _map_hmc(self, function: HmcMap, names: tuple[str, ...]) -> Kernel:
        return function(self, names)

    def _density_and_gradient(self, log_density: LogDensity, target: Target, position: Array) -> tuple[Array, Array]:
        density = functools.partial(log_density, target)
        return jax.value_and_grad(with_finite_cotangents(density) if self.finite_cotangents else density)(position)

    def init(self, target: Target, values: Values) -> State:
        position, zero, no = unconstrained.to_vector(target, values), jnp.zeros(()), jnp.zeros((), bool)
        return State(position, zero, jnp.zeros_like(position), no, zero, zero, no)

    def values(self, target: Target, state: State) -> Values:
        return unconstrained.to_values(target, state.position)

    def step_all(self, key: Array, targets: Targets, states: State, tuning: HmcTuning) -> tuple[State, Info]:
        return self._step(key, targets, states, tuning, unconstrained.log_density)

    def _step(
        self, key: Array, targets: Targets, states: State, tuning: HmcTuning, log_density_at: LogDensity
    ) -> tuple[State, Info]:
        if self.no_u_turn:
            return self._nuts_step(key, targets, states, tuning, log_density_at)
        metric, trajectory, (size, chains) = tuning.metric, tuning.trajectory, states.position.shape
        uniforms = variates.stored_uniform(key, (size + 3, chains))
        momentum, (for_length, for_jitter, for_acceptance) = normal_quantile(2 * uniforms[3:] - 1), uniforms[:3]
        fraction = _SHORTEST_FRACTION + (1 - _SHORTEST_FRACTION) * for_length[0]
        num_steps = jnp.ceil(fraction * trajectory.num_steps(tuning.mean_log_step_size)).astype(int)
        jitter = (1 - _SHORTEST_STEP) / _JITTER_PROBABILITY * for_jitter
        step_size = jnp.exp(tuning.log_step_size) * jnp.minimum(1, _SHORTEST_STEP + jitter)
        log_density_at = jax.jit(log_density_at)

        def gradient_at(position: Array) -> tuple[None, Array]:
            """Only a trajectory's ends need the density, whose logs often cost more than all of the gradient."""
            return None, targets.evaluate(lambda *at: self._density_and_gradient(log_density_at, *at)[1], position)

        def integrate(moving: Array, carry: tuple[IntegratorState, Any]) -> tuple[IntegratorState, Any]:
            """Unless it is ``moving``, it finds the density and gradient in place. So each is compiled only once."""
            count, size = jnp.where(moving, num_steps, 1), moving * step_size
            state = carry[0]._replace(log_density=None)
            state = lax.fori_loop(0, count, lambda _, old: leapfrog(gradient_at, metric, old, size), state)
            state = state._replace(log_density=targets.evaluate(log_density_at, state.position))
            return state, choose(moving == 0, state[1:3], carry[1])

        first = IntegratorState(*states[:3], metric.whiten_gradient(states.gradient), momentum)
        last, at_start = lax.fori_loop(states.known.all().astype(int), 2, integrate, (first, states[1:3]))
        start, end = (states.position, *at_start), (wrap_where(metric.angles, last.position), *last[1:3])
        kinetic_change = jnp.sum(last.momentum**2 - momentum**2, axis=0) / 2
        log_ratio = last.log_density - start[1] - kinetic_change
        (position, log_density, gradient), info = metropolis_at(for_acceptance, start, end, log_ratio)

        outside = ~jnp.isfinite(last.log_density) & (kinetic_change < DIVERGENCE_THRESHOLD)
        divergent = ~outside & ~(log_ratio > -DIVERGENCE_THRESHOLD)
        probability, ends = acceptance_probability(log_ratio), (metric.whiten(start[0]), metric.whiten(end[0]))
        chees = trajectory.chees_gradient(*ends, last.momentum, num_steps * step_size)
        chees = jnp.where(probability > 0, probability * chees, 0)
        states = State(position, log_density, gradient, jnp.ones_like(outside), probability, chees, outside)
        return states, Info(info.accepted, info.undefined & outside, divergent=divergent)

    def _nuts_step(
        self, key: Array, targets: Targets, states: State, tuning: HmcTuning, log_density_at: LogDensity
    ) -> tuple[State, Info]:
        keys, evaluate = variates.split(key), functools.partial(self._density_and_gradient, log_density_at)
        log_density, gradient = lax.cond(
            states.known.all(), lambda: states[1:3], lambda: targets.map(evaluate, states.position)
        )
        start = states.position, log_density, finite_or_zero(gradient)
        depths = jnp.floor(jnp.log2(tuning.trajectory.max_steps + 1.5)), (self.max_steps + 1).bit_length() - 1

        def grow(target: Target, key: Array, start: Any, momentum: Array, size: Array) -> Tree:
            return grow_tree(key, functools.partial(evaluate, target), tuning.metric, start, momentum, size, depths)

        momentum, own = variates.normal(keys[0], states.position.shape), variates.split(keys[1], len(log_density))
        tree = targets.map(grow, own, start, momentum, jnp.exp(tuning.log_step_size))
        moved, position = (tree.point[0] != states.position).any(0), wrap_where(tuning.metric.angles, tree.point[0])
        no, chees = jnp.zeros_like(moved), jnp.zeros_like(log_density)
        states = State(position, *tree.point[1:], ~no, tree.acceptance_probability, chees, no)
        return states, Info(moved, tree.undefined, divergent=tree.divergent)

    @property
    def adaptation(self) -> Adaptation:
        return HmcAdaptation(self.target_acceptance, self.max_steps, self.dense)

    def schedule(self, target: Target) -> Schedule:
        size = target.unconstrained.size
        if fault := gradient_fault(target):
            raise ModelError(f"hmc, nuts and mala need a gradient, but {fault}. Use random_walk or independence.")
        if self.fixed:
            return self.fixed
        if self.max_steps > 1:
            return Schedule(num_warmup=200 if size <= 20 else 300)
        thin = round(2 * max(size, 1) ** (1 / 3))
        return Schedule(num_warmup=200 * thin, thin=thin)
