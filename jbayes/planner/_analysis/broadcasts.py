"""Evaluating a node at a source that repeats itself, with each repeated entry computed once.

With every label of a mixture set to k, ``log(scale[labels])`` is one logarithm, and not one for each row. The
links of a hidden Markov chain then share one table of transitions, which makes its draw three times as fast.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes.planner._analysis.axes import ties
from jbayes.planner._analysis.nodes import Node, Point, ancestry

if TYPE_CHECKING:
    from jaxtyping import Array

# A folded array stands for ``array[np.ix_(*places)]``.
Places = tuple[np.ndarray, ...]
# Up to this order, a triangular system is solved in line, ten times as fast as by a LAPACK call for each row.
_SMALL = 8


@dataclasses.dataclass(frozen=True)
class _Step:
    """A folded result, as a function of its operands' folded arrays, each taken at the places in ``reads``."""

    places: Places
    shape: tuple[int, ...]
    reads: Sequence[Sequence[np.ndarray | None]] = ()
    function: Callable[..., Any] | None = None


class Folded:
    """The plan by which to compute ``root`` from a ``source`` that is folded to ``places``."""

    def __init__(self, root: Node, source: Node, places: Places) -> None:
        self.root, self.source = root, source
        self._steps = {source: _Step(places, tuple(int(along.max()) + 1 for along in places))}
        for node in ancestry([root], lambda node: node is not source):
            self._steps[node] = _plan(node, [self._steps[operand] for operand in node.inputs])
        self.places, self.shape = self._steps[root].places, self._steps[root].shape

    @property
    def work(self) -> int:
        """The size of the largest array that changes with the source."""
        changing = (step for node, step in self._steps.items() if node.depends >= self.source.depends)
        return max(math.prod(step.shape) for step in changing)

    def __call__(self, point: Point, source: Array) -> Array:
        values = {self.source: jnp.asarray(source, self.source.dtype)}
        for node, step in self._steps.items():
            if step.function is not None:
                operands = zip(node.inputs, step.reads, strict=True)
                values[node] = step.function(*(unfold(values[operand], reads) for operand, reads in operands))
            elif node is not self.source:
                values[node] = point[node]
        return values[self.root]


def unfold(array: Array, places: Sequence[np.ndarray | None]) -> Array:
    """``array[np.ix_(*places)]``, by slices and broadcasts where they serve. None leaves an axis as it is."""
    for axis, along in enumerate(places):
        if along is None or len(along) == array.shape[axis] == 0:
            continue
        start, steps = int(along[0]) if len(along) else 0, np.diff(along)
        if np.all(steps == 1):
            array = lax.slice_in_dim(array, start, start + len(along), axis=axis)
        elif np.all(steps == 0):
            shape = (*array.shape[:axis], len(along), *array.shape[axis + 1 :])
            array = jnp.broadcast_to(lax.slice_in_dim(array, start, start + 1, axis=axis), shape)
        else:
            array = jnp.take(array, along, axis, mode="clip")
    return array


def _join(length: int, alongs: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The places along an axis of a result that reads all these, and the first entry that each place stands for."""
    places, first = np.zeros(length, int), np.zeros(min(length, 1), int)
    for along in alongs:
        if len(along) > 1 and along.min() < along.max():
            _, first, places = np.unique(places * (along.max() + 1) + along, return_index=True, return_inverse=True)
            if 2 * len(first) > length:
                return np.arange(length), np.arange(length)
    return places, first


def _plan(node: Node, operands: list[_Step]) -> _Step:
    op, params = node.op, node.params
    if not node.inputs:
        return _Step(tuple(map(np.arange, node.shape)), node.shape)
    if op == "slice":
        cuts = map(slice, params["start_indices"], params["limit_indices"], params["strides"] or [1] * len(node.shape))
        sliced = tuple(along[cut] for along, cut in zip(operands[0].places, cuts, strict=True))
        return _Step(sliced, operands[0].shape, [()], lambda array: array)

    tied = ties(node)
    places, firsts = [], []
    for axis, length in enumerate(node.shape):
        alongs = [operand.places[own.index(axis)] for operand, own in zip(operands, tied, strict=True) if axis in own]
        joined = _join(length, alongs if alongs or op == "broadcast_in_dim" else [np.arange(length)])
        places.append(joined[0])
        firsts.append(joined[1])
    shape = [len(first) for first in firsts]
    reads: list[list[np.ndarray | None]] = [
        [
            along if axis is None or len(along) != node.shape[axis] else along[firsts[axis]]
            for along, axis in zip(operand.places, own, strict=True)
        ]
        for operand, own in zip(operands, tied, strict=True)
    ]
    if op == "concatenate":
        axis = params["dimension"]
        starts = np.cumsum([0, *(operand.shape[axis] for operand in operands)])
        places[axis] = np.concatenate([x.places[axis] + start for x, start in zip(operands, starts, strict=False)])
        shape[axis] = int(starts[-1])
        for own_reads in reads:
            own_reads[axis] = None

    changes: dict[str, Any] = {}
    if op in ("broadcast_in_dim", "reshape"):
        changes["new_sizes" if op == "reshape" else "shape"] = tuple(shape)
    elif op == "gather":
        offsets, sizes = params["dimension_numbers"].offset_dims, zip(params["slice_sizes"], tied[0], strict=True)
        changes["slice_sizes"] = tuple(shape[axis] if axis is not None and axis in offsets else n for n, axis in sizes)
        changes["indices_are_sorted"] = False
    function = _substitute if op == "triangular_solve" and node.inputs[0].shape[-1] <= _SMALL else Node.bind
    return _Step(tuple(places), tuple(shape), reads, functools.partial(function, node, **changes))


def _substitute(node: Node, matrix: Array, sides: Array) -> Array:
    """A triangular solve, written out."""
    left, flipped = node.params["left_side"], node.params["transpose_a"] == node.params["left_side"]
    matrix, sides = matrix.mT if flipped else matrix, sides if left else sides.mT
    found: dict[int, Array] = {}
    for i in sorted(range(matrix.shape[-1]), reverse=node.params["lower"] == flipped):
        rest = sides[..., i, :] - sum(matrix[..., i, j, None] * known for j, known in found.items())
        found[i] = rest if node.params["unit_diagonal"] else rest / matrix[..., i, i, None]
    return jnp.stack([found[i] for i in sorted(found)], -2 if left else -1)
