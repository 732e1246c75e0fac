"""Letting one NumPy array be used in both precisions.

JAX remembers what it converted a NumPy array to for as long as a traced program holds the result, and does not note the
precision. So data that NUTS has read in float32 make jbayes fail in float64, and the other way round. Copying would not
help with an array that a model reads from outside its arguments.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import jax
import numpy as np


@functools.cache
def remember_by_precision() -> None:
    """Have JAX convert as it does, with one memory for each precision. It has no public way to ask for that."""
    with contextlib.suppress(ImportError):
        from jax._src.dtypes import register_canonicalize_value_handler
        from jax._src.lib import weakref_lru_cache
        from jax._src.literals import TypedNdArray

        def convert(array: np.ndarray) -> Any:
            return TypedNdArray(np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype)))

        memories = [weakref_lru_cache.weak_key_weak_value_cache(convert) for _ in range(2)]

        def recall(array: np.ndarray) -> Any:
            # A conversion to another type is a copy, which misses any change that was made in place since.
            known = memories[jax.enable_x64.value](array)
            same = known.dtype == array.dtype or np.array_equal(known, array.astype(known.dtype), equal_nan=True)
            return known if same else convert(array)

        register_canonicalize_value_handler(np.ndarray, recall)
