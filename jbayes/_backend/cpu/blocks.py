"""Many small problems on a CPU, a block of them at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._core.platform import on_cpu

T = TypeVar("T")

# This many problems fill a CPU's vector registers, and stay in its cache.
_BLOCK = 16


def in_blocks(function: Callable[..., T], live: Any, *mapped: Any, axes: Any = 0) -> T:
    """``function(*mapped)``, whose results have their problems on ``axes``. Only the first ``live`` need be right.

    A loop waits only for the slowest problem of its block. Blocks of spare problems are left out, so that a few
    problems run cheaply with no compilation of their own. With None for ``live``, all run at once.
    """
    count = len(jax.tree.leaves(mapped)[0])
    if live is None or not on_cpu() or count <= _BLOCK or count % _BLOCK:
        return function(*mapped)

    @jax.jit
    def block(first: Any) -> T:
        cut = functools.partial(lax.dynamic_slice_in_dim, start_index=first, slice_size=_BLOCK)
        return function(*jax.tree.map(cut, mapped))

    def blank(part: Any, axis: int) -> Any:
        shape = list(part.shape)
        shape[axis] = count
        return jnp.zeros(shape, part.dtype)

    def store(first: Any, whole: Any, part: Any, axis: int) -> Any:
        return lax.dynamic_update_slice_in_dim(whole, part, first, axis % part.ndim)

    def add(index: Any, whole: T) -> T:
        return jax.tree.map(functools.partial(store, index * _BLOCK), whole, block(index * _BLOCK), axes)

    shapes = block.eval_shape(live)
    axes = jax.tree.broadcast(axes, shapes)
    return lax.fori_loop(np.int32(0), -(-live // _BLOCK), add, jax.tree.map(blank, shapes, axes))
