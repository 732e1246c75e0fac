"""What users pass to ``condition_each``, as one array or one list of arrays for each name."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jbayes._core.inputs import as_array, is_tracer
from jbayes.errors import DataError
from jbayes.models._gaps import SEEN
from jbayes.models._missing import split_masks
from jbayes.models._program import frozen

# An array whose leading axis is the data set, or a list of arrays of unequal shapes.
DataSets = Any


def as_columns(groups: Any, values: Mapping[str, Any]) -> tuple[dict[str, DataSets], tuple[Any, ...] | None]:
    """Copies that the caller cannot change, and the label of each data set if ``groups`` gave them."""
    if not values:
        raise DataError("condition_each needs at least one value that differs by data set, such as y=....")
    values = _without_masks(values)
    if groups is not None:
        return _by_group(groups, values)
    columns = {name: _as_column(name, value) for name, value in values.items()}
    (first, count), *others = ((name, len(column)) for name, column in columns.items())
    for name, size in others:
        if size != count:
            raise DataError(
                f"{first} has {count:,} data sets along its first axis, but {name} has {size:,}. "
                "Give what all data sets share to condition()."
            )
    if not count:
        raise DataError(f"{first} holds no data set.")
    return columns, None


def example_of(columns: Mapping[str, DataSets]) -> dict[str, Any]:
    """The largest data set, without NaN."""
    ragged = [column for column in columns.values() if isinstance(column, list)]
    index = int(np.argmax([part.size for part in ragged[0]])) if ragged else 0
    return {name: own[index] if is_tracer(own) else np.nan_to_num(own[index]) for name, own in columns.items()}


def _without_masks(values: Mapping[str, Any]) -> dict[str, Any]:
    """The flags of a masked array's seen entries are one more value, also where it is a list of such arrays."""
    plain, flags = split_masks(values)
    for name, value in values.items():
        if isinstance(value, list | tuple) and any(map(np.ma.is_masked, value)):
            flags[SEEN + name] = [~np.ma.getmaskarray(part) for part in value]
            plain[name] = [split_masks({name: part})[0][name] for part in value]
    return plain | flags


def _as_column(name: str, value: Any) -> DataSets:
    if isinstance(value, Mapping):
        raise DataError(f"{name} must be an array or a list of arrays. For a dict, give list({name}.values()).")
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
        parts = [as_array(f"{name}[{index}]", part) for index, part in enumerate(value)]
        if len({part.shape for part in parts}) > 1:
            if any(map(is_tracer, parts)):
                raise DataError(f"The data sets of {name} differ in shape, which cannot be traced. Pad and mask them.")
            dtype = np.result_type(*{part.dtype for part in parts if part.size})
            return [frozen(part, dtype) for part in parts]
        value = parts
    array = as_array(name, value)
    if not array.ndim:
        raise DataError(f"{name} has no axis of data sets. Give what all data sets share to condition().")
    return frozen(array)


def _by_group(groups: Any, values: Mapping[str, Any]) -> tuple[dict[str, DataSets], tuple[Any, ...]]:
    import pandas as pd

    if np.ndim(groups) != 1 or not len(groups):
        raise DataError("The groups must be a column with a label for each row, such as table['store'].")
    codes, labels = pd.factorize(pd.Series(groups), sort=True)
    if (codes < 0).any():
        raise DataError(f"Row {np.argmax(codes < 0)} has no group. Drop such rows, or give them a label.")
    order, ends = np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1]
    columns = {}
    for name, value in values.items():
        array = as_array(name, value)
        if array.shape[:1] != codes.shape:
            raise DataError(
                f"The groups have {len(codes):,} rows, but {name} has shape {array.shape}. "
                "Give what all data sets share to condition()."
            )
        columns[name] = _as_column(name, np.split(array[order], ends))
    return columns, tuple(labels.tolist())


def odd_ones(columns: Mapping[str, DataSets]) -> np.ndarray:
    """The data sets with a value that is not finite, an unusual shape of row, or lengths that usually agree."""
    odd, lengths = np.zeros(len(next(iter(columns.values()))), bool), []
    for column in columns.values():
        if isinstance(column, list):
            odd |= [not np.isfinite(part).all() for part in column]
            kinds = np.unique([hash((part.ndim, part.shape[1:])) for part in column], return_inverse=True)[1]
            odd |= kinds != np.bincount(kinds).argmax()
            lengths.append(np.array([len(part) if part.ndim else -1 for part in column]))
        else:
            odd |= ~np.isfinite(column).all(tuple(range(1, column.ndim)))
            lengths += [np.full(len(column), size) for size in column.shape[1:2]]
    for first, second in itertools.combinations(lengths, 2):
        odd |= (first != second) & (np.mean(first == second) >= 0.5)
    return odd
