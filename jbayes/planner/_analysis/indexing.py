"""Following a variable's entries through operations that only move them about."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax

from jbayes.planner._analysis.nodes import Node, Point, propagate

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

_RESHAPES = frozenset(["reshape", "squeeze", "broadcast_in_dim", "convert_element_type"])
_REARRANGE = _RESHAPES | {"transpose", "rev", "slice", "tile", "split", "unstack", "gather", "dynamic_slice"}
# Up to this many entries, comparing each row with every entry is twice as fast as a scatter.
_FEW = 4


def moved(node: Node) -> range | None:
    """If each entry of a node is a copy of an operand's, the positions of those operands. The rest are indices."""
    if node.op == "convert_element_type":
        old, new = node.inputs[0].dtype, node.dtype
        return range(1) if old.kind == new.kind == "f" and new.itemsize >= old.itemsize else None
    if node.op in _REARRANGE:
        return range(1)
    if node.op in ("concatenate", "stack", "select_n"):
        return range(node.op == "select_n", len(node.inputs))
    if node.op in ("pad", "dynamic_update_slice"):
        return range(2)
    return range(0, 3, 2) if node.op == "scatter" and node.params["unique_indices"] else None


def is_copy(node: Node) -> bool:
    """Whether every entry comes from the first operand. A gather may fill in for an index that is out of range."""
    fills = node.op == "gather" and node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    return node.op in _REARRANGE and moved(node) is not None and not fills


def bind_moved(node: Node, operands: list[Any]) -> Array:
    """The move applied to arrays of another meaning, in which 0 stands for what is filled in."""
    if node.op == "convert_element_type" and operands[0].dtype.kind != "f":
        return operands[0]
    return node.bind(*operands, **({"fill_value": 0} if node.op == "gather" else {}))


def spread_scalar(node: Node) -> Node | None:
    """The node of one entry that fills this one, if there is any."""
    while node.size != 1 and is_copy(node):
        node = node.inputs[0]
    return node if node.size == 1 else None


# A route names the way by which each entry of a node came from at most one entry of a variable. Equal routes mean the
# same entry, whatever the data.
Route = Hashable
EVERYWHERE: Route = "the one entry, everywhere"


def in_order(node: Node) -> Route:
    """The route of a variable's entries that lie in this node once each, in their own order."""
    return EVERYWHERE if node.size == 1 else ("in order", node.shape)


def is_in_order(node: Node, route: Route) -> bool:
    return route == in_order(node)


def moved_route(node: Node, routes: Mapping[Node, Route]) -> Route:
    """The route of a move, from those of the operands that depend on the variable."""
    first = node.inputs[0]
    if is_copy(node) and routes.get(first) == EVERYWHERE:
        return EVERYWHERE
    transposes = node.op == "reshape" and node.params["dimensions"] is not None
    if node.op in _RESHAPES and node.size == first.size and not transposes and is_in_order(first, routes[first]):
        return in_order(node)
    data = moved(node) or ()
    operands = tuple((x.shape, routes.get(x)) if k in data else x for k, x in enumerate(node.inputs))
    return node.op, tuple(sorted(node.params.items())), node.output, operands


@dataclasses.dataclass(frozen=True)
class Owners:
    """For each entry of a flattened node, which of a variable's ``size`` entries it came from, or -1 for none.

    ``index`` is None where that needs no saying: the entries are in order, or the variable has just one.
    """

    index: Int[Array, " n"] | None
    size: int

    def sum(self, rows: Float[Array, "n ..."]) -> Float[Array, "size ..."]:
        """The sum of each entry's rows."""
        if self.index is None:
            return rows.sum(0, keepdims=True) if self.size == 1 else rows
        if self.size <= _FEW:
            index = self.index.reshape(-1, *[1] * (rows.ndim - 1))
            return jnp.stack([jnp.where(index == k, rows, 0).sum(0) for k in range(self.size)])
        return jax.ops.segment_sum(rows, self.index, self.size)

    def take(self, entries: Float[Array, "size ..."]) -> Float[Array, "#n ..."]:
        """Each row's entry, or any entry for a row that has none."""
        return entries if self.index is None else entries[self.index]


def owners(root: Node, route: Route, name: str, size: int, point: Point) -> Owners:
    """The owners of a node with a proved route from a variable."""
    if route == EVERYWHERE or is_in_order(root, route):
        return Owners(None, size)
    numbers = jnp.arange(1, size + 1, dtype=jnp.int32)
    return Owners(push_forward(root, name, numbers, point, moved) - 1, size)


def push_forward(
    root: Node, name: str, array: Array, point: Point, through: Callable[[Node], Collection[int] | None]
) -> Array:
    """``array`` in a variable's place, taken to ``root`` and flattened.

    ``through(node)`` gives the operands that it passes through, of which those free of the variable count as 0. Where
    that is None, the node's operation is left out.
    """

    def rule(node: Node, found: dict[Node, Array]) -> Array:
        if node.op == "input":
            return array.reshape(node.shape)
        if (passed := through(node)) is None:
            return jnp.broadcast_to(next(found[x] for x in node.inputs if x in found), node.shape)

        def operand(x: Node) -> Array:
            return found[x] if x in found else jnp.zeros(x.shape, x.dtype if array.dtype.kind == "f" else array.dtype)

        return bind_moved(node, [operand(x) if k in passed else point[x] for k, x in enumerate(node.inputs)])

    return propagate(root, [name], rule)[root].ravel()
