"""Applying a function that is written for one problem to arguments with leading batch axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np

from jbayes._backend.workers import map_on_host, map_pieces
from jbayes._core.platform import on_cpu
from jbayes._core.precision import array_module, tracing
from jbayes.errors import DataError

T = TypeVar("T")
Shape = tuple[int, ...]


def common_batch(**shapes: Shape) -> Shape:
    """The shape that the named batch shapes broadcast to."""
    if not any(shapes.values()):
        return ()
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise DataError(f"The batch axes do not broadcast: {listed}. Make them equal or 1.") from None


@functools.lru_cache(maxsize=512)
def _compiled(function: Callable[..., T], options: tuple[Hashable, ...], varying: tuple[bool, ...]) -> Callable[..., T]:
    """A jitted function of the arguments that vary by problem, then of those that all problems share."""

    def solve(*given: Any) -> T:
        own, shared = list(given[: sum(varying)]), list(given[sum(varying) :])
        return function(*((own if flag else shared).pop(0) for flag in varying), *options)

    solve.__name__ = getattr(function, "__name__", "solve")
    return jax.jit(jax.vmap(solve, (0,) * sum(varying) + (None,) * varying.count(False)) if any(varying) else solve)


class _Repeated:
    """An array broadcast to a batch and flattened, of which only the slices that are asked for get copied."""

    def __init__(self, view: np.ndarray, batch: Shape) -> None:
        self.view, self.batch, self.dtype, self.nbytes = view, batch, view.dtype, view.nbytes
        self.shape = (math.prod(batch), *view.shape[len(batch) :])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.view[np.unravel_index(np.arange(*rows.indices(len(self))), self.batch)]


def _flatten(leaf: Any, own: Shape, batch: Shape) -> Any:
    core = np.shape(leaf)[len(own) :]
    view = array_module().broadcast_to(leaf, batch + core)
    return view.reshape(math.prod(batch), *core) if tracing() or own == batch else _Repeated(view, batch)


def _squeeze(leaf: Any, own: Shape) -> Any:
    return leaf[(0,) * len(own)] if own else leaf


def map_problems(
    function: Callable[..., T], *options: Hashable, item_bytes: int | None = None, **arguments: tuple[Any, Shape]
) -> T:
    """``function(*arguments, *options)`` for each problem, compiled once per shape and value of ``options``.

    ``function`` is defined at module level. Each argument is a pair: a pytree, and the batch shape that leads all its
    leaves. The batch shapes broadcast, and lead the result. ``item_bytes`` is the working memory of one problem.
    """
    batch = common_batch(**{name: shape for name, (_, shape) in arguments.items()})
    if not batch:
        return _compiled(function, options, (False,) * len(arguments))(*(tree for tree, _ in arguments.values()))
    # What all problems share is passed once, so the work on it alone is not repeated.
    varying = {
        name: bool(jax.tree.leaves(tree)) and (own == batch or math.prod(own) != 1)
        for name, (tree, own) in arguments.items()
    }
    if not any(varying.values()):
        varying = dict.fromkeys(varying, True)
    mapped, shared = [], []
    for name, (tree, own) in arguments.items():
        if varying[name]:
            mapped.append(jax.tree.map(functools.partial(_flatten, own=own, batch=batch), tree))
        else:
            shared.append(jax.tree.map(functools.partial(_squeeze, own=own), tree))
    result = map_pieces(_compiled(function, options, tuple(varying.values())), mapped, *shared, item_bytes=item_bytes)
    return jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), result)


def map_arrays(
    function: Callable[..., T], *options: Hashable, item_bytes: int | None = None, **arguments: tuple[Any, Shape]
) -> T:
    """:func:`map_problems` for a function that takes batch axes itself and is written with ``array_module()``.

    An eager call on a CPU runs it in NumPy, which reads large inputs in place and has nothing to compile.
    """
    if tracing() or not on_cpu():
        return map_problems(function, *options, item_bytes=item_bytes, **arguments)
    batch = common_batch(**{name: shape for name, (_, shape) in arguments.items()})
    if not batch:
        with np.errstate(all="ignore"):
            return function(*(tree for tree, _ in arguments.values()), *options)
    mapped = [jax.tree.map(functools.partial(_flatten, own=own, batch=batch), tree) for tree, own in arguments.values()]
    result = map_on_host(lambda *piece: function(*piece, *options), mapped, item_bytes)
    return jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), result)
