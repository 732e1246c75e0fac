"""Discrete Markov chains, drawn whole by forward filtering and backward sampling (Chib, 1996)."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._core import variates
from jbayes._core.categorical import FEW_STATES, over_states, pick
from jbayes._core.failures import defined
from jbayes.mcmc import Info, Schedule, Targets
from jbayes.models import Target, Values
from jbayes.planner._analysis.broadcasts import Folded
from jbayes.planner._analysis.discrete import MOST_WORK, discrete_facts
from jbayes.planner._analysis.locality import Locality
from jbayes.planner._analysis.nodes import Node, Point, Unproved
from jbayes.planner._updates.base import ExactDraw, each_chain
from jbayes.planner._updates.draft import Draft
from jbayes.planner._updates.potentials import (
    DiscreteUpdate,
    Potentials,
    add_logs,
    at_states,
    floored,
)

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, Int


class Links:
    """The log weights of each pair of states at each link between neighbours. Links that are alike share a table.

    No entry of a term reads two times of one parity, so one run with a state at all even times and another at all odd
    times gives that pair's weight at every link.
    """

    def __init__(self, locality: Locality, terms: Sequence[Node], states: range, axis: int) -> None:
        shape = locality.source.shape
        self.states, self.axis, self.shape = states, axis, shape
        alternating = tuple(np.arange(length) % (2 if k == axis else 1) for k, length in enumerate(shape))
        self._terms = [Folded(term, locality.source, alternating) for term in terms]
        times, series = shape[axis], math.prod(shape) // shape[axis]
        # An entry of a term belongs to the link that ends at the last time that it reads, or else to the first link.
        place = np.argsort(self.by_time(np.arange(times * series).reshape(shape)), axis=None)
        link_of = np.where(place < series, place, place - series)
        links, entries, start = [], [], 1
        for folded in self._terms:
            high, count = locality[folded.root].high, math.prod(folded.shape)
            numbers = np.arange(start, start + count).reshape(folded.shape)[np.ix_(*folded.places)]
            links.append(link_of[high[high >= 0]])
            entries.append(np.asarray(numbers)[high >= 0])
            start += count
        members = _members(np.concatenate(links), np.concatenate(entries), (times - 1) * series)
        odd = np.repeat(np.arange(times - 1) % 2, series)
        kinds, kind_of = np.unique(np.column_stack([odd, members]), axis=0, return_inverse=True)
        self._odd, self._members, self.kinds = kinds[:, 0] == 1, kinds[:, 1:], kind_of.reshape(times - 1, series)
        self.work = len(states) ** 2 * max(self._members.size, *(folded.work for folded in self._terms))

    def by_time(self, array: Any) -> Any:
        """An array of the variable's shape, and any further axes, as (time, series, ...)."""
        rank = len(self.shape)
        order = [self.axis, *(axis for axis in range(array.ndim) if axis != self.axis)]
        return array.transpose(order).reshape(self.shape[self.axis], -1, *array.shape[rank:])

    def from_time(self, array: Int[Array, "time series chain"]) -> Array:
        others = [length for axis, length in enumerate(self.shape) if axis != self.axis]
        return jnp.moveaxis(array.reshape(len(array), *others, -1), 0, self.axis)

    def __call__(self, point: Point) -> Float[Array, "before after kind"]:
        def at(even: Array, odd: Array) -> Array:
            source = jnp.stack([even, odd]).reshape([2 if k == self.axis else 1 for k in range(len(self.shape))])
            entries = jnp.concatenate([jnp.zeros(1), *(folded(point, source).ravel() for folded in self._terms)])
            parts = entries[self._members.T]
            return add_logs(list(parts)) if len(parts) <= FEW_STATES else parts.sum(0)

        states = jnp.arange(self.states.start, self.states.stop)
        tables = jax.vmap(jax.vmap(at, (None, 0)), (0, None))(states, states)
        return jnp.where(self._odd, tables.swapaxes(0, 1), tables)


def _members(groups: np.ndarray, entries: np.ndarray, count: int) -> np.ndarray:
    """A row of entries for each of ``count`` groups, filled up with 0."""
    order = np.argsort(groups, kind="stable")
    groups = groups[order]
    columns = np.arange(len(groups)) - np.searchsorted(groups, groups)
    rows = np.zeros((count, columns.max() + 1), int)
    rows[groups, columns] = entries[order]
    return rows


def _top(logs: Float[Array, "state ..."]) -> Float[Array, "..."]:
    return jnp.maximum(over_states(jnp.maximum, logs), jnp.finfo(logs.dtype).min)


def _log_sum(logs: Float[Array, "state ..."]) -> Float[Array, "..."]:
    top = _top(logs)
    return top + jnp.log(over_states(jnp.add, jnp.exp(logs - top)))


class Trellis(NamedTuple):
    """Paths z with the weight exp(Σₜ own[t, zₜ] + Σₜ tables[kinds[t], zₜ, zₜ₊₁])."""

    own: Float[Array, "time state series chain"]
    tables: Float[Array, "kind before after chain"]
    kinds: np.ndarray

    def _link(self, kind: Array) -> Float[Array, "before after #series chain"]:
        shared = np.all(self.kinds == self.kinds[:, :1])
        return self.tables[kind[0]][:, :, None] if shared else jnp.moveaxis(self.tables[kind], 0, 2)

    def _filter(self) -> tuple[Array, Array]:
        """The forward algorithm: the weights at the last time and at each earlier one, over the largest before them.

        It runs in logs: with zero transitions, a state whose weight would underflow can be the only way on.
        """

        def forward(filtered: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            return _log_sum(filtered[:, None] + self._link(step[0])) + step[1] - _top(filtered), filtered

        return lax.scan(forward, self.own[0], (jnp.asarray(self.kinds), self.own[1:]))

    def log_total(self) -> Array:
        final, filtered = self._filter()
        return _log_sum(final).sum() + _top(filtered.swapaxes(0, 1)).sum()

    def draw(self, key: Array) -> tuple[Int[Array, "time series chain"], Bool[Array, "series chain"]]:
        """Paths, and whether any was possible."""

        def backward(after: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            kind, filtered, uniform = step
            column = jnp.take_along_axis(self._link(kind), after[None, None], 1, mode="clip")[:, 0]
            before = pick(uniform, filtered + column)[0]
            return before, before

        final, filtered = self._filter()
        uniforms = variates.uniform(key, (len(self.own), *self.own.shape[2:]))
        last, possible = pick(uniforms[-1], final)
        earlier = lax.scan(backward, last, (jnp.asarray(self.kinds), filtered, uniforms[:-1]), reverse=True)[1]
        return jnp.concatenate([earlier, last[None]]), possible


@dataclasses.dataclass(frozen=True, eq=False)
class ForwardBackward(DiscreteUpdate, ExactDraw):
    """An exact draw of a Markov chain's whole path, or of a batch of independent ones."""

    potentials: Potentials
    links: Links

    description = "forward filtering, backward sampling"

    @classmethod
    def derive(cls, draft: Draft, name: str) -> Self:
        facts = discrete_facts(draft.graph, name)
        if (axis := facts.time_axis(facts.joining)) is None:
            raise Unproved(f"the entries of {name} form no Markov chain")
        states, pairs = facts.few_states, [term.log_prob for term in facts.joining]
        if (links := Links(facts.locality, pairs, states, axis)).work > MOST_WORK * len(states):
            raise Unproved(f"{name} has too many pairs of states")
        return cls(facts, Potentials(facts.locality, [n for n in facts.logs if n not in pairs], states), links)

    @property
    def reason(self) -> str:
        along = f" along axis {self.links.axis}" if len(self.facts.shape) > 1 else ""
        return f"it has {len(self.links.states):,} states, and forms a Markov chain{along}"

    def _weights(self, point: Point) -> tuple[Float[Array, "time state series"], Float[Array, "kind before after"]]:
        own = self.potentials(point).T.reshape(*self.links.shape, -1)
        return self.links.by_time(own).swapaxes(1, 2), jnp.moveaxis(self.links(point), 2, 0)

    def step_all(self, key: Array, targets: Targets, states: Values, tuning: None) -> tuple[Values, Info]:
        old, (own, tables) = states[self.name], each_chain(self._weights, targets, states)
        paths, possible = Trellis(defined(own), defined(tables), self.links.kinds).draw(key)
        new = jnp.where(possible, paths + self.links.states.start, self.links.by_time(old)).astype(old.dtype)
        return {self.name: self.links.from_time(new)}, Info(undefined=jnp.sum(~possible, 0))

    def _log_weight(self, own: Array, tables: Array, values: Values) -> Array:
        states, path = self.links.states, self.links.by_time(jnp.asarray(values[self.name]))
        joined = tables[self.links.kinds, path[:-1] - states.start, path[1:] - states.start]
        return add_logs([at_states(own.swapaxes(0, 1), states, path).sum(), joined.sum()])

    def log_ratio(self, point: Point, values: Values) -> Array:
        weights = self._weights(point)
        return self._log_weight(*weights, values) - self._log_weight(*weights, point.inputs)

    def schedule(self, target: Target) -> Schedule:
        return Schedule(num_warmup=200, work=max(self.potentials.work, self.links.work))

    def typical(self, point: Point) -> Values:
        own, tables = (defined(logs)[..., None] for logs in self._weights(point))
        paths = Trellis(own, tables, self.links.kinds).draw(jax.random.key(0))[0]
        return {self.name: self.links.from_time(paths + self.links.states.start)[..., 0]}

    def excess(self, point: Point) -> Array:
        own, tables = map(floored, self._weights(point))
        log_total = Trellis(own[..., None], tables[..., None], self.links.kinds).log_total()
        return log_total - self._log_weight(own, tables, point.inputs)
