"""Swapping two components of a mixture or hidden Markov model, to free a chain that has them the wrong way round."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import lax

from jbayes._core import variates
from jbayes.mcmc import Adaptation, Info, Schedule, Targets, VectorizedKernel, metropolis, states_of
from jbayes.models import Target, Values, joint
from jbayes.planner._analysis.graph import Graph
from jbayes.planner._updates.base import Block

if TYPE_CHECKING:
    from jaxtyping import Array


def swap_block(graph: Graph, name: str, free: Collection[str]) -> Block | None:
    """Swaps for labels that meet some of the ``free`` variables with an entry for each state."""
    states = states_of(dataclasses.replace(graph.variables[name], support=graph.terms[name].support))
    if states is None or not 1 < len(states) < graph.variables[name].size:
        return None
    met = frozenset().union(*(term.log_prob.depends for term in graph.touching([name])))
    shapes = {n: graph.variables[n].shape for n in free if n in met and not graph.variables[n].discrete}
    others = tuple(other for other, shape in shapes.items() if len(states) in shape)
    if not others:
        return None
    reason = "components that start in an unlikely order cannot pass each other one step at a time"
    return Block((name, *others), Swaps(name, others, states), "label swaps, during warm-up only", reason)


@dataclasses.dataclass(frozen=True, eq=False)
class Swaps(VectorizedKernel):
    """Metropolis on the joint density. A swap undoes itself, so it is valid even if the axes are guessed wrongly.

    It stops with the adaptation, so that modes of like mass are reported and not blended.
    """

    name: str
    others: tuple[str, ...]
    states: range

    def step_all(self, key: Array, targets: Targets, states: Values, tuning: Array) -> tuple[Values, Info]:
        def swap() -> Values:
            count, keys = len(self.states), variates.split(key, 3)
            first, shift = (variates.uniform(keys[0], (2,)) * jnp.array([count, count - 1])).astype(int)
            second = (first + 1 + shift) % count
            order = jnp.arange(count).at[first].set(second).at[second].set(first)
            labels = states[self.name]
            proposed = {self.name: (order[labels - self.states.start] + self.states.start).astype(labels.dtype)}
            for index, name in enumerate(self.others):
                proposed[name] = _reordered(variates.fold_in(keys[1], index), states[name], order)
            both = {name: jnp.stack([states[name], value]) for name, value in proposed.items()}
            old, new = lax.map(lambda values: targets.map(joint, values), both)
            return metropolis(keys[2], dict(states), proposed, new - old)[0]

        return lax.cond(tuning, swap, lambda: dict(states)), Info()

    @property
    def adaptation(self) -> Adaptation:
        return _UntilFrozen()

    def schedule(self, target: Target) -> Schedule:
        return Schedule(num_warmup=200 + 5 * len(self.states) ** 2, work=target.variables[self.name].size)


def _reordered(key: Array, value: Array, order: Array) -> Array:
    """Where several axes have the right length, as in a transition matrix, each is reordered three times in four."""
    axes = [axis for axis, length in enumerate(value.shape[:-1]) if length == len(order)]
    for axis, chance in zip(axes, variates.uniform(key, (len(axes),)), strict=True):
        value = jnp.where((chance < 0.75) | (len(axes) == 1), jnp.take(value, order, axis), value)
    return value


class _UntilFrozen(Adaptation):
    def init(self, target: Target, state: Any, num_chains: int) -> Array:
        return jnp.ones((), bool)

    def update(self, tuning: Array, states: Any, info: Info, progress: Array) -> tuple[Array, Array]:
        return tuning, jnp.zeros(())

    def retune(self, tuning: Array, statistics: Any, last: Array) -> Array:
        return jnp.logical_not(last)
