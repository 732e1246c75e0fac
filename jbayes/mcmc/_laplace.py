"""Independence proposals about a mode: the cheapest sampler of a small, smooth and nearly Gaussian posterior.

Each chain climbs from its own start and then keeps to the mode that it found, so separate modes show in R-hat.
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
from jbayes.mcmc._kernel import Ensemble, Info, Schedule, Targets, metropolis
from jbayes.models import Target, Values, unconstrained

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# Proposals are Student-t with this many degrees of freedom. A share of them is wider, to look for mass far out.
_DOF, _WIDE_SHARE, _WIDENING = 8, 1 / 16, 3.0
# The posterior may exceed the narrow proposals by this factor more than a Gaussian one would.
_MOST_EXCESS = 8.0
_NEWTON_STEPS = 60


class State(NamedTuple):
    """``log_weight`` is the log of the posterior over the proposal, whose points are ``center`` + ``root`` · t."""

    position: Float[Array, "size *chain"]
    log_weight: Float[Array, "*chain"]
    center: Float[Array, "size *chain"]
    root: Float[Array, "size size *chain"]
    peak: Float[Array, "*chain"]


def _log_proposal(square: Any, size: int) -> tuple[Array, Array]:
    """The log density of the narrow proposals and of the mixture at |t|², up to one constant."""
    narrow, wide = (-(_DOF + size) / 2 * jnp.log(1 + square / (_DOF * width**2)) for width in (1, _WIDENING))
    wide += math.log(_WIDE_SHARE / (1 - _WIDE_SHARE)) - size * math.log(_WIDENING)
    return narrow, narrow + jnp.log(1 + jnp.exp(wide - narrow))


@dataclasses.dataclass(frozen=True, eq=False)
class AboutMode(Ensemble):
    """It counts a step as divergent if no mode was found, or if the proposal shows mass where few proposals go.

    Draws of a run with any such step must not be used.
    """

    def init(self, target: Target, values: Values) -> State:
        density = functools.partial(unconstrained.log_density, target)
        mode = find_mode(density, unconstrained.to_vector(target, values), _NEWTON_STEPS)
        size = len(mode.position)
        # The mean gradient at the sigma points moves the centre from the mode to the mean, to first order in the skew.
        points = mode.position + math.sqrt(size) * jnp.concatenate([mode.root.T, -mode.root.T])
        shift = jax.vmap(jax.grad(density))(points).mean(0) @ mode.root
        shift = jnp.where(jnp.isfinite(shift).all(), shift / jnp.maximum(jnp.sqrt(shift @ shift), 1), 0)
        log_weight = mode.log_density - _log_proposal(shift @ shift, size)[1]
        peak = jnp.where(mode.found, mode.log_density, jnp.nan)
        return State(mode.position, log_weight, mode.position + mode.root @ shift, mode.root, peak)

    def values(self, target: Target, state: State) -> Values:
        return unconstrained.to_values(target, state.position)

    def step_all(self, key: Array, targets: Targets, states: State, tuning: None) -> tuple[State, Info]:
        keys, (size, chains) = variates.split(key, 3), states.position.shape
        kind, *uniforms = variates.uniform(keys[0], (1 + _DOF // 2, chains))
        # χ² with 2k degrees of freedom is -2 log of the product of k uniforms.
        shrink = jnp.where(kind < _WIDE_SHARE, 1 / _WIDENING, 1) * jnp.sqrt(-2 / _DOF * jnp.log(math.prod(uniforms)))
        # XLA stores a quotient of two arrays, whereas it would run the generator again for each use of a product.
        noise = variates.proposal_noise(keys[1], (size, chains))
        t = noise / (shrink + 0 * noise)
        position = states.center + sum(states.root[:, k] * t[k] for k in range(size))
        density = targets.map(unconstrained.log_density, position)
        narrow, mixed = _log_proposal(sum(row * row for row in t), size)
        point, info = metropolis(keys[2], states[:2], (position, density - mixed), density - mixed - states.log_weight)
        gaussian = (_DOF + size) / 2 * math.log1p(size / _DOF) - size / 2
        excess = density - narrow - states.peak > gaussian + math.log(_MOST_EXCESS)
        return State(*point, *states[2:]), info._replace(divergent=excess | jnp.isnan(states.peak))

    def schedule(self, target: Target) -> Schedule:
        return Schedule(num_warmup=20, thin=2 + target.unconstrained.size // 6)
