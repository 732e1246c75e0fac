"""Swapping two components of a mixture or hidden Markov model, to free a chain that has them the wrong way round."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import lax

from jbayes._core import variates
from jbayes.mcmc import Adaptation, Info, Schedule, Targets, VectorizedKernel, metropolis
from jbayes.models import Target, Values, joint
from jbayes.planner._analysis.discrete import discrete_facts
from jbayes.planner._updates.base import Block
from jbayes.planner._updates.draft import Draft

if TYPE_CHECKING:
    from jaxtyping import Array

# Where several axes have an entry for each state, as in a transition matrix, each is reordered with this probability.
# Below 1, an axis that has that length only by accident does not block every swap.
_REORDER_PROBABILITY = 0.75


def add_label_swaps(draft: Draft, target: Target) -> None:
    """Swaps for labels that meet continuous variables with an entry for each state."""
    graph = draft.graph
    for name in (name for name in draft.names if graph.variables[name].discrete):
        facts = discrete_facts(graph, name)
        if facts.states is None or not 1 < len(facts.states) < facts.size:
            continue
        met = frozenset().union(*(node.depends for node in facts.logs))
        variables = {n: graph.variables[n] for n in draft.names if n in met}
        if others := tuple(n for n, v in variables.items() if not v.discrete and len(facts.states) in v.shape):
            swaps = LabelSwaps(name, others, facts.states)
            draft.add(Block((name, *others), swaps, swaps.description, swaps.reason))


@dataclasses.dataclass(frozen=True, eq=False)
class LabelSwaps(VectorizedKernel):
    """Metropolis on the joint density. A swap undoes itself, so it is valid even if the axes are guessed wrongly.

    It stops with the adaptation, so that modes of like mass are reported and not blended.
    """

    name: str
    others: tuple[str, ...]
    states: range

    description = "label swaps, during warm-up only"
    reason = "components that start in an unlikely order cannot pass each other one step at a time"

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
    axes = [axis for axis, length in enumerate(value.shape[:-1]) if length == len(order)]
    for axis, uniform in zip(axes, variates.uniform(key, (len(axes),)), strict=True):
        value = jnp.where((uniform < _REORDER_PROBABILITY) | (len(axes) == 1), jnp.take(value, order, axis), value)
    return value


class _UntilFrozen(Adaptation):
    def init(self, target: Target, state: Any, num_chains: int) -> Array:
        return jnp.ones((), bool)

    def update(self, tuning: Array, states: Any, info: Info, progress: Array) -> tuple[Array, Array]:
        return tuning, jnp.zeros(())

    def retune(self, tuning: Array, statistics: Any, last: Array) -> Array:
        return jnp.logical_not(last)
