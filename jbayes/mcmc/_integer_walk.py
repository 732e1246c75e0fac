"""Random-walk Metropolis on whole numbers."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jbayes._core import variates
from jbayes.errors import ModelError
from jbayes.mcmc._acceptance import metropolis
from jbayes.mcmc._adaptation.step_size import Average, StepSizeAdaptation, pooled_if_last
from jbayes.mcmc._kernel import Adaptation, Info, Kernel, Schedule, Targets, VectorizedKernel
from jbayes.models import Target, Values, joint

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

# The rate is about the best for one coordinate. A smaller mean step than e⁻¹ would only ever move by 1.
_STEP_SIZE = StepSizeAdaptation(target_acceptance=0.4, early_gain=2.0, final_gain=0.05, least=-1.0)


def integer_walk() -> Kernel:
    """Metropolis for counts and other whole numbers, bounded or not. A step visits each entry in turn.

    An entry moves up or down by a geometric number. Its mean is learned during warm-up, and then frozen.

    >>> target = jb.Model(n=dist.Poisson(400.0)).condition()
    >>> round(float(jb.sample(jax.random.key(0), target, kernel=jb.mcmc.integer_walk())["n"].std()))
    20
    """
    return _IntegerWalk()


class IntegerWalkState(NamedTuple):
    """The entries in the order of ``ravel_pytree``, and whether the last proposal for each was accepted."""

    entries: Int[Array, "size *chain"]
    log_density: Float[Array, "*chain"]
    accepted: Float[Array, "size *chain"]


def geometric_steps(key: Array, log_step_size: Array, shape: tuple[int, ...]) -> Array:
    """Geometric numbers from 1 up, with either sign."""
    sign, uniform = variates.uniform(key, (2, *shape))
    return jnp.where(sign < 0.5, -1, 1) * (1 + (-jnp.exp(log_step_size) * jnp.log(uniform)).astype(int))


def walk_in_turn(
    key: Array,
    log_density: Callable[[Array], Array],
    states: IntegerWalkState,
    log_step_size: Array,
    row: int | None = None,
) -> tuple[IntegerWalkState, Info]:
    """A Metropolis step of each entry in turn. Each ``row`` entries keep their sum, as another one makes up for it."""
    (step_key, accept_key, partner_key), shape = variates.split(key, 3), states.entries.shape
    steps = geometric_steps(step_key, log_step_size, shape)
    shifts = 1 + (variates.uniform(partner_key, shape) * (row - 1)).astype(int) if row else None

    def visit(index: Array, carry: tuple[IntegerWalkState, Array]) -> tuple[IntegerWalkState, Array]:
        (entries, old, accepted), undefined = carry
        proposed = entries.at[index].add(steps[index])
        if row and shifts is not None:
            partner = index - index % row + (index + shifts[index]) % row
            proposed -= jnp.where(jnp.arange(len(entries))[:, None] == partner, steps[index], 0)
        new = log_density(proposed)
        point, info = metropolis(variates.fold_in(accept_key, index), (entries, old), (proposed, new), new - old)
        return IntegerWalkState(*point, accepted.at[index].set(info.accepted)), undefined + info.undefined

    states, undefined = lax.fori_loop(0, shape[0], visit, (states, jnp.zeros(shape[1], int)))
    return states, Info(states.accepted.mean(0), undefined)


def _values(target: Target, entries: Int[Array, " size"]) -> Values:
    return ravel_pytree({name: jnp.zeros(target.variables[name].shape, int) for name in target.latent})[1](entries)


def _log_density(target: Target, entries: Int[Array, " size"]) -> Array:
    return joint(target, _values(target, entries))


@dataclasses.dataclass(frozen=True, eq=False)
class _IntegerWalk(VectorizedKernel):
    def init(self, target: Target, values: Values) -> IntegerWalkState:
        entries = ravel_pytree(dict(values))[0].astype(int)
        return IntegerWalkState(entries, _log_density(target, entries), jnp.zeros(len(entries)))

    def values(self, target: Target, state: IntegerWalkState) -> Values:
        return _values(target, state.entries)

    def step_all(
        self, key: Array, targets: Targets, states: IntegerWalkState, tuning: Array
    ) -> tuple[IntegerWalkState, Info]:
        return walk_in_turn(key, functools.partial(targets.map, _log_density), states, tuning)

    @property
    def adaptation(self) -> Adaptation:
        return IntegerWalkAdaptation()

    def schedule(self, target: Target) -> Schedule:
        for name in target.latent:
            if not target.variables[name].discrete:
                raise ModelError(f"{name} is continuous, so integer_walk cannot update it. Give it its own block.")
        return Schedule(num_warmup=500, thin=2)


class IntegerWalkAdaptation(Adaptation):
    """The tuning is the log step size, that of the mean step, of each entry in each chain."""

    def init(self, target: Target, state: IntegerWalkState, num_chains: int) -> Float[Array, "size chain"]:
        return jnp.repeat(jnp.log1p(jnp.abs(state.entries))[:, None] / 2, num_chains, axis=1)

    def update(self, tuning: Array, states: IntegerWalkState, info: Info, progress: Array) -> tuple[Array, Average]:
        # The upper limit keeps every step within the integer type.
        most = math.log(2) * (jnp.iinfo(states.entries.dtype).bits - 9)
        tuning = _STEP_SIZE.update(tuning, states.accepted, progress, most)
        return tuning, Average.over_chains(tuning)

    def retune(self, tuning: Array, statistics: Average, last: Array) -> Array:
        return pooled_if_last(tuning, statistics, last)
