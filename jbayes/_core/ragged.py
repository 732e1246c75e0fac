"""Index arithmetic for lists of unequal lengths, in NumPy."""

from __future__ import annotations

import math

import numpy as np


def runs(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of each run ``start, start + 1, ...`` in turn, and the run to which each belongs.

    >>> runs(np.array([5, 0]), np.array([2, 3]))
    (array([5, 6, 0, 1, 2]), array([0, 0, 1, 1, 1]))
    """
    owners = np.repeat(np.arange(len(lengths)), lengths)
    return np.arange(len(owners)) + (starts - np.cumsum(lengths) + lengths)[owners], owners


def distinct_rows(*columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first of each kind of row of a table, in sorted order, and the kind of each row.

    >>> distinct_rows(np.array([2, 1, 2]), np.array([0.5, 0.5, 0.5]))
    (array([1, 0]), array([1, 0, 1]))
    """
    key, count = np.zeros(len(columns[0]), np.int64), 1
    for column in columns:
        if column.dtype.kind not in "iu" or column.min(initial=0) < 0 or column.max(initial=0) >= 2**31:
            column = np.unique(column, return_inverse=True)[1]
        if count >= 2**31:
            key, count = np.unique(key, return_inverse=True)[1], len(key)
        kinds = int(column.max(initial=0)) + 1
        key, count = key * kinds + column.astype(np.int64), count * kinds
    return np.unique(key, return_index=True, return_inverse=True)[1:]


def rounded_up(length: int) -> int:
    """The next power of √2. Arrays that are padded to it keep their shapes, and so their programs, for like data."""
    return math.ceil(2 ** (math.ceil(2 * math.log2(max(length, 1))) / 2))


def padded(array: np.ndarray) -> np.ndarray:
    """With zeros up to a length that is :func:`rounded_up`."""
    return np.pad(array, [(0, rounded_up(len(array)) - len(array)), *[(0, 0)] * (array.ndim - 1)])
