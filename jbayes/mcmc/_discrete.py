"""Kernels for variables with finitely many values. ``jb.markov`` gives their exact transition matrices."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from numpyro.distributions import constraints

from jbayes._core import variates
from jbayes._core.categorical import pick
from jbayes._core.inputs import as_count
from jbayes._core.precision import precision_scope, tracing
from jbayes.errors import DataError, ModelError
from jbayes.markov import as_stochastic, normalize_rows
from jbayes.mcmc._acceptance import is_defined, metropolis
from jbayes.mcmc._gibbs import is_random
from jbayes.mcmc._kernel import Info, Kernel, Schedule
from jbayes.models import Target, Values, Variable, joint, latent_size

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike


def matrix_metropolis(proposal: ArrayLike) -> Kernel:
    """Metropolis-Hastings that proposes state j from state i with probability ``proposal[i, j]``.

    States count from the lowest value of the variable's support. The entries of an array are proposed all at once.

    >>> target = jb.Model(z=dist.Bernoulli(0.2)).condition()
    >>> draws = jb.sample(jax.random.key(0), target, kernel=jb.mcmc.matrix_metropolis(np.full((2, 2), 0.5)))
    >>> round(float(draws["z"].mean()), 1)
    0.2
    """
    if tracing():
        matrix = as_stochastic("proposal", proposal)
    else:
        with precision_scope(np.float64):
            matrix = as_stochastic("proposal", proposal)
    if matrix.ndim != 2:
        raise DataError(f"proposal has shape {matrix.shape}, but it must be one square matrix.")
    return _MatrixMetropolis(matrix)


def enumeration(*, order: str = "systematic", num_states: int | None = None) -> Kernel:
    """Gibbs sampling that redraws one entry at a time, from the joint density at each of its values.

    A step visits every entry, or with ``order="random"`` one chosen uniformly. Where a support depends on data or on
    other variables, ``num_states`` says to try the values from 0 to ``num_states - 1``, which must cover it.

    >>> target = jb.Model(z=dist.Bernoulli(0.2).expand([3])).condition()
    >>> round(float(jb.sample(jax.random.key(0), target, kernel=jb.mcmc.enumeration())["z"].mean()), 1)
    0.2
    """
    return _Enumeration(is_random(order), None if num_states is None else as_count("num_states", num_states, 1))


def states_of(variable: Variable) -> range | None:
    """The values of a variable, if they are finitely many and the same for any data."""
    if variable.support is constraints.boolean:
        return range(2)
    if isinstance(variable.support, constraints.integer_interval):
        return range(int(np.min(variable.support.lower_bound)), int(np.max(variable.support.upper_bound)) + 1)
    return None


def _ranges(target: Target, count: int | None, remedy: str) -> dict[str, range]:
    """The states of each latent variable. ``count`` serves for those whose support moves."""
    ranges = {}
    for name in target.latent:
        variable = target.variables[name]
        states = range(count) if count and variable.discrete and variable.support is None else states_of(variable)
        if states is None:
            raise ModelError(f"{name} has no fixed, finite set of values. {remedy}")
        ranges[name] = states
    return ranges


def _per_entry(values: Values, numbers: dict[str, int]) -> np.ndarray:
    """A number for each variable, repeated for its entries in the order of ``ravel_pytree``."""
    return np.repeat([numbers[name] for name in sorted(values)], [values[name].size for name in sorted(values)])


@dataclasses.dataclass(frozen=True, eq=False)
class _MatrixMetropolis(Kernel):
    proposal: Any

    def step(self, key: Array, target: Target, state: Values, tuning: None) -> tuple[Values, Info]:
        matrix = normalize_rows(jnp.asarray(self.proposal, float))
        ranges = _ranges(target, len(matrix), "Use metropolis_hastings for it.")
        for name, states in ranges.items():
            if len(states) != len(matrix):
                raise ModelError(f"{name} takes {len(states)} values, but the proposal matrix has {len(matrix)} rows.")
        (flat, unravel), keys = ravel_pytree(dict(state)), variates.split(key)
        lowest = _per_entry(state, {name: states.start for name, states in ranges.items()})
        old = flat - lowest
        new = pick(variates.uniform(keys[0], old.shape), jnp.log(matrix[old].T))[0]
        proposed = unravel((new + lowest).astype(flat.dtype))
        correction = jnp.sum(jnp.log(matrix[new, old]) - jnp.log(matrix[old, new]))
        return metropolis(keys[1], state, proposed, joint(target, proposed) - joint(target, state) + correction)


@dataclasses.dataclass(frozen=True, eq=False)
class _Enumeration(Kernel):
    random: bool
    num_states: int | None

    def step(self, key: Array, target: Target, state: Values, tuning: None) -> tuple[Values, Info]:
        ranges = _ranges(
            target, self.num_states, "If it has a bound, pass num_states; if not, use metropolis_hastings."
        )
        flat, unravel = ravel_pytree(dict(state))
        lowest = jnp.asarray(_per_entry(state, {name: states.start for name, states in ranges.items()}))
        offsets = jnp.arange(max(map(len, ranges.values())))

        def redraw(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            flat, undefined = carry
            candidates = lowest[index] + offsets
            logs = jax.vmap(lambda value: joint(target, unravel(flat.at[index].set(value))))(candidates)
            usable = jnp.where(is_defined(logs), logs, -jnp.inf)
            chosen = pick(variates.uniform(variates.fold_in(key, index)), usable)[0]
            return flat.at[index].set(candidates[chosen]), undefined + jnp.sum(~is_defined(logs))

        carry = (flat, jnp.zeros((), int))
        if self.random:
            entry = pick(variates.uniform(variates.fold_in(key, len(flat))), jnp.zeros(len(flat)))[0]
            flat, undefined = redraw(entry, carry)
        else:
            flat, undefined = lax.fori_loop(0, len(flat), redraw, carry)
        return unravel(flat), Info(undefined=undefined)

    def schedule(self, target: Target) -> Schedule:
        entries = latent_size(target) if self.random else 1
        return Schedule(num_warmup=500 * entries, thin=entries)
