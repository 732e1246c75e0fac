"""Running a user's function on many data sets: under ``vmap`` if it can be traced, and in a plain loop if not."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._core.inputs import as_float, is_key
from jbayes._core.memory import require_memory
from jbayes._core.precision import tracing
from jbayes._tracing.jaxprs import equations
from jbayes._tracing.keyed import keyed
from jbayes.errors import DataError, ModelError
from jbayes.results import Prediction

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# For each argument, 0 if it has a leading axis over the data sets, and None if they share it.
Axes = tuple[int | None, ...]


def require_function(name: str, function: Any, call: str) -> None:
    if not callable(function):
        raise DataError(f"{name} must be a function, called as {call}, not {function!r:.60}.")


def one_per_row(name: str, values: Any, shape: tuple[int, ...]) -> Any:
    """What a user's function returned, as floats. A column in place of a vector would broadcast to a square."""
    array = as_float(f"The result of {name}", values)
    if array.shape != shape:
        got = array.shape[len(shape) - 1 :]
        raise ModelError(f"{name} returned shape {got}, but must return one number per row, shaped {shape[-1:]}.")
    return array


def _each(axes: Axes, arguments: Sequence[Any]) -> Iterator[list[Any]]:
    """The arguments of each data set in turn."""
    for index in range(len(arguments[axes.index(0)])):
        yield [value if axis is None else value[index] for axis, value in zip(axes, arguments, strict=True)]


def _one(axes: Axes, arguments: Sequence[Any]) -> list[Any]:
    """The shapes of one data set's arguments."""
    kinds = map(jax.typeof, arguments)
    return [jax.ShapeDtypeStruct(own.shape[axis == 0 :], own.dtype) for axis, own in zip(axes, kinds, strict=True)]


def _call_on_copies(function: Callable[..., Any], *arguments: Any) -> Any:
    """A function that works in place must not change what the next call sees."""
    return function(*(np.array(a) if isinstance(a, np.ndarray | jax.Array) and not is_key(a) else a for a in arguments))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _vmapped(function: Callable[..., Any], axes: Axes, *arguments: Any) -> Array:
    return jax.vmap(lambda *one: jnp.asarray(function(*one)), axes)(*arguments)


def simulate_each(name: str, function: Callable[..., Any], axes: Axes, *arguments: Any) -> Any:
    """The function's value for each data set, stacked."""
    try:
        current = keyed(name, function, *_one(axes, arguments))
        steps = _vmapped.trace(current, axes, *arguments).jaxpr.eqns
        # One that ignores its key has a generator of its own, and a trace would freeze that at its first draw.
        if is_key(arguments[0]) and not any(is_key(value.aval) for step in steps for value in step.invars):
            raise ModelError(f"{name} does not use its key, so under a trace all data sets would be the same. Use it.")
    except Exception:
        # Libraries turn a tracer into errors of every kind. A real fault comes back from the loop.
        if tracing():
            raise
    else:
        return as_float(name, _vmapped(current, axes, *arguments))
    values = [as_float(name, _call_on_copies(function, *one)) for one in _each(axes, arguments)]
    if len({value.shape for value in values}) > 1:
        raise ModelError(f"{name} returned arrays of several shapes. All data sets must have the same size.")
    return np.stack(values)


def _mean(result: Any, points: int) -> Float[Array, " point"]:
    return one_per_row("The estimator", result.mean if isinstance(result, Prediction) else result, (points,))


@functools.partial(jax.jit, static_argnums=0)
def _predict(estimator: Callable[..., Any], settings: Array | None, x: Array, y: Array, x_test: Array) -> Array:
    def one(*setting: Array) -> Array:
        return jnp.asarray(_mean(estimator(x, y, x_test, *setting), len(x_test)))

    return one()[None] if settings is None else jax.vmap(one)(settings)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _predict_each(estimator: Callable[..., Any], axes: Axes, settings: Array | None, *data: Array) -> Array:
    return jax.vmap(functools.partial(_predict, estimator, settings), axes, 1)(*data)


def _largest_array(program: Any) -> int:
    """The size of the largest array that a jaxpr makes, at any depth."""
    results = (value.aval for equation in equations(program) for value in equation.outvars)
    return max((math.prod(getattr(result, "shape", ())) for result in results), default=0)


class Estimator:
    """A fitting function with its settings. ``values`` holds them as an array if they are numbers."""

    def __init__(self, function: Callable[..., Any], settings: Any, vectorize: bool | None) -> None:
        require_function("estimator", function, "estimator(x, y, x_test) or estimator(x, y, x_test, setting)")
        self.function, self.settings, self.vectorize = function, settings, vectorize
        self.values, self.count, self.current = None, 1, function
        if settings is None:
            return
        if isinstance(settings, str) or getattr(settings, "ndim", 1) == 0 or not hasattr(settings, "__len__"):
            raise DataError(f"settings must be a sequence, with one entry for each fit, not {settings!r:.60}.")
        if len(settings) == 0:
            raise DataError("settings is empty. Give at least one, or leave it out.")
        self.count, self.values = len(settings), _as_numbers(settings)

    def working_bytes(self, axes: Axes, *data: Any) -> int:
        """Settle ``vectorize`` by tracing the fits to one data set, and estimate the memory that they take."""
        largest = 0
        if self.vectorize is not False:
            try:
                if self.settings is not None and self.values is None:
                    raise ModelError("Settings that are not numbers cannot be vectorised. Use a plain, untraced call.")
                setting = [] if self.values is None else _one((0,), [self.values])
                self.current = keyed("The estimator", self.function, *_one(axes, data), *setting)
                largest = _largest_array(_predict_each.trace(self.current, axes, self.values, *data).jaxpr)
                self.vectorize = True
            except Exception:
                # As in simulate_each, a real fault comes back from the loop.
                if self.vectorize or tracing():
                    raise
                self.vectorize = False
        if tracing() and not self.vectorize:
            raise ModelError("A plain loop cannot run under jit, vmap or grad. Leave out vectorize=False.")
        require_memory(8 * largest, "The fits to one data set", "Give fewer settings at a time, or vectorize=False.")
        return 8 * max(largest, sum(value.size for value in data))

    def predict(self, axes: Axes, *data: Any) -> Float[Array, "setting draw point"]:
        """The predictions from each data set of x, y and x_test."""
        if self.vectorize:
            return _predict_each(self.current, axes, self.values, *data)
        extras = [()] if self.settings is None else [(setting,) for setting in self.settings]
        sets = list(_each(axes, [np.asarray(value) for value in data]))
        found = [[_mean(_call_on_copies(self.function, *one, *extra), len(one[2])) for one in sets] for extra in extras]
        return np.array(found)  # type: ignore[return-value]


def _as_numbers(settings: Any) -> Any:
    try:
        array = np.asarray(settings)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(settings)
    except (TypeError, ValueError):
        return None
    return as_float("settings", array) if array.dtype.kind == "f" else array if array.dtype.kind in "biu" else None
