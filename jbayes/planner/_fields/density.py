"""The model's own log density, with what depends on the data alone computed once, and with like rows merged."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jbayes._core.ragged import distinct_rows, padded
from jbayes._core.records import record, static
from jbayes.models import Values
from jbayes.planner._analysis.axes import ties
from jbayes.planner._analysis.graph import Graph
from jbayes.planner._analysis.nodes import Node, Point, ancestry

if TYPE_CHECKING:
    from jaxtyping import Array

# A term of fewer rows than this is not worth merging, nor is one of which more than this share would be left.
_FEWEST_ROWS, _MOST_LEFT = 256, 0.5


class Rows(NamedTuple):
    """How a term is computed row by row, along its first axis: its ``steps`` in order, from columns of ``data``."""

    steps: tuple[Node, ...]
    data: tuple[Node, ...]


def _by_rows(node: Node) -> list[bool] | None:
    """For each operand, whether its rows are the node's. None unless every row treats the others alike."""
    if node.op == "slice":
        return [True] if node.inputs[0].shape[0] == node.shape[0] else None
    found = []
    for operand, tied in zip(node.inputs, ties(node), strict=True):
        along = [axis for axis, place in enumerate(tied) if place == 0 and operand.shape[axis] > 1]
        if along and (along != [0] or operand.shape[0] != node.shape[0]):
            return None
        found.append(bool(along))
    if node.op == "gather" and found[0] and 0 not in node.params["dimension_numbers"].operand_batching_dims:
        return None
    return found if any(found) or node.op == "broadcast_in_dim" else None


@functools.lru_cache(maxsize=1024)
def _rows_of(root: Node) -> Rows | None:
    if not root.depends or not root.shape or root.shape[0] < _FEWEST_ROWS:
        return None
    found, pending = set(), [root]
    while pending:
        node = pending.pop()
        is_new = node not in found
        found.add(node)
        if is_new and node.depends:
            if (own := _by_rows(node)) is None:
                return None
            pending += [operand for operand, by_rows in zip(node.inputs, own, strict=True) if by_rows]
    nodes = sorted(found, key=lambda node: node.number)
    return Rows(tuple(node for node in nodes if node.depends), tuple(node for node in nodes if not node.depends))


def _on_rows(rows: Rows, point: Point, columns: list[Any], count: int) -> Array:
    found = dict(zip(rows.data, columns, strict=True))
    for node in rows.steps:
        given = [found[x] if own else point[x] for x, own in zip(node.inputs, _by_rows(node) or (), strict=True)]
        name = {"broadcast_in_dim": "shape", "reshape": "new_sizes", "slice": "limit_indices"}.get(node.op)
        found[node] = node.bind(*given, **({name: (count, *node.params[name][1:])} if name else {}))
    return found[rows.steps[-1]]


@functools.lru_cache(maxsize=256)
def data_nodes(graph: Graph) -> tuple[Node, ...]:
    """The last nodes that depend on the data alone, unless they are plain numbers."""
    roots = [term.log_prob for term in graph.terms.values()]
    read = [*roots, *(operand for node in ancestry(roots, lambda node: node.depends) for operand in node.inputs)]
    rows = {column for root in roots if (own := _rows_of(root)) for column in own.data}

    def is_data(node: Node) -> bool:
        return node in rows or any(
            x.op == "input" or (x.op == "constant" and x.size > 1) for x in ancestry([node], bool)
        )

    return tuple(node for node in dict.fromkeys(read) if not node.depends and is_data(node))


@functools.lru_cache(maxsize=256)
def varying_nodes(graph: Graph) -> tuple[Node, ...]:
    """The data that differ within a batch, and the last nodes that depend on those and on no latent variable."""
    roots = [term.log_prob for term in graph.terms.values()]
    nodes = ancestry(roots, lambda node: node.depends)
    read = {*roots, *(x for node in nodes if not node.depends.isdisjoint(graph.latent) for x in node.inputs)}
    return tuple(node for node in nodes if node.depends.isdisjoint(graph.latent) and (node in read or not node.inputs))


@record
class Density:
    """``data`` holds the :func:`data_nodes`. ``merged`` has the columns and the counts of a term's distinct rows.

    The ``dropped`` terms do not count. A data set of a batch has its ``own`` values of the :func:`varying_nodes`.
    """

    data: list[Any]
    merged: dict[str, tuple[list[Any], Any]]
    graph: Graph = static()
    dropped: frozenset[str] = static(default=frozenset())
    own: tuple[Any, ...] = ()

    @classmethod
    def of(cls, graph: Graph, data: list[np.ndarray]) -> Density:
        known, merged = dict(zip(data_nodes(graph), data, strict=True)), {}
        for name, term in graph.terms.items():
            if rows := _rows_of(term.log_prob):
                count, columns = term.log_prob.shape[0], [known[node] for node in rows.data]
                first, kinds = distinct_rows(
                    np.zeros(count, int), *(x for c in columns for x in c.reshape(count, -1).T)
                )
                if len(first) <= _MOST_LEFT * count:
                    merged[name] = [column[padded(first)] for column in columns], padded(1.0 * np.bincount(kinds))
        return cls(data, merged, graph)

    @property
    def work(self) -> int:
        """The entries of all terms, once merged."""
        terms = self.graph.terms.items()
        return sum(len(self.merged[name][1]) if name in self.merged else term.entries.size for name, term in terms)

    def point(self, values: Values, fixed: Mapping[Node, Any] | None = None) -> Point:
        known = zip((*data_nodes(self.graph), *varying_nodes(self.graph)), (*self.data, *self.own), strict=True)
        return Point(values, {**dict(known), **(fixed or {})})

    def __call__(self, values: Values) -> Array:
        """The joint log density of the data and of these latent values."""
        point, total = self.point(values), jnp.zeros(())
        for name, term in self.graph.terms.items():
            if name in self.dropped:
                continue
            if name in self.merged and (rows := _rows_of(term.log_prob)):
                columns, counts = self.merged[name]
                total += jnp.sum(counts * _on_rows(rows, point, columns, len(counts)).T)
            else:
                total += point[term.log_prob].sum()
        return total
