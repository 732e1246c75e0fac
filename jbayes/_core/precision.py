"""The precision scope that every entry point runs in."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jbayes._core.calls import one_call
from jbayes._core.conversions import fresh_leaves
from jbayes.errors import DataError

P = ParamSpec("P")
T = TypeVar("T")

with jax.core.eval_context():
    _NO_TRACE = get_opaque_trace_state()


def tracing() -> bool:
    """Whether a ``jit``, ``vmap``, ``grad`` or ``scan`` is being traced, so that values cannot be inspected."""
    return get_opaque_trace_state() != _NO_TRACE


def float_dtype() -> np.dtype:
    """The float type of the current scope."""
    return np.dtype(np.float64 if jax.enable_x64.value else np.float32)


def array_module() -> Any:
    """``jax.numpy`` under a trace and NumPy otherwise, for cheap work that is not worth a compilation."""
    return jnp if tracing() else np


@contextlib.contextmanager
def precision_scope(dtype: Any) -> Iterator[None]:
    """Compute in ``dtype`` on this thread."""
    if np.dtype(dtype) == np.float64:
        with jax.enable_x64(True), one_call(new=False):
            yield
    elif np.dtype(dtype) == np.float32:
        # GPUs otherwise multiply float32 matrices with about three digits.
        with jax.enable_x64(False), jax.default_matmul_precision("highest"), one_call(new=False):
            yield
    else:
        raise DataError(f"dtype must be float32 or float64, not {np.dtype(dtype)}.")


def to_numpy(tree: T) -> T:
    """Turn the JAX arrays of a pytree into NumPy arrays, and those with no axes into NumPy scalars."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, np.generic):
            return leaf
        if not isinstance(leaf, np.ndarray):
            # The dtype of a random key is not a NumPy one.
            if not (isinstance(leaf, jax.Array) and isinstance(leaf.dtype, np.dtype)):
                return leaf
            leaf = np.array(leaf)
        return leaf if leaf.ndim else leaf[()]

    return jax.tree.map(convert, tree)


def entry_point(function: Callable[P, T]) -> Callable[P, T]:
    """Make a public function compute in float64 and return NumPy arrays, unless its caller is tracing.

    Under a trace it follows the caller's precision and returns what it computed. A keyword-only ``dtype`` argument of
    ``function`` selects float32 for an eager call.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        traced = tracing()
        # The caller's trace would hold on to JAX's conversion of any array, in the caller's precision.
        given, named = [fresh_leaves(argument, traced) for argument in args], fresh_leaves(kwargs, traced)
        if traced:
            with one_call(new=False):
                return function(*given, **named)
        dtype = kwargs.get("dtype")
        with one_call(new=True), precision_scope(np.float64 if dtype is None else dtype):
            return to_numpy(function(*given, **named))

    return wrapper
