"""Hamiltonian Monte Carlo, and MALA as its case of one leapfrog step."""

from __future__ import annotations

import dataclasses
import functools
import numbers
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._core import variates
from jbayes._core.angles import wrap_where
from jbayes._core.inputs import as_count
from jbayes._tracing.cotangents import with_finite_cotangents
from jbayes.errors import DataError, ModelError
from jbayes.mcmc._ensemble import transform
from jbayes.mcmc._kernel import Adaptation, Ensemble, HmcMap, Info, Schedule, Targets, metropolis
from jbayes.mcmc._smoothness import gradient_fault
from jbayes.mcmc._trajectory import Dynamics, DynamicsAdaptation
from jbayes.models import Target, Values, unconstrained

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

    from jbayes.mcmc._kernel import Kernel

# An error in the energy above this is a divergence.
_DIVERGENCE = 1000.0
# The least target acceptance rate of a run, and of each retry after divergences.
ACCEPTANCES = np.array([0.0, 0.95, 0.99])


def hmc(*, dense: bool | None = None, target_acceptance: float = 0.8, max_steps: int = 256) -> Kernel:
    """Hamiltonian Monte Carlo on the unconstrained scale, with trajectories of random length.

    The step, the longest trajectory and the metric are learned from all chains during warm-up, and then frozen. All
    chains take the same number of leapfrog steps, so none waits for another. ``draws.num_divergent`` counts
    divergences.

    Args:
        dense: Whether the metric holds correlations. By default it does in up to 100 dimensions.
        target_acceptance: The acceptance rate that sets the step. ``jb.sample`` raises it if a run diverges.
        max_steps: The most leapfrog steps in a trajectory.

    >>> target = jb.Model(x=dist.Normal(3.0, 2.0).expand([50])).condition()
    >>> round(float(jb.sample(jax.random.key(0), target, kernel=jb.mcmc.hmc())["x"].std()), 1)
    2.0
    """
    return Hamiltonian(_as_rate(target_acceptance), as_count("max_steps", max_steps, 1), dense)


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
        rate = np.maximum(block.acceptance, ACCEPTANCES[retries])
        return dataclasses.replace(block, acceptance=rate.astype(block.acceptance.dtype))

    return kernel._map_hmc(raised, ())


def _as_rate(value: Any) -> np.float64:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise DataError(f"target_acceptance must be a number between 0 and 1, not {value!r}.")
    return np.float64(value)


class State(NamedTuple):
    """A point, with a density and gradient that count only if ``known``. The rest is for the adaptation to read.

    The last trajectory had this ``chance`` of acceptance, gave this ``slope`` of the ChEES criterion in the log of its
    length, and was ``blocked`` if it ended outside the support without having diverged.
    """

    position: Float[Array, "size *chain"]
    log_density: Float[Array, "*chain"]
    gradient: Float[Array, "size *chain"]
    known: Bool[Array, "*chain"]
    chance: Float[Array, "*chain"]
    slope: Float[Array, "*chain"]
    blocked: Bool[Array, "*chain"]


@dataclasses.dataclass(frozen=True, eq=False)
class Hamiltonian(Ensemble):
    """A ``fixed`` schedule takes the place of the one that suits the target."""

    acceptance: Any
    max_steps: int
    dense: bool | None
    fixed: Schedule | None = None
    finite_cotangents: bool = False

    def _map_hmc(self, function: HmcMap, names: tuple[str, ...]) -> Kernel:
        return function(self, names)

    def _density_and_gradient(self, target: Target, position: Array) -> tuple[Array, Array]:
        density = functools.partial(unconstrained.log_density, target)
        return jax.value_and_grad(with_finite_cotangents(density) if self.finite_cotangents else density)(position)

    def init(self, target: Target, values: Values) -> State:
        position, zero, no = unconstrained.to_vector(target, values), jnp.zeros(()), jnp.zeros((), bool)
        return State(position, zero, jnp.zeros_like(position), no, zero, zero, no)

    def values(self, target: Target, state: State) -> Values:
        return unconstrained.to_values(target, state.position)

    def step_all(self, key: Array, targets: Targets, states: State, tuning: Dynamics) -> tuple[State, Info]:
        frame, keys = tuning.frame, variates.split(key, 4)
        momentum = variates.normal(keys[0], states.position.shape)
        # The share of the longest trajectory is from 1/5 to 1, and a whole number of steps rounds it up.
        count = jnp.ceil((0.2 + 0.8 * variates.uniform(keys[1])) * tuning.longest).astype(int)
        # Now and then a chain takes much shorter steps, which let it into and out of a narrow region.
        step = jnp.exp(tuning.log_step) * jnp.minimum(1, 0.1 + 6 * variates.uniform(keys[2], tuning.log_step.shape))

        def leapfrog(index: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            """Round 0 stays in place and finds the density and gradient there, so they are compiled only once."""
            (position, _, gradient), force, momentum, start = carry
            size = jnp.where(index == 0, 0, step)
            momentum += size / 2 * force
            position += size * transform(frame.factor, momentum)
            density, gradient = targets.map(self._density_and_gradient, position)
            # Any force that depends on the position alone gives a valid move, and a NaN would trap a chain.
            gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
            force = transform(frame.factor.T, gradient)
            start = tuple(jnp.where(index == 0, new, old) for new, old in zip((density, gradient), start, strict=True))
            return (position, density, gradient), force, momentum + size / 2 * force, start

        carry = (states[:3], transform(frame.factor.T, states.gradient), momentum, states[1:3])
        end, _, final, start = lax.fori_loop(states.known.all().astype(int), count + 1, leapfrog, carry)
        end, start = (wrap_where(frame.angles, end[0]), *end[1:]), (states.position, *start)
        heating = jnp.sum(final**2 - momentum**2, axis=0) / 2
        log_ratio = end[1] - start[1] - heating
        point, info = metropolis(keys[3], start, end, log_ratio)

        blocked = ~jnp.isfinite(end[1]) & (heating < _DIVERGENCE)
        divergent = ~blocked & ~(log_ratio > -_DIVERGENCE)
        chance = jnp.where(info.undefined, 0, jnp.exp(jnp.minimum(log_ratio, 0)))
        before, after, weights = frame.whiten(start[0]), frame.whiten(end[0]), tuning.emphasis[:, None]
        growth = jnp.sum(weights * (after**2 - before**2), axis=0)
        slope = jnp.where(chance > 0, chance * growth * jnp.sum(weights * after * final, axis=0) * count * step, 0)
        states = State(point[0], point[1], point[2], jnp.ones_like(blocked), chance, slope, blocked)
        return states, Info(info.accepted, info.undefined & blocked, divergent=divergent)

    @property
    def adaptation(self) -> Adaptation:
        return DynamicsAdaptation(self.acceptance, self.max_steps, self.dense)

    def schedule(self, target: Target) -> Schedule:
        size = target.unconstrained.size
        if fault := gradient_fault(target):
            raise ModelError(f"hmc and mala need a gradient, but {fault}. Use random_walk or independence.")
        if self.fixed:
            return self.fixed
        if self.max_steps > 1:
            return Schedule(num_warmup=200 if size <= 20 else 300)
        thin = round(2 * max(size, 1) ** (1 / 3))
        return Schedule(num_warmup=200 * thin, thin=thin)
