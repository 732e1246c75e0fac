"""Random-walk Metropolis on whole numbers."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jbayes._core import variates
from jbayes.errors import ModelError
from jbayes.mcmc._kernel import Adaptation, Ensemble, Info, Schedule, Targets, metropolis
from jbayes.models import Target, Values, joint

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

    from jbayes.mcmc._kernel import Kernel


def integer_walk() -> Kernel:
    """Metropolis for counts and other whole numbers, bounded or not. A step visits each entry in turn.

    An entry moves up or down by a geometric number. Its mean is learned during warm-up, and then frozen.

    >>> target = jb.Model(n=dist.Poisson(400.0)).condition()
    >>> round(float(jb.sample(jax.random.key(0), target, kernel=jb.mcmc.integer_walk())["n"].std()))
    20
    """
    return _IntegerWalk()


class State(NamedTuple):
    """The entries in the order of ``ravel_pytree``, and whether the last proposal for each was accepted."""

    entries: Int[Array, "size *chain"]
    log_density: Float[Array, "*chain"]
    accepted: Float[Array, "size *chain"]


def _values(target: Target, entries: Int[Array, " size"]) -> Values:
    return ravel_pytree({name: jnp.zeros(target.variables[name].shape, int) for name in target.latent})[1](entries)


def _log_density(target: Target, entries: Int[Array, " size"]) -> Array:
    return joint(target, _values(target, entries))


@dataclasses.dataclass(frozen=True, eq=False)
class _IntegerWalk(Ensemble):
    def init(self, target: Target, values: Values) -> State:
        entries = ravel_pytree(dict(values))[0].astype(int)
        return State(entries, _log_density(target, entries), jnp.zeros(len(entries)))

    def values(self, target: Target, state: State) -> Values:
        return _values(target, state.entries)

    def step_all(self, key: Array, targets: Targets, states: State, tuning: Array) -> tuple[State, Info]:
        step_key, accept_key = variates.split(key)
        sign, uniform = variates.uniform(step_key, (2, *states.entries.shape))
        steps = jnp.where(sign < 0.5, -1, 1) * (1 + (-jnp.exp(tuning) * jnp.log(uniform)).astype(int))

        def visit(index: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
            (entries, density, accepted), undefined = carry
            new = entries[index] + steps[index]
            proposed = targets.map(_log_density, entries.at[index].set(new))
            (entry, density), info = metropolis(
                variates.fold_in(accept_key, index), (entries[index], density), (new, proposed), proposed - density
            )
            state = State(entries.at[index].set(entry), density, accepted.at[index].set(info.accepted))
            return state, undefined + info.undefined

        states, undefined = lax.fori_loop(0, len(steps), visit, (states, jnp.zeros(steps.shape[1], int)))
        return states, Info(states.accepted.mean(0), undefined)

    @property
    def adaptation(self) -> Adaptation:
        return StepAdaptation()

    def schedule(self, target: Target) -> Schedule:
        for name in target.latent:
            if not target.variables[name].discrete:
                raise ModelError(f"{name} is continuous, so integer_walk cannot update it. Give it its own block.")
        return Schedule(num_warmup=500, thin=2)


class StepAdaptation(Adaptation):
    """The tuning is the log of the mean step of each entry in each chain, until all chains get its mean."""

    def init(self, target: Target, state: State, num_chains: int) -> Float[Array, "size chain"]:
        return jnp.repeat(jnp.log1p(jnp.abs(state.entries))[:, None] / 2, num_chains, axis=1)

    def update(self, tuning: Array, states: State, info: Info, progress: Array) -> tuple[Array, Any]:
        # The upper limit keeps every step within the integer type.
        most = 0.69 * jnp.iinfo(states.entries.dtype).bits - 6
        tuning = jnp.clip(tuning + (0.05 + 2 * (1 - progress) ** 3) * (states.accepted - 0.4), -1, most)
        return tuning, (tuning.sum(1), jnp.full((), tuning.shape[1], tuning.dtype))

    def retune(self, tuning: Array, statistics: Any, last: Array) -> Array:
        return jnp.where(last, statistics[0][:, None] / statistics[1], tuning)
