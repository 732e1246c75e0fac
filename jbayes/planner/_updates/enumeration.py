"""Gibbs draws of a discrete variable, by enumerating its states."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp

from jbayes._core import variates
from jbayes._core.categorical import pick
from jbayes._core.failures import defined
from jbayes.mcmc import Info, Schedule, Targets
from jbayes.models import Target, Values
from jbayes.planner._analysis.discrete import discrete_facts
from jbayes.planner._analysis.nodes import Point
from jbayes.planner._updates.base import ExactDraw, each_chain
from jbayes.planner._updates.draft import Draft
from jbayes.planner._updates.potentials import DiscreteUpdate, Potentials, at_states, floored

if TYPE_CHECKING:
    from jaxtyping import Array, Float


@dataclasses.dataclass(frozen=True, eq=False)
class Enumeration(DiscreteUpdate, ExactDraw):
    """An exact draw of all entries at once, each from its own weights."""

    potentials: Potentials

    description = "enumeration"

    @classmethod
    def derive(cls, draft: Draft, name: str) -> Self:
        facts = discrete_facts(draft.graph, name)
        return cls(facts, Potentials(facts.locality, facts.logs, facts.few_states))

    @property
    def reason(self) -> str:
        return f"it has {len(self.potentials.states):,} states, and {self.facts.dependence}"

    def step_all(self, key: Array, targets: Targets, states: Values, tuning: None) -> tuple[Values, Info]:
        old, logs = states[self.name], each_chain(self.potentials, targets, states)
        chosen, possible = pick(variates.uniform(key, logs.shape[1:]), defined(logs))
        new = jnp.where(possible.reshape(old.shape), chosen.reshape(old.shape) + self.potentials.states.start, old)
        return {self.name: new.astype(old.dtype)}, Info()

    def log_ratio(self, point: Point, values: Values) -> Array:
        logs, states = self.potentials(point), self.potentials.states
        new, old = (at_states(logs, states, jnp.ravel(given[self.name])) for given in (values, point.inputs))
        return jnp.sum(new - old)

    def schedule(self, target: Target) -> Schedule:
        return Schedule(num_warmup=200, work=self.potentials.work)

    def typical(self, point: Point) -> Values:
        best = jnp.argmax(floored(self.potentials(point)), axis=0)
        return {self.name: self.potentials.states.start + best.reshape(self.facts.shape)}

    def excess(self, point: Point) -> Array:
        logs = floored(self.potentials(point))
        chosen = point.inputs[self.name].ravel() == np.array(self.potentials.states)[:, None]
        return jnp.sum(logsumexp(logs, axis=0) - jnp.where(chosen, logs, 0).sum(0))


@dataclasses.dataclass(frozen=True, eq=False)
class SingleSiteEnumeration(DiscreteUpdate):
    """An exact draw of each entry in turn, from the terms that touch the variable.

    It knows the weight of the present state, and selects among 30 columns five times as fast as ``mcmc.enumeration``.
    """

    description = "enumeration, entry by entry"

    @property
    def reason(self) -> str:
        return f"it has {len(self.facts.few_states):,} states, but {self.facts.dependence}"

    def _log(self, point: Point) -> Float[Array, ""]:
        return defined(self._log_density(point))

    def step_all(self, key: Array, targets: Targets, states: Values, tuning: None) -> tuple[Values, Info]:
        old, lowest, count = states[self.name], self.facts.few_states.start, len(self.facts.few_states)
        flat = old.reshape(-1, old.shape[-1])
        uniforms = variates.uniform(key, flat.shape)

        def log_at(entries: Array) -> Array:
            return each_chain(self._log, targets, {self.name: entries.reshape(old.shape)})

        def visit(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            entries, log = carry
            # States are counted round from the present one, whose weight is known.
            values = lowest + (entries[index] - lowest + jnp.arange(count, dtype=flat.dtype)[:, None]) % count
            others = lax.map(lambda value: log_at(entries.at[index].set(value)), values[1:])
            logs = jnp.concatenate([log[None], others])
            chosen = pick(uniforms[index], logs)[0][None]
            value, log = (jnp.take_along_axis(array, chosen, 0)[0] for array in (values, logs))
            return entries.at[index].set(value), log

        return {self.name: lax.fori_loop(0, len(flat), visit, (flat, log_at(flat)))[0].reshape(old.shape)}, Info()

    def log_ratio(self, point: Point, values: Values) -> Array:
        return self._log(point.replace(values)) - self._log(point)

    def schedule(self, target: Target) -> Schedule:
        return Schedule(num_warmup=300, work=self.facts.largest)
