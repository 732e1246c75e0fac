"""Independence proposals from Laplace's approximation: the cheapest sampler of a small, nearly Gaussian posterior.

Each chain finds a mode from its own start and then keeps to it, so separate modes show in R-hat.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from jbayes._core import variates
from jbayes._solve.newton import find_mode
from jbayes.mcmc._acceptance import metropolis
from jbayes.mcmc._kernel import Info, Schedule, Targets, VectorizedKernel
from jbayes.mcmc._student_t import StudentTMixture
from jbayes.models import Target, Values, unconstrained

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# A few proposals are wider, to look for mass far out.
_PROPOSAL = StudentTMixture(weight=1 / 16, dof=8, width=3.0, normal_core=False)
# The posterior may exceed the proposal's core by this factor more than a Gaussian one would.
_MOST_EXCESS = 8.0
_NEWTON_STEPS = 60
# This Newton decrement leaves a tenth of an sd, and the proposals are centred by a further step anyway.
_CLOSE_ENOUGH = 1e-2
# From this size on, too many proposals are rejected for every second step to give a nearly independent draw.
_LARGE = 12


def laplace_approximation(target: Target, start: Float[Array, " size"]) -> tuple[Any, Float[Array, " size"]]:
    """The mode, and the white shift from there to the mean: the mean gradient at the sigma points, to first order."""
    density = functools.partial(unconstrained.log_density, target)
    mode = find_mode(density, start, _NEWTON_STEPS, tolerance=_CLOSE_ENOUGH)
    points = mode.position + math.sqrt(len(start)) * jnp.concatenate([mode.root.T, -mode.root.T])
    shift = jax.vmap(jax.grad(density))(points).mean(0) @ mode.root
    return mode, jnp.where(jnp.isfinite(shift).all(), shift, 0)


class State(NamedTuple):
    """``log_weight`` is the log of the posterior over the proposal, whose points are ``center`` + ``root`` · t."""

    position: Float[Array, "size *chain"]
    log_weight: Float[Array, "*chain"]
    center: Float[Array, "size *chain"]
    root: Float[Array, "size size *chain"]
    peak: Float[Array, "*chain"]


@dataclasses.dataclass(frozen=True, eq=False)
class LaplaceIndependence(VectorizedKernel):
    """It counts a step as divergent if no mode was found, or if the proposal shows mass where few proposals go.

    Draws of a run with any such step must not be used.
    """

    def init(self, target: Target, values: Values) -> State:
        mode, shift = laplace_approximation(target, unconstrained.to_vector(target, values))
        shift /= jnp.maximum(jnp.sqrt(shift @ shift), 1)
        log_weight = mode.log_density - _PROPOSAL.log_density(shift @ shift, len(shift))
        peak = jnp.where(mode.found, mode.log_density, jnp.nan)
        return State(mode.position, log_weight, mode.position + mode.root @ shift, mode.root, peak)

    def values(self, target: Target, state: State) -> Values:
        return unconstrained.to_values(target, state.position)

    def step_all(self, key: Array, targets: Targets, states: State, tuning: None) -> tuple[State, Info]:
        keys, (size, chains) = variates.split(key, 3), states.position.shape
        noise = variates.proposal_noise(keys[1], (size, chains))
        t = _PROPOSAL.draw(noise, variates.uniform(keys[0], (_PROPOSAL.num_uniforms, chains)))
        position = states.center + sum(states.root[:, k] * t[k] for k in range(size))
        density = targets.evaluate(unconstrained.log_density, position)
        square = sum(row * row for row in t)
        log_weight = density - _PROPOSAL.log_density(square, size)
        point, info = metropolis(keys[2], states[:2], (position, log_weight), log_weight - states.log_weight)
        # A Gaussian exceeds a Student-t most where |t|² is its size.
        core, gaussian = _PROPOSAL.log_parts(square, size)[0], -size / 2 - _PROPOSAL.log_parts(float(size), size)[0]
        excess = density - core - states.peak > gaussian + math.log(_MOST_EXCESS)
        return State(*point, *states[2:]), info._replace(divergent=excess | jnp.isnan(states.peak))

    def schedule(self, target: Target) -> Schedule:
        return Schedule(num_warmup=20, thin=2 if target.unconstrained.size < _LARGE else 3, finds_mode=True)
