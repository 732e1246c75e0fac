"""Proving which entries of an array each entry of a later node can depend on, for any data of the same shape."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._core.inputs import is_tracer
from jbayes.planner._analysis.axes import ENTRYWISE, Ties, ties
from jbayes.planner._analysis.indexing import bind_moved, moved
from jbayes.planner._analysis.nodes import Node, Point, ancestry

if TYPE_CHECKING:
    from jaxtyping import Array, Int

_BEYOND = np.iinfo(np.int32).max
# Moves that their ties describe in full, if they have any.
_TIED_MOVES = ENTRYWISE | {"broadcast_in_dim", "transpose", "squeeze"}


class Reach(NamedTuple):
    """For each entry of a node, the lowest and highest of the at most two source entries that it can depend on.

    One that depends on none has ``high == -1``, and one that may depend on more than two has ``low == -1``.
    """

    low: np.ndarray
    high: np.ndarray

    @property
    def is_single(self) -> bool:
        """Whether no entry depends on more than one."""
        return bool(np.all(self.low >= self.high))

    @property
    def is_wide(self) -> bool:
        """Whether some entry may depend on more than two."""
        return bool(np.any(self.low < 0))

    def map(self, function: Any) -> Reach:
        return Reach(function(self.low), function(self.high))


def _nothing(shape: tuple[int, ...]) -> Reach:
    return Reach(np.broadcast_to(np.int32(_BEYOND), shape), np.broadcast_to(np.int32(-1), shape))


def _merge(reach: Reach, axes: tuple[int, ...]) -> Reach:
    """The union along these axes, which are kept with length 1."""
    if all(reach.low.shape[axis] == 1 for axis in axes):
        return reach
    low, high = reach.low.min(axes, keepdims=True, initial=_BEYOND), reach.high.max(axes, keepdims=True, initial=-1)
    third = np.any([((low < end) & (end < high)).any(axes, keepdims=True) for end in reach], axis=0)
    return Reach(np.where(third, -1, low), np.where(third, _BEYOND, high))


def _union(reaches: Sequence[Reach], shape: tuple[int, ...]) -> Reach:
    if len(reaches) == 1:
        return reaches[0].map(lambda ends: np.broadcast_to(ends, shape))
    stacked = Reach(*(np.stack(np.broadcast_arrays(*ends)) for ends in zip(*reaches, strict=True)))
    return _merge(stacked, (0,)).map(lambda ends: np.broadcast_to(ends[0], shape))


def _untied(tied: Ties) -> tuple[int, ...]:
    return tuple(axis for axis, place in enumerate(tied) if place is None)


def _align(array: np.ndarray, tied: Ties, rank: int) -> np.ndarray:
    """An array whose untied axes have length 1, laid along the axes of the result."""
    places = [place for place in tied if place is not None]
    kept = array.squeeze(_untied(tied)).transpose(np.argsort(places))
    return np.expand_dims(kept, [axis for axis in range(rank) if axis not in places])


@dataclasses.dataclass(frozen=True)
class _Lookup:
    """A gather through indices that are known only at run time. Each of its ``places`` brings a new number into use."""

    node: Node
    operand: np.ndarray
    places: np.ndarray


class Reaches:
    """The reach of nodes back to some sources, which must be the only way by which they depend on variables ``names``.

    The sources' entries are ``numbered`` from 0 to ``size`` - 1. Higher numbers each stand for one that data will pick.
    """

    def __init__(self, names: Collection[str], numbered: Mapping[Node, np.ndarray], size: int) -> None:
        self._names, self._size = frozenset(names), size
        self._reaches = {source: Reach(numbers, numbers) for source, numbers in numbered.items()}
        self._lookups: list[_Lookup] = []
        self._first_numbers: dict[Any, int] = {}
        self._count = size

    def __getitem__(self, root: Node) -> Reach:
        for node in ancestry([root], lambda node: self._names & node.depends and node not in self._reaches):
            self._reaches[node] = self._follow(node)
        return self._reaches[root] if root in self._reaches else _nothing(root.shape)

    def first_to_mix(self, root: Node) -> Node:
        """The first operation on the way to ``root`` that mixes more than two entries."""
        nodes = ancestry([root], lambda node: node in self._reaches)
        return next(node for node in nodes if self[node].is_wide)

    def entries(self, numbers: np.ndarray, point: Point) -> Int[Array, "..."]:
        """The sources' numbers that these stand for at a point. The number -1 stands for none."""
        # The table is shifted by one, so that a gather that is out of range finds none.
        table = jnp.arange(self._size + 1, dtype=jnp.int32)
        for lookup in self._lookups:
            found = bind_moved(lookup.node, [table[lookup.operand + 1], point[lookup.node.inputs[1]]])
            table = jnp.concatenate([table, found.ravel()[lookup.places]])
        return table[numbers + 1] - 1

    def _follow(self, node: Node) -> Reach:
        if node.op == "input":
            return Reach(np.full(node.shape, -1, np.int32), np.full(node.shape, _BEYOND, np.int32))
        tied = ties(node)
        by_ties = node.op in _TIED_MOVES or (node.op == "reshape" and any(place is not None for place in tied[0]))
        if (not by_ties or node.op == "select_n") and (exact := self._move(node)) is not None:
            return exact
        parts = {}
        for operand, own in zip(node.inputs, tied, strict=True):
            if self._names & operand.depends:
                merged = _merge(self[operand], _untied(own))
                parts[operand, own] = Reach(*(_align(ends, own, len(node.shape)) for ends in merged))
        reach = _union(list(parts.values()), node.shape)
        if node.op == "gather" and not reach.is_single:
            return self._look_up(node, tied[0]) or reach
        return reach

    def _move(self, node: Node) -> Reach | None:
        """The reach of a move whose indices are written in the model."""
        if (data := moved(node)) is None:
            return None
        indices = {k: _constant(operand) for k, operand in enumerate(node.inputs) if k not in data}
        if any(index is None for index in indices.values()):
            return None
        # Each operand is replaced by the places of its entries in one long list, whose first is for what is filled in.
        reaches = [_nothing((1,)), *(self[node.inputs[k]] for k in data)]
        starts = np.cumsum([reach.low.size for reach in reaches])
        for k, start in zip(data, starts, strict=False):
            indices[k] = np.arange(start, start + node.inputs[k].size, dtype=np.int32).reshape(node.inputs[k].shape)
        places = _apply(node, [indices[k] for k in range(len(node.inputs))])
        return Reach(*(np.concatenate([e.ravel() for e in ends])[places] for ends in zip(*reaches, strict=True)))

    def _look_up(self, node: Node, tied: Ties) -> Reach | None:
        """New numbers for a gather of single entries. The same indices into the same entries get the same numbers."""
        (operand, indices), indexed = node.inputs, node.params["dimension_numbers"].start_index_map
        picks_one = set(indexed) == set(_untied(tied)) and all(node.params["slice_sizes"][a] == 1 for a in indexed)
        if self._names & indices.depends or not picks_one or not self[operand].is_single:
            return None
        high = self[operand].high
        moved_last = np.moveaxis(high, indexed, range(-len(indexed), 0))
        others, lengths = moved_last.shape[: -len(indexed)], moved_last.shape[-len(indexed) :]
        choices, kinds = np.unique(moved_last.reshape(-1, np.prod(lengths)), axis=0, return_inverse=True)
        rank, rows = len(node.shape), indices.shape[:-1]
        kinds = _align(np.expand_dims(kinds.reshape(others), indexed), tied, rank)
        row = _align(np.arange(np.prod(rows, dtype=int)).reshape(*rows, 1), ties(node)[1], rank)
        used, places, numbers = np.unique(
            np.broadcast_to(row * len(choices) + kinds, node.shape), return_index=True, return_inverse=True
        )
        key = *_lookup_key(node, choices.reshape(-1, *lengths)), used.tobytes()
        if key not in self._first_numbers:
            self._first_numbers[key], self._count = self._count, self._count + len(used)
            self._lookups.append(_Lookup(node, high, places))
        numbers = (self._first_numbers[key] + numbers.reshape(node.shape)).astype(np.int32)
        return Reach(numbers, numbers)


class Locality(Reaches):
    """The reach back to one ``source`` of the variable ``name``, whose entries are numbered in order."""

    def __init__(self, name: str, source: Node) -> None:
        super().__init__([name], {source: np.arange(source.size, dtype=np.int32).reshape(source.shape)}, source.size)
        self.name, self.source = name, source


def _lookup_key(gather: Node, choices: np.ndarray) -> tuple[Any, ...]:
    """What decides the numbers that a gather picks. In ``b[group, 0]``, the 0 does not if a row has one number."""
    indices, mode = gather.inputs[1], gather.params["mode"]
    joined = indices.op == "concatenate" and indices.params["dimension"] == len(indices.shape) - 1
    if not (joined and len(indices.inputs) == choices.ndim - 1) or mode == lax.GatherScatterMode.FILL_OR_DROP:
        return (indices,), mode, choices.shape, choices.tobytes()
    matters = [bool(np.ptp(choices, axis=axis).any()) for axis in range(1, choices.ndim)]
    choices = choices[(slice(None), *(slice(None) if own else 0 for own in matters))]
    return tuple(itertools.compress(indices.inputs, matters)), mode, choices.shape, choices.tobytes()


def _constant(root: Node) -> np.ndarray | None:
    """The value of a node that neither data nor variables can change."""
    if root.depends or any(node.op == "input" or is_tracer(node.source) for node in ancestry([root], bool)):
        return None
    with jax.ensure_compile_time_eval():
        return np.asarray(Point({})[root])


def _apply(node: Node, operands: list[Any]) -> np.ndarray:
    """A move of whole numbers. The common ones are done in NumPy, which has nothing to compile."""
    params = node.params
    if node.op == "slice":
        strides = params["strides"] or [1] * len(node.shape)
        return operands[0][tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]
    if node.op == "concatenate":
        return np.concatenate(operands, params["dimension"])
    if node.op == "reshape" and params["dimensions"] is None:
        return operands[0].reshape(node.shape)
    with jax.ensure_compile_time_eval():
        return np.asarray(bind_moved(node, operands))
