"""Work that a result puts off until it is asked for, and then keeps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jbayes._core.inputs import as_float, is_tracer
from jbayes._core.precision import entry_point

T = TypeVar("T")


def eagerly(compute: Callable[[], T]) -> T:
    """``compute()`` on concrete values, in float64 and as NumPy arrays, even if it is first needed under a trace."""
    with jax.core.eval_context():
        return entry_point(compute)()


def remembered(owner: Any, name: str, compute: Callable[[], T]) -> T:
    """``compute()``, which depends on the pytree ``owner`` alone and is done once for it.

    An ``owner`` that is itself being traced keeps nothing.
    """
    if any(map(is_tracer, jax.tree.leaves(owner))):
        return compute()
    if name not in vars(owner):
        vars(owner)[name] = eagerly(compute)
    return vars(owner)[name]


def in_scope(tree: T) -> T:
    """The arrays of a result in the float type of the current scope."""
    return jax.tree.map(lambda leaf: as_float("fit", leaf) if leaf.dtype.kind == "f" else leaf, tree)
