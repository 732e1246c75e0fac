"""Matrix products of many problems, whose axis is last, as arithmetic that a CPU vectorises across them."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._backend.cpu.loops import unfused

# A product with so few terms is written out. It is stored if it has so few entries, and otherwise fuses with its use.
_FEW_TERMS, _FEW_RESULTS = 16, 128
# A longer one is a loop over such groups of terms, unless a library does better: if a side is shared or both are wide.
_NARROW = 32
# From this many entries on, turning the vectors costs less than the library takes to turn a matrix.
_LARGE_MATRIX = 1 << 15


def is_small(types: list[Any], result: Any, numbers: Any) -> bool:
    terms = math.prod(types[0].shape[axis] for axis in numbers[0][0])
    return 0 < terms <= _FEW_TERMS and _all_one_float(result, *types)


def is_narrow(types: list[Any], result: Any, numbers: Any) -> bool:
    terms, batch = (math.prod(types[0].shape[axis] for axis in axes[0]) for axes in numbers)
    narrow = 0 < min(own.size for own in types) <= _NARROW * terms * batch
    return narrow and len(numbers[0][0]) == 1 and _all_one_float(result, *types)


def is_transposed(operands: list[Any], types: list[Any], numbers: Any) -> bool:
    """Whether it is each problem's vector times a large matrix that all share, as in a regression's gradient."""
    shapes = (types[0].ndim, np.ndim(operands[0]), types[1].ndim, np.ndim(operands[1])) == (1, 2, 2, 2)
    return shapes and numbers == (((0,), (0,)), ((), ())) and types[1].size >= _LARGE_MATRIX


def from_the_left(operands: list[Any], params: Any) -> Any:
    """Such a product, with the vectors as rows. XLA would fold the transposes into it, or into each use."""
    rows, options = unfused(jnp.transpose, operands[0]), {k: params[k] for k in ("precision", "preferred_element_type")}
    product = unfused(functools.partial(jnp.matmul, **options), rows, operands[1])
    return unfused(lambda x: x.T.ravel(), product).reshape(product.shape[::-1])


def _all_one_float(*types: Any) -> bool:
    return all(own.dtype == types[0].dtype and own.dtype.kind == "f" for own in types)


def looped(operands: list[Any], numbers: Any, shape: tuple[int, ...]) -> Any:
    """``dot_general`` over one axis. The loop reads its operands in place, and makes XLA compute them once."""
    ((left,), (right,)), batches = numbers
    terms, shared = operands[0].shape[left], len(batches[0])
    groups = -(-terms // _FEW_TERMS)
    size, free = -(-terms // groups), operands[0].ndim - shared - 2
    # The side with more entries goes on the outer axes, so that the other one stays in the nearest cache.
    own = [list(range(shared, shared + free)), list(range(shared + free, len(shape) - 1))]
    outer = int(operands[1].size > operands[0].size)
    order = [*range(shared), *own[outer], *own[1 - outer], len(shape) - 1]
    turned = tuple(shape[axis] for axis in order)

    def factor(side: int, index: Any) -> Any:
        x, summed = operands[side], (left, right)[side]
        others = [axis for axis in range(x.ndim) if axis != summed and axis not in batches[side]]
        part = lax.dynamic_slice_in_dim(x, index, 1, summed, allow_negative_indices=False)
        part = lax.transpose(part, (summed, *batches[side], *others))[0]
        return lax.broadcast_in_dim(
            part, turned, [order.index(a) for a in (*range(shared), *own[side], len(shape) - 1)]
        )

    def add(group: Any, total: Any) -> Any:
        for offset in range(size):
            index = offset * groups + group
            term = factor(0, index) * factor(1, index)
            total += term if (offset + 1) * groups <= terms else jnp.where(index < terms, term, 0)
        return total

    total = lax.fori_loop(0, groups, add, jnp.zeros(turned, operands[0].dtype))
    return lax.transpose(total, tuple(np.argsort(order).tolist()))


def written_out(operands: list[Any], numbers: Any) -> Any:
    """``dot_general`` of mapped operands, term by term. Its axes are the batch's, then each side's free ones."""
    free = [
        [axis for axis in range(x.ndim - 1) if axis not in (*summed, *batch)]
        for x, summed, batch in zip(operands, *numbers, strict=True)
    ]
    sides = []
    for side, (x, summed, batch) in enumerate(zip(operands, *numbers, strict=True)):
        ordered = lax.transpose(x, (*summed, *batch, *free[side], x.ndim - 1))
        terms = ordered.reshape(math.prod(ordered.shape[: len(summed)]), *ordered.shape[len(summed) :])
        start = 1 + len(batch) + (0 if side else len(free[0]))
        sides.append(jnp.expand_dims(terms, range(start, start + len(free[1 - side]))))
    total = functools.reduce(operator.add, map(operator.mul, *sides))
    if len(sides[0]) == 1 or math.prod(total.shape[:-1]) > _FEW_RESULTS:
        return total
    # XLA stores a quotient of two arrays, whereas it would add the terms again for each use of their sum.
    return total / jnp.where(jnp.isnan(total), total, 1)
