"""The results of buckets as whole arrays, with blanks for padding and for bad data sets."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jbayes.models._buckets import Bucket
from jbayes.models._padding import LENGTHS, Padded

if TYPE_CHECKING:
    from jbayes.models._target import Target


def blank(dtype: Any) -> Any:
    """What stands where there is no result."""
    kind = np.dtype(dtype).kind
    return np.nan if kind == "f" else False if kind == "b" else np.iinfo(dtype).min


def is_blank(array: np.ndarray) -> np.ndarray:
    return np.isnan(array) if array.dtype.kind == "f" else (array == blank(array.dtype)) & (array.dtype.kind == "i")


def without_padding(bucket: Bucket, rows: Any, name: str, array: np.ndarray, events: int = 0) -> np.ndarray:
    """Blank the padding in values of a variable, shaped (data set, ..., *shape) less ``events`` trailing axes."""
    program = bucket.shared.program
    real = program.real_entries(name, bucket.each[LENGTHS][rows]) if isinstance(program, Padded) else None
    if real is None:
        return array
    real = real.any(tuple(range(-events, 0)))
    return np.where(np.expand_dims(real, tuple(range(1, 1 + array.ndim - real.ndim))), array, blank(array.dtype))


def trimmed(target: Target, name: str, value: Any) -> Any:
    """Arrays of a variable without the blanks that make room for larger data sets."""
    return jax.tree.map(lambda array: array[(..., *map(slice, target.variables[name].shape))], value)


def join(count: int, parts: list[tuple[np.ndarray, np.ndarray]], lost: np.ndarray) -> np.ndarray:
    """One array from each bucket's indices and results, which may differ in shape."""
    whole: Any = parts[0][1]
    if len(whole) < count:
        shape = np.max([part.shape[1:] for _, part in parts], axis=0).astype(int)
        whole = np.full((count, *shape), blank(whole.dtype), whole.dtype)
        for index, part in parts:
            whole[(index, *map(slice, part.shape[1:]))] = part
    whole[lost] = blank(whole.dtype)
    return whole
