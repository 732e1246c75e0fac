"""Matrix products and convolutions of polynomials, as the pairs of nonzero entries that meet in them."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from jbayes._core.ragged import runs
from jbayes.planner._analysis.nodes import Node
from jbayes.planner._fields.polynomials import Polynomials, require_sparse, stacked


class Pairs(NamedTuple):
    """Each entry of ``left`` times that of ``right`` adds to the result's entry ``into``."""

    left: Polynomials
    right: Polynomials
    into: np.ndarray

    def summed(self, size: int) -> Polynomials:
        return self.left.times(self.right).summed(self.into, size)


def grid_of(shape: tuple[int, ...]) -> np.ndarray:
    """The place of each entry."""
    return np.arange(math.prod(shape)).reshape(shape)


def _arranged(shape: tuple[int, ...], batch: tuple[int, ...], summed: tuple[int, ...]) -> np.ndarray:
    """The places of an operand's entries, as (batch, free, summed)."""
    free = [axis for axis in range(len(shape)) if axis not in (*batch, *summed)]
    sizes = [math.prod(shape[axis] for axis in axes) for axes in (batch, free, summed)]
    return grid_of(shape).transpose(*batch, *free, *summed).reshape(sizes)


def _pairs(sides: list[Polynomials], grids: list[np.ndarray]) -> Pairs:
    found = []
    for side, grid in zip(sides, grids, strict=True):
        batch, summed, free = np.nonzero(np.bincount(side.rows, minlength=side.size)[grid.transpose(0, 2, 1)])
        found.append((batch * grid.shape[2] + summed, free, grid[batch, free, summed]))
    (keys, rows, lefts), (others, columns, rights) = found
    starts = np.searchsorted(others, keys)
    lengths = np.searchsorted(others, keys, "right") - starts
    require_sparse(lengths.sum())
    second, first = runs(starts, lengths)
    into = (keys[first] // grids[0].shape[2] * grids[0].shape[1] + rows[first]) * grids[1].shape[1] + columns[second]
    return Pairs(sides[0][lefts[first]], sides[1][rights[second]], into)


def dot_pairs(node: Node, sides: list[Polynomials]) -> Pairs:
    summed, batch = node.params["dimension_numbers"]
    return _pairs(sides, [_arranged(x.shape, batch[k], summed[k]) for k, x in enumerate(node.inputs)])


def solve_pairs(node: Node, inverse: Polynomials, given: Polynomials) -> Pairs:
    """A triangular solve, as a product with the inverse."""
    sides = [(inverse, node.inputs[0].shape), (given, node.shape)]
    (left, first), (right, second) = sides if node.params["left_side"] else sides[::-1]
    batch = tuple(range(last := len(node.shape) - 2))
    return _pairs([left, right], [_arranged(first, batch, (last + 1,)), _arranged(second, batch, (last,))])


def convolution_pairs(node: Node, signal: Polynomials, kernel: Polynomials) -> Pairs:
    """As a product of the kernel with the signal's windows, in which place 0 stands for padding."""
    params, shapes = node.params, (*(x.shape for x in node.inputs), node.shape)
    places, taps, result = (
        grid_of(s).transpose(axes) for s, axes in zip(shapes, params["dimension_numbers"], strict=True)
    )
    require_sparse(result[:, 0].size * taps[0].size)
    for axis, ((before, _), gap) in enumerate(zip(params["padding"], params["lhs_dilation"], strict=True), 2):
        at = np.arange(result.shape[axis])[:, None] * params["window_strides"][axis - 2] - before
        entry, between = np.divmod(at + np.arange(taps.shape[axis]) * params["rhs_dilation"][axis - 2], gap)
        inside = (between == 0) & (entry >= 0) & (entry < places.shape[axis])
        windows = np.moveaxis(places, axis, -1)[..., np.where(inside, entry, 0)]
        places = np.moveaxis(np.where(inside, windows, -1), -2, axis)
    windows = 1 + np.moveaxis(places, 1, result.ndim - 1).reshape(1, -1, taps[0].size)
    pairs = _pairs([stacked([Polynomials.of(1, 0.0), signal]), kernel], [windows, taps.reshape(1, len(taps), -1)])
    return pairs._replace(into=np.moveaxis(result, 1, -1).ravel()[pairs.into])
