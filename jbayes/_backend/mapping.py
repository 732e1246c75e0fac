"""Applying a function that is written for one problem to arguments with leading batch axes, on any devices."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jbayes._backend.compiling import jit, prefers_numpy
from jbayes._backend.mesh import AXIS, device_mesh
from jbayes._backend.slices import map_slices, shard_size
from jbayes._core.precision import array_module, tracing
from jbayes.errors import DataError

T = TypeVar("T")
Shape = tuple[int, ...]
# A pytree, and the batch shape that leads all its leaves.
Argument = tuple[Any, Shape]

# Starting threads costs about as much as working through this many bytes.
_LEAST_SHARD_BYTES = 1 << 18


def common_batch(**shapes: Shape) -> Shape:
    """The shape that the named batch shapes broadcast to."""
    if not any(shapes.values()):
        return ()
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise DataError(f"The batch axes do not broadcast: {listed}. Make them equal or 1.") from None


def map_problems(
    function: Callable[..., T],
    *options: Hashable,
    item_bytes: Any = None,
    batching: Any = "vmap",
    **arguments: Argument,
) -> T:
    """``function(*arguments, *options)`` for each problem, compiled once per shape and value of ``options``.

    ``function`` is defined at module level. Each argument is a pair: a pytree, and the batch shape that leads all its
    leaves. The batch shapes broadcast, and lead the result. An eager call cuts the batch into shards of one shape, and
    returns NumPy arrays. The shards go to the threads of a lone CPU, or over the mesh of several devices.

    ``item_bytes`` is the working memory of one problem, by default the size of its input. ``batching`` says how a shard
    is computed: by ``"vmap"``; by a ``"loop"``, in which no problem waits for another; or in ``"numpy"`` where that is
    preferred, for a function that takes batch axes itself and is written with ``array_module()``.

    >>> map_problems(jnp.dot, rows=(np.arange(6.0).reshape(3, 2), (3,)), weights=(np.ones(2), ())).tolist()
    [1.0, 5.0, 9.0]
    """
    in_numpy = batching == "numpy" and prefers_numpy()
    batch, varying, mapped, shared = _arranged(arguments, share=not in_numpy)
    if in_numpy and not batch:
        with np.errstate(all="ignore"):
            return function(*shared, *options)
    if in_numpy:
        count, size = _count_and_size(mapped, item_bytes)
        result = map_slices(lambda rows: function(*_rows(mapped, rows), *options), count, size)
    else:
        compiled = _compiled(function, options, varying, batching == "loop")
        eager = batch and not tracing()
        result = _in_shards(compiled, mapped, shared, item_bytes) if eager else compiled(mapped, shared)
    return jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), result) if batch else result


def result_bytes(function: Callable[..., Any], *options: Hashable, **arguments: Argument) -> int:
    """The size of what :func:`map_problems` would return. Nothing is computed."""
    batch, varying, mapped, shared = _arranged(arguments)
    result = _compiled(function, options, varying, False).eval_shape(_abstract(mapped, math.prod(batch)), shared)
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(result))


def _arranged(arguments: dict[str, Argument], share: bool = True) -> tuple[Shape, tuple[bool, ...], Any, Any]:
    """The batch, which arguments vary over it, those with the batch as one axis, and the others with none."""
    batch, pairs = common_batch(**{name: shape for name, (_, shape) in arguments.items()}), arguments.values()
    if not batch:
        return batch, (False,) * len(pairs), [], [tree for tree, _ in pairs]
    # What all problems share is passed once, so the work on it alone is not repeated.
    varying = tuple((own == batch or math.prod(own) != 1) and bool(jax.tree.leaves(tree)) for tree, own in pairs)
    if not (share and any(varying)):
        varying = (True,) * len(pairs)
    mapped, shared = [], []
    for flag, (tree, own) in zip(varying, pairs, strict=True):
        if flag:
            mapped.append(jax.tree.map(functools.partial(_flattened, own=own, batch=batch), tree))
        else:
            shared.append(_rows(tree, (0,) * len(own)) if own else tree)
    return batch, varying, mapped, shared


class _Repeated:
    """An array broadcast to a batch and flattened, of which only the rows that are asked for get copied."""

    def __init__(self, view: np.ndarray, batch: Shape) -> None:
        self.view, self.batch, self.dtype, self.nbytes = view, batch, view.dtype, view.nbytes
        self.shape = (math.prod(batch), *view.shape[len(batch) :])

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.view[np.unravel_index(np.arange(*rows.indices(self.shape[0])), self.batch)]


def _flattened(leaf: Any, own: Shape, batch: Shape) -> Any:
    core = np.shape(leaf)[len(own) :]
    view = array_module().broadcast_to(leaf, batch + core)
    return view.reshape(math.prod(batch), *core) if tracing() or own == batch else _Repeated(view, batch)


def _rows(tree: T, rows: Any) -> T:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def _abstract(mapped: Any, count: int) -> Any:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape[1:]), leaf.dtype), mapped)


def _count_and_size(mapped: Any, item_bytes: int | None) -> tuple[int, int]:
    """The length of the leading axis, and that of a shard."""
    leaves = jax.tree.leaves(mapped)
    count = leaves[0].shape[0]
    item_bytes = max(1, item_bytes or sum(leaf.nbytes for leaf in leaves) // max(count, 1))
    return count, shard_size(count, item_bytes, least=max(1, _LEAST_SHARD_BYTES // item_bytes)) if count > 1 else 1


@functools.lru_cache(maxsize=1024)
def _compiled(
    function: Callable[..., Any], options: tuple[Hashable, ...], varying: tuple[bool, ...], loop: bool
) -> Any:
    """A jitted function of two lists: the arguments that vary by problem, and those that all problems share."""

    def solve(mapped: list[Any], shared: list[Any]) -> Any:
        def one(own: Iterable[Any]) -> Any:
            sources = iter(shared), iter(own)
            return function(*(next(sources[flag]) for flag in varying), *options)

        return one(()) if not any(varying) else lax.map(one, mapped) if loop else jax.vmap(one)(mapped)

    solve.__name__ = getattr(function, "__name__", "solve")
    return jax.jit(solve)


@functools.lru_cache(maxsize=1024)
def _outermost(compiled: Any, mesh: Mesh | None) -> Any:
    """The program of an eager call. On a mesh, each device runs it on its own shard and sends the others nothing."""
    if mesh is None:
        return jit(compiled)
    split, whole = PartitionSpec(AXIS), PartitionSpec()
    # The check would refuse a loop whose carry starts alike on every device, and then comes to differ.
    return jax.jit(jax.shard_map(jit(compiled), mesh=mesh, in_specs=(split, whole), out_specs=split, check_vma=False))


def _in_shards(compiled: Any, mapped: Any, shared: Any, item_bytes: int | None) -> Any:
    count, size = _count_and_size(mapped, item_bytes)
    if size < count and (mesh := device_mesh()) is not None:
        return _on_mesh(_outermost(compiled, mesh), mesh, mapped, shared, count, size)
    program = _outermost(compiled, None)
    if size < count:
        # Trace and copy once, before the threads start.
        program.eval_shape(_abstract(mapped, size), shared)
        shared = jax.device_put(shared)
    return map_slices(lambda rows: program(_rows(mapped, rows), shared), count, size, equal=True)


def _on_mesh(program: Any, mesh: Mesh, mapped: Any, shared: Any, count: int, size: int) -> Any:
    """In rounds of a shard for each device. A lone round is filled up with copies of the last problem."""
    width = mesh.size * min(size, -(-count // mesh.size))
    spare, shared = max(width - count, 0), jax.device_put(shared, NamedSharding(mesh, PartitionSpec()))

    def filled(leaf: np.ndarray) -> np.ndarray:
        return np.concatenate([leaf, leaf[-1:].repeat(spare, 0)]) if spare else leaf

    def one_round(rows: slice) -> Any:
        own = jax.device_put(jax.tree.map(filled, _rows(mapped, rows)), NamedSharding(mesh, PartitionSpec(AXIS)))
        return _rows(jax.device_get(program(own, shared)), slice(width - spare))

    return map_slices(one_round, count, width, equal=True, alone=True)
