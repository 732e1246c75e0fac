"""Split HMC about Laplace's approximation, for a posterior with one mode.

A quarter turn gives a nearly independent draw, and nothing is left to tune.
"""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from jbayes._core import variates
from jbayes.mcmc._acceptance import metropolis
from jbayes.mcmc._integrator import DIVERGENCE_THRESHOLD, split_steps
from jbayes.mcmc._kernel import Info, Kernel, Schedule, Targets, VectorizedKernel
from jbayes.mcmc._laplace import laplace_approximation
from jbayes.models import Target, Values, unconstrained

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# A quarter turn takes this many steps, and one more for each so many dimensions.
_FEWEST_STEPS, _DIMENSIONS_PER_STEP = 2, 32
# The chains start this many times as far from the centre as a typical draw, each in the direction of its own start.
_DISPERSION = 1.5


class State(NamedTuple):
    white: Float[Array, "size *chain"]
    log_density: Float[Array, "*chain"]


@dataclasses.dataclass(frozen=True, eq=False)
class SplitHmc(VectorizedKernel):
    """position = center + root · white. Every step counts as divergent unless a mode was ``found``."""

    center: Any = None
    root: Any = None
    found: Any = None

    def prepare(self, target: Target) -> Kernel:
        mode, shift = laplace_approximation(target, jnp.zeros(target.unconstrained.size))
        # The shift is right only while it is small, so it is held to half an sd in each dimension, on average.
        shift /= jnp.maximum(2 * jnp.sqrt(jnp.mean(shift**2)), 1)
        return SplitHmc(mode.position + mode.root @ shift, mode.root, mode.found)

    def _log_density(self, target: Target, white: Array) -> Array:
        return unconstrained.log_density(target, self.center + self.root @ white)

    def init(self, target: Target, values: Values) -> State:
        offset = unconstrained.to_vector(target, values) - self.center
        white = _DISPERSION * offset / jnp.sqrt(jnp.mean(offset**2))
        return State(white, self._log_density(target, white))

    def values(self, target: Target, state: State) -> Values:
        return unconstrained.to_values(target, self.center + self.root @ state.white)

    def step_all(self, key: Array, targets: Targets, states: State, tuning: None) -> tuple[State, Info]:
        keys, count = variates.split(key), _FEWEST_STEPS + len(states.white) // _DIMENSIONS_PER_STEP
        first = variates.normal(keys[0], states.white.shape)

        def force(white: Array) -> Array:
            return targets.evaluate(jax.grad(self._log_density, 1), white) + white

        white, last = split_steps(force, states.white, first, math.pi / 2 / count, count)
        end = State(white, targets.evaluate(self._log_density, white))
        log_ratio = end.log_density - states.log_density - jnp.sum(last**2 - first**2, axis=0) / 2
        states, info = metropolis(keys[1], states, end, log_ratio)
        return states, info._replace(divergent=~(log_ratio > -DIVERGENCE_THRESHOLD) | ~self.found)

    def schedule(self, target: Target) -> Schedule:
        return Schedule(num_warmup=20, thin=2)
