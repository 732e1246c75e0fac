"""Metropolis updates for whole numbers that are too many to enumerate."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jax import lax

from jbayes._core import variates
from jbayes.mcmc import Adaptation, Info, Schedule, State, StepAdaptation, Targets, metropolis
from jbayes.models import Target, Values
from jbayes.planner._analysis.locality import Locality
from jbayes.planner._analysis.nodes import Node, Point
from jbayes.planner._updates.base import Update, each_chain
from jbayes.planner._updates.potentials import add_logs, sum_by_entry

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

# About as many steps of a tuned walk give one independent draw.
_STEPS = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Walk(Update):
    """A random walk of all entries at once, each accepted on its own. No entry of a term may depend on two."""

    locality: Locality
    terms: tuple[Node, ...]

    def init(self, target: Target, values: Values) -> State:
        entries = jnp.ravel(values[self.locality.name]).astype(int)
        return State(entries, jnp.zeros(()), jnp.zeros(len(entries)))

    def values(self, target: Target, state: State) -> Values:
        return {self.locality.name: state.entries.reshape(self.locality.source.shape)}

    def _logs(self, point: Point) -> Float[Array, " part"]:
        """The log density, in parts that are accepted apart."""
        return add_logs(sum_by_entry(self.locality, term, point[term].astype(float), point) for term in self.terms)

    def _logs_at(self, targets: Targets, entries: Int[Array, "size chain"]) -> Float[Array, "part chain"]:
        return each_chain(self._logs, targets, {self.locality.name: entries.reshape(*self.locality.source.shape, -1)})

    def step_all(self, key: Array, targets: Targets, states: State, tuning: Array) -> tuple[State, Info]:
        def visit(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            (entries, logs, accepted, undefined), keys = carry, variates.split(variates.fold_in(key, index))
            proposed = entries + _jumps(keys[0], tuning, entries.shape)
            new = self._logs_at(targets, proposed)
            (entries, logs), info = metropolis(keys[1], (entries, logs), (proposed, new), new - logs)
            return entries, logs, accepted + info.accepted / _STEPS, undefined + info.undefined.sum(0)

        start = states.entries, self._logs_at(targets, states.entries), 0 * states.accepted, 0 * states.entries[0]
        entries, _, accepted, undefined = lax.fori_loop(0, _STEPS, visit, start)
        return states._replace(entries=entries, accepted=accepted), Info(accepted.mean(0), undefined)

    def log_ratio(self, point: Point, values: Values) -> Array:
        return jnp.sum(self._logs(point.replace(values)) - self._logs(point))

    @property
    def adaptation(self) -> Adaptation:
        return StepAdaptation()

    def schedule(self, target: Target) -> Schedule:
        return Schedule(num_warmup=300, work=max(self.locality.source.size, *(term.size for term in self.terms)))


@dataclasses.dataclass(frozen=True, eq=False)
class WalkInTurn(Walk):
    """A random walk of one entry at a time. With ``fixed_sum``, another entry of the last axis makes up for it."""

    fixed_sum: bool

    def _logs(self, point: Point) -> Float[Array, ""]:
        return add_logs(point[term].sum().astype(float) for term in self.terms)

    def step_all(self, key: Array, targets: Targets, states: State, tuning: Array) -> tuple[State, Info]:
        jump_key, partner_key, accept_key = variates.split(key, 3)
        shape, row = states.entries.shape, (self.locality.source.shape or (1,))[-1]
        jumps = _jumps(jump_key, tuning, shape)
        shifts = 1 + (variates.uniform(partner_key, shape) * (row - 1)).astype(int)

        def visit(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            entries, logs, accepted, undefined = carry
            proposed = entries.at[index].add(jumps[index])
            if self.fixed_sum:
                partner = index - index % row + (index + shifts[index]) % row
                proposed -= jnp.where(jnp.arange(len(entries))[:, None] == partner, jumps[index], 0)
            new = self._logs_at(targets, proposed)
            (entries, logs), info = metropolis(
                variates.fold_in(accept_key, index), (entries, logs), (proposed, new), new - logs
            )
            return entries, logs, accepted.at[index].set(info.accepted), undefined + info.undefined

        start = states.entries, self._logs_at(targets, states.entries), states.accepted, 0 * states.entries[0]
        entries, _, accepted, undefined = lax.fori_loop(0, shape[0], visit, start)
        return states._replace(entries=entries, accepted=accepted), Info(accepted.mean(0), undefined)

    def schedule(self, target: Target) -> Schedule:
        return super().schedule(target)._replace(num_warmup=500, thin=2)


def _jumps(key: Array, log_mean: Array, shape: tuple[int, ...]) -> Array:
    """Geometric numbers from 1 up, with either sign."""
    sign, uniform = variates.uniform(key, (2, *shape))
    return jnp.where(sign < 0.5, -1, 1) * (1 + (-jnp.exp(log_mean) * jnp.log(uniform)).astype(int))
