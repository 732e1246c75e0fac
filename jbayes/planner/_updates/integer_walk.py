"""Metropolis updates for whole numbers that are too many to enumerate."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, ClassVar

import jax.numpy as jnp
from jax import lax

from jbayes._core import variates
from jbayes.mcmc import (
    Adaptation,
    Info,
    IntegerWalkAdaptation,
    IntegerWalkState,
    Schedule,
    Targets,
    geometric_steps,
    metropolis,
    walk_in_turn,
)
from jbayes.models import Target, Values
from jbayes.planner._analysis.nodes import Point
from jbayes.planner._updates.base import each_chain
from jbayes.planner._updates.potentials import DiscreteUpdate, add_logs, sum_by_entry

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

# About as many steps of a tuned walk give one independent draw.
_STEPS = 4


@dataclasses.dataclass(frozen=True, eq=False)
class IntegerWalk(DiscreteUpdate):
    """A random walk of all entries at once, each accepted on its own. No entry of a term may depend on two."""

    description = "integer walk"

    @property
    def reason(self) -> str:
        if (states := self.facts.states) is None:
            return f"it has no fixed, finite set of values, and {self.facts.dependence}"
        return f"{len(states):,} states are too many to try, and {self.facts.dependence}"

    def init(self, target: Target, values: Values) -> IntegerWalkState:
        entries = jnp.ravel(values[self.name]).astype(int)
        return IntegerWalkState(entries, jnp.zeros(()), jnp.zeros(len(entries)))

    def values(self, target: Target, state: IntegerWalkState) -> Values:
        return {self.name: state.entries.reshape(self.facts.shape)}

    def _logs(self, point: Point) -> Float[Array, " part"]:
        """The log density, in parts that are accepted apart."""
        locality = self.facts.locality
        return add_logs(sum_by_entry(locality, term, point[term].astype(float), point) for term in self.facts.logs)

    def _logs_at(self, targets: Targets, entries: Int[Array, "size chain"]) -> Float[Array, "part chain"]:
        return each_chain(self._logs, targets, {self.name: entries.reshape(*self.facts.shape, -1)})

    def step_all(
        self, key: Array, targets: Targets, states: IntegerWalkState, tuning: Array
    ) -> tuple[IntegerWalkState, Info]:
        def visit(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            (entries, logs, accepted, undefined), keys = carry, variates.split(variates.fold_in(key, index))
            proposed = entries + geometric_steps(keys[0], tuning, entries.shape)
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
        return IntegerWalkAdaptation()

    def schedule(self, target: Target) -> Schedule:
        return Schedule(num_warmup=300, work=self.facts.largest)


@dataclasses.dataclass(frozen=True, eq=False)
class SingleSiteWalk(IntegerWalk):
    """A random walk of one entry at a time."""

    description = "integer walk, entry by entry"
    fixed_sum: ClassVar[bool] = False

    def _logs(self, point: Point) -> Float[Array, ""]:
        return self._log_density(point)

    def step_all(
        self, key: Array, targets: Targets, states: IntegerWalkState, tuning: Array
    ) -> tuple[IntegerWalkState, Info]:
        log_density = functools.partial(self._logs_at, targets)
        row = (self.facts.shape or (1,))[-1] if self.fixed_sum else None
        moved, info = walk_in_turn(
            key, log_density, states._replace(log_density=log_density(states.entries)), tuning, row
        )
        return moved._replace(log_density=states.log_density), info

    def schedule(self, target: Target) -> Schedule:
        return super().schedule(target)._replace(num_warmup=500, thin=2)


@dataclasses.dataclass(frozen=True, eq=False)
class PairedWalk(SingleSiteWalk):
    """Another entry of the last axis makes up for each move."""

    description, reason = "integer walk in pairs", "its counts have a fixed sum"
    fixed_sum = True
