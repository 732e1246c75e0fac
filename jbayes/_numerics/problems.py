"""Applying a function that is written for one problem to arguments with leading batch axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np

from jbayes._numerics.pieces import map_pieces
from jbayes._numerics.precision import array_module
from jbayes.errors import DataError

T = TypeVar("T")
Shape = tuple[int, ...]


def common_batch(**shapes: Shape) -> Shape:
    """The shape that the named batch shapes broadcast to."""
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise DataError(f"The batch axes do not broadcast: {listed}. Make them equal or 1.") from None


@functools.cache
def _compiled(function: Callable[..., T], options: tuple[Hashable, ...], batched: bool) -> Callable[..., T]:
    def solve(*arguments: Any) -> T:
        return function(*arguments, *options)

    return jax.jit(jax.vmap(solve) if batched else solve)


def map_problems(
    function: Callable[..., T], *options: Hashable, item_bytes: int | None = None, **arguments: tuple[Any, Shape]
) -> T:
    """``function(*arguments, *options)`` for each problem, compiled once per shape and value of ``options``.

    ``function`` is defined at module level. Each argument is a pair: a pytree, and the batch shape that leads all its
    leaves. The batch shapes broadcast, and lead the result. ``item_bytes`` is the working memory of one problem.
    """
    batch = common_batch(**{name: shape for name, (_, shape) in arguments.items()})
    if not batch:
        return _compiled(function, options, False)(*(tree for tree, _ in arguments.values()))

    def flatten(leaf: Any, skip: int) -> Any:
        core = np.shape(leaf)[skip:]
        return array_module().broadcast_to(leaf, batch + core).reshape(math.prod(batch), *core)

    flat = [jax.tree.map(functools.partial(flatten, skip=len(shape)), tree) for tree, shape in arguments.values()]
    result = map_pieces(_compiled(function, options, True), flat, item_bytes=item_bytes)
    return jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), result)
