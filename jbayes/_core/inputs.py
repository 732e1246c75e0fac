"""Turning what users pass into arrays, with errors that name the argument."""

from __future__ import annotations

import operator
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._core.conversions import fresh
from jbayes._core.precision import float_dtype
from jbayes.errors import DataError

_PACKAGE = str(Path(__file__).parents[1])


def is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def is_key(value: Any) -> bool:
    """Whether it is an array of typed random keys, or the abstract value of one."""
    return isinstance(value, jax.Array | jax.core.ShapedArray) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def as_array(name: str, value: Any) -> Any:
    """A real, integer or boolean array: NumPy if ``value`` is concrete, and a view if it is one already."""
    if is_tracer(value):
        return value
    if np.ma.is_masked(value):
        raise DataError(f"{name} has masked entries. Drop or fill them.")
    try:
        array = np.asarray(value)
        if array.dtype == object:
            array = array.astype(np.float64)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} must be a rectangular array of numbers ({error}).") from None
    if array.dtype.kind not in "biuf":
        raise DataError(f"{name} must hold real numbers, not {array.dtype}. Convert or encode it first.")
    return fresh(array)


def as_float(name: str, value: Any) -> Any:
    """:func:`as_array` in the float type of the current scope."""
    array = as_array(name, value)
    return array if array.dtype == float_dtype() else array.astype(float_dtype())


def as_count(name: str, value: Any, minimum: int = 0) -> int:
    """A Python integer of at least ``minimum``."""
    try:
        count = operator.index(value)
    except TypeError:
        raise DataError(f"{name} must be an integer, not {value!r}.") from None
    if count < minimum:
        raise DataError(f"{name} must be at least {minimum}, not {count}.")
    return count


def label(name: str, index: tuple[int, ...]) -> str:
    """``w[1, 2]``, or ``w`` for an empty index."""
    return f"{name}[{', '.join(str(int(i)) for i in index)}]" if len(index) else name


def require(name: str, value: Any, holds: Any, problem: str) -> None:
    """Raise an error that names the first entry of ``value`` where ``holds`` is false. Tracers pass unchecked."""
    if is_tracer(value) or is_tracer(holds) or np.all(holds):
        return
    index = tuple(np.argwhere(~np.asarray(holds))[0])
    raise DataError(f"{label(name, index)} is {np.asarray(value)[index]}: {problem}")


def require_finite(name: str, value: Any) -> None:
    if not is_tracer(value):
        require(name, value, np.isfinite(value), "all values must be finite. Drop or fill the missing ones.")


def as_positive(name: str, value: Any) -> Any:
    """:func:`as_float`, checked to be positive and finite."""
    array = as_float(name, value)
    require(name, array, (array > 0) & (array < np.inf), "it must be positive and finite.")
    return array


def as_probability(name: str, value: Any) -> Any:
    """:func:`as_float`, checked to lie strictly between 0 and 1."""
    array = as_float(name, value)
    require(name, array, (array > 0) & (array < 1), "it must lie strictly between 0 and 1, such as 0.95.")
    return array


def as_weights(value: Any, count: int, item: str = "row") -> Any:
    """:func:`as_float` of how often each of ``count`` items counts. Any leading axes are a batch."""
    weights = as_float("weights", value)
    if weights.shape[-1:] != (count,):
        raise DataError(f"weights has shape {weights.shape}, but there are {count} {item}s. Give one per {item}.")
    require("weights", weights, (weights >= 0) & (weights < np.inf), "a weight must be finite and not negative.")
    return weights


def require_some_weight(weights: Any) -> None:
    total = weights.sum(-1)
    require("the sum of weights", total, total > 0, "give some row a positive weight.")


def first_few(items: Sequence[Any], show: Callable[[Any], str] = str, limit: int = 5) -> str:
    """List some items and count the rest: ``3, 8, 11 and 40 more``."""
    shown = ", ".join(map(show, items[:limit]))
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def describe_indices(flags: np.ndarray) -> str:
    """The :func:`first_few` places where ``flags`` is true, as tuples if it has several axes."""
    places: Any = np.argwhere(flags)
    return first_few(places, lambda row: str(row[0] if len(row) == 1 else tuple(row.tolist())))


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the user's line, however deep in jbayes the caller is."""
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)
