"""The terms that touch a discrete variable, as a log weight for each state of each entry."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Self

import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._core.categorical import FEW_STATES, over_states
from jbayes._core.failures import defined
from jbayes.planner._analysis.broadcasts import Folded, unfold
from jbayes.planner._analysis.discrete import Discrete, discrete_facts
from jbayes.planner._analysis.indexing import Owners
from jbayes.planner._analysis.locality import Locality
from jbayes.planner._analysis.nodes import Node, Point, ancestry
from jbayes.planner._updates.base import Update
from jbayes.planner._updates.draft import Draft

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

# States are tried in batches of about this many numbers for each chain.
_BATCH = 2**16


@dataclasses.dataclass(frozen=True, eq=False)
class DiscreteUpdate(Update):
    """An update of one discrete variable."""

    facts: Discrete

    @classmethod
    def derive(cls, draft: Draft, name: str) -> Self:
        return cls(discrete_facts(draft.graph, name))

    @property
    def name(self) -> str:
        return self.facts.name

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,)

    def _log_density(self, point: Point) -> Float[Array, ""]:
        """Of the terms that touch the variable."""
        return add_logs(point[term].sum().astype(float) for term in self.facts.logs)


def add_logs(parts: Iterable[Array]) -> Array:
    """A sum in which a value outside its support gives -∞, even where it makes later terms NaN."""
    return functools.reduce(lambda total, part: jnp.where(total == -jnp.inf, total, total + part), parts)


def floored(logs: Array) -> Array:
    """Log weights whose sums have a derivative even where a state is impossible."""
    return jnp.maximum(defined(logs), -(jnp.finfo(logs.dtype).max ** 0.25))


def at_states(logs: Float[Array, "state ..."], states: range, values: Int[Array, "..."]) -> Float[Array, "..."]:
    """Each entry's log weight at its value."""
    offsets = values - states.start
    found = jnp.take_along_axis(logs, offsets[None], 0, mode="clip")[0]
    return jnp.where((offsets >= 0) & (offsets < len(states)), found, -jnp.inf)


def sum_by_entry(locality: Locality, node: Node, array: Array, point: Point) -> Float[Array, " size"]:
    """For each entry of the source, the sum of ``array`` over the entries of ``node`` that depend on it."""
    numbers, size = locality[node].high, locality.source.size
    for axis in reversed(range(numbers.ndim)):
        if numbers.shape[axis] and np.all(numbers == numbers.take([0], axis)):
            numbers, array = numbers.take(0, axis), over_states(jnp.add, jnp.moveaxis(array, axis, 0))
    numbers, array = numbers.ravel(), array.ravel()
    if numbers.max(initial=-1) >= size:
        return Owners(locality.entries(numbers, point), size).sum(array)
    # A scatter would double the time that a mixture's labels take.
    if len(numbers) and numbers[0] >= 0 and np.all(np.diff(numbers) == 1):
        return jnp.pad(array, (int(numbers[0]), size - 1 - int(numbers[-1])))
    if np.array_equal(np.sort(numbers), np.arange(size)):
        return array[np.argsort(numbers)]
    return Owners(jnp.asarray(numbers), size).sum(array)


class Potentials:
    """The log weights from terms whose entries each depend on at most one entry of the source."""

    def __init__(self, locality: Locality, terms: Sequence[Node], states: range) -> None:
        self.locality, self.states = locality, states
        alike = tuple(np.zeros(length, int) for length in locality.source.shape)
        switches = [_switch(locality, term) if len(states) > FEW_STATES else None for term in terms]
        self._parts = [
            (Folded(switch.locality.source if switch else term, locality.source, alike), switch)
            for term, switch in zip(terms, switches, strict=True)
        ]
        each = max([locality.source.size, *(max(folded.work, folded.root.size) for folded, _ in self._parts)])
        self._batch = int(np.clip(_BATCH // each, 1, len(states)))
        self.work = max(self._batch * each, len(states) * locality.source.size)

    def __call__(self, point: Point) -> Float[Array, "state size"]:
        source, states = self.locality.source, jnp.arange(self.states.start, self.states.stop)
        sides = [switch(point) if switch else None for _, switch in self._parts]

        def at(state: Array) -> Array:
            parts = [jnp.zeros(source.size)]
            for (folded, _), side in zip(self._parts, sides, strict=True):
                array = unfold(folded(point, state.reshape([1] * len(source.shape))), folded.places)
                if side is not None:
                    array = jnp.where(array, side[1].reshape(array.shape), side[0].reshape(array.shape))
                parts.append(sum_by_entry(self.locality, folded.root, array.astype(float), point))
            return add_logs(parts[1:] or parts)

        return lax.map(at, states, batch_size=self._batch if self._batch < len(states) else 0)


def _switch(locality: Locality, term: Node) -> Potentials | None:
    """The weights of a term in a comparison, such as ``t < change``, that alone carries the variable to it.

    Each row of the term then has two values to compute, however many states the variable has. That draws a change
    point among 200 rows twice as fast.
    """
    name = locality.name
    for node in ancestry([term], lambda node: name in node.depends):
        if node.dtype == bool and node.size > locality.source.size and locality[node].is_single:
            before = ancestry([term], lambda other, node=node: name in other.depends and other is not node)  # type: ignore[misc]
            if locality.source not in before and (inner := Locality(name, node))[term].is_single:
                return Potentials(inner, [term], range(2))
    return None
