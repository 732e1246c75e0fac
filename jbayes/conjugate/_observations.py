"""Lining up data along their axis of observations, and the rules that they must obey."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from jbayes._core.inputs import as_float
from jbayes._core.precision import array_module, tracing
from jbayes.conjugate._batched import Operand, operand
from jbayes.errors import DataError

# Short data sets are padded to one of these lengths, so that most new lengths compile nothing.
_LENGTHS = (64, 512, 4096)
_MOST_PADDED = 1 << 16


class Rule(NamedTuple):
    """A condition on data, in the order of the arguments of ``require``. It is built from NumPy or JAX arrays alike."""

    name: str
    value: Any
    holds: Any
    problem: str


def finite(name: str, x: Any) -> Rule:
    return Rule(name, x, abs(x) < np.inf, "all values must be finite. Drop or fill the missing ones.")


def nonnegative(name: str, x: Any) -> Rule:
    return Rule(name, x, (x >= 0) & (x < np.inf), "it must be finite and not negative.")


def is_count(x: Any) -> Any:
    return (x >= 0) & (x < np.inf) & (x.round() == x)


def whole(name: str, x: Any) -> Rule:
    return Rule(name, x, is_count(x), "a count must be a whole number, 0 or more.")


def observed(name: str, value: Any, axes: tuple[str, ...] = (), sizes: dict[str, int] | None = None) -> Operand:
    """Data shaped (..., n, *axes). Without the axis n they are one observation, and ``[]`` is none."""
    array, sizes = as_float(name, value), sizes or {}
    if array.shape == (0,):
        array = array.reshape(0, *(sizes.get(axis, 1) for axis in axes))
    array = operand(name, array, axes, sizes).array
    return Operand(name, array[None] if array.ndim == len(axes) else array, len(axes) + 1)


def length(data: Operand) -> int:
    return data.array.shape[-data.rank]


def alongside(name: str, value: Any, data: Operand) -> Operand:
    """A number for each observation in ``data``, or one that serves them all."""
    array, count = as_float(name, value), length(data)
    # A column beside a plain vector is a slip that would otherwise become n problems of n observations.
    shared = not array.ndim or (array.shape[-1] == 1 and array.ndim <= len(data.batch_shape) + 1)
    if not shared and array.shape[-1] != count:
        raise mismatch(name, array, data)
    return Operand(name, array_module().full((*array.shape[:-1], count), array) if shared else array, 1)


def mismatch(name: str, array: Any, data: Operand) -> DataError:
    return DataError(
        f"{name} has shape {array.shape}, but {data.name} holds {length(data)} observations. "
        f"Give one for each, along the last axis: (..., {length(data)})."
    )


def padded(operands: list[Operand]) -> list[Operand]:
    """The weights and the data, with the last observation repeated at weight 0 up to a standard length."""
    count = length(operands[0])
    target = next((size for size in _LENGTHS if size >= count), count)
    if tracing() or not 0 < count < target or max(a.size for _, a, _ in operands) // count * target > _MOST_PADDED:
        return operands
    index = np.arange(target)
    longer = [Operand(name, array.take(index, -rank, mode="clip"), rank) for name, array, rank in operands]
    longer[0].array[..., count:] = 0
    return longer
