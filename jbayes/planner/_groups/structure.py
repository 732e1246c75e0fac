"""Proving that a log density is a sum over groups, given its hyperparameters."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to

from jbayes.models import Values
from jbayes.planner._analysis.graph import Graph
from jbayes.planner._analysis.locality import Reaches
from jbayes.planner._analysis.nodes import Node, Point, Unproved, ancestry
from jbayes.planner._fields.structure import require_hyperparameters

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

# What is learned for each group grows as the square of its numbers, times the hyperparameters'.
_MOST_IN_A_GROUP, _MOST_HYPERPARAMETERS = 8, 24


@dataclasses.dataclass(frozen=True, eq=False)
class Groups:
    """Each variable in ``axes`` has the ``count`` groups along that axis. The log density is the sum of all entries of
    the ``summands``, and no such entry depends on two groups.
    """

    graph: Graph
    count: int
    axes: Mapping[str, int]
    hyperparameters: tuple[str, ...]
    summands: tuple[Node, ...]
    reaches: Reaches

    @property
    def size(self) -> int:
        """The numbers in one group."""
        return self.graph.dimension(self.axes) // self.count

    def owners(self, point: Point) -> list[Int[Array, "..."] | None]:
        """The group of each entry of each summand: -1 for none, and None where no entry has any."""
        numbers = (self.reaches[node].high for node in self.summands)
        return [self.reaches.entries(own, point) if np.any(own >= 0) else None for own in numbers]

    def unconstrain(self, values: Values) -> Float[Array, "size group"]:
        rows = (jnp.moveaxis(self._bijection(name).inv(values[name]), axis, -1) for name, axis in self.axes.items())
        return jnp.concatenate([row.reshape(-1, self.count) for row in rows])

    def constrain(self, position: Float[Array, "size group"]) -> tuple[dict[str, Array], Float[Array, " group"]]:
        """The variables' values, and each group's log Jacobian."""
        values, log_jacobian, variables = {}, jnp.zeros(self.count), self.graph.variables
        ends = np.cumsum([variables[name].size // self.count for name in self.axes])
        for (name, axis), rows in zip(self.axes.items(), jnp.split(position, ends[:-1]), strict=True):
            shape, bijection = variables[name].shape, self._bijection(name)
            free = jnp.moveaxis(rows.reshape(*shape[:axis], *shape[axis + 1 :], self.count), -1, axis)
            values[name] = bijection(free)
            logs = jnp.broadcast_to(bijection.log_abs_det_jacobian(free, values[name]), shape)
            log_jacobian += jnp.moveaxis(logs, axis, -1).reshape(-1, self.count).sum(0)
        return values, log_jacobian

    def _bijection(self, name: str) -> Any:
        return biject_to(self.graph.variables[name].support)


def _maps_entrywise(graph: Graph, name: str) -> bool:
    variable = graph.variables[name]
    plain = variable.support is not None and variable.unconstrained_size == variable.size and not variable.circular
    return plain and variable.support.event_dim == 0


def _summands(term: str, node: Node, reaches: Reaches) -> Iterator[Node]:
    """A term may add up its groups itself, as one does under ``to_event``."""
    if reaches[node].is_single:
        yield node
    elif node.op in ("reduce_sum", "add") and all(operand.size >= node.size for operand in node.inputs):
        for operand in node.inputs:
            yield from _summands(term, operand, reaches)
    else:
        raise Unproved(f"an entry of {term} may depend on several")


def _numbered(graph: Graph, axes: Mapping[str, int], count: int) -> dict[Node, np.ndarray]:
    """The group of each entry of the variables."""
    numbered = {}
    for node in ancestry((term.log_prob for term in graph.terms.values()), lambda node: node.depends):
        if node.op == "input" and node.source in axes:
            others = [axis for axis in range(len(node.shape)) if axis != axes[node.source]]
            numbered[node] = np.broadcast_to(np.expand_dims(np.arange(count, dtype=np.int32), others), node.shape)
    return numbered


def most_groups(graph: Graph) -> int:
    """The longest axis of any variable that could hold groups."""
    return max(
        (n for name in graph.latent if _maps_entrywise(graph, name) for n in graph.variables[name].shape), default=0
    )


@functools.lru_cache(maxsize=256)
def groups_of(graph: Graph) -> Groups:
    """The groups along the longest axis, with every variable that has such an axis."""
    count, shapes = most_groups(graph), {name: graph.variables[name].shape for name in graph.latent}
    axes = {n: shape.index(count) for n, shape in shapes.items() if count in shape and _maps_entrywise(graph, n)}
    rest = tuple(name for name in graph.latent if name not in axes)
    if (size := graph.dimension(axes) // count) > _MOST_IN_A_GROUP:
        raise Unproved(f"each has {size:,} numbers, and the most is {_MOST_IN_A_GROUP}")
    require_hyperparameters(graph, rest, _MOST_HYPERPARAMETERS)
    reaches = Reaches(axes, _numbered(graph, axes, count), count)
    summands = itertools.chain(*(_summands(name, term.log_prob, reaches) for name, term in graph.terms.items()))
    return Groups(graph, count, axes, rest, tuple(summands), reaches)
