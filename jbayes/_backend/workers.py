"""Spreading eager work over every device, and over every core of a CPU."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import TracebackType
from typing import Any, TypeVar

import jax
import numpy as np

from jbayes._backend.cpu.lapack import unblocked
from jbayes._core.platform import on_cpu
from jbayes._core.precision import float_dtype, precision_scope, tracing

T = TypeVar("T")

# A CPU piece should stay in cache; an accelerator wants as much as it can hold.
_CPU_PIECE_BYTES = 4 << 20
_ACCELERATOR_PIECE_BYTES = 1 << 30
# The ``device`` of a worker thread. The other lanes are busy, so whatever it starts stays on its own.
_worker = threading.local()


def worker_devices() -> list[Any]:
    """The device of each worker thread. A lone CPU device runs one program per core, so it is listed that often."""
    if hasattr(_worker, "device"):
        return [_worker.device]
    devices = jax.local_devices()
    if len(devices) > 1 or not on_cpu():
        return list(devices)
    return list(devices) * _cores()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def piece_bytes() -> int:
    return _CPU_PIECE_BYTES if on_cpu() else _ACCELERATOR_PIECE_BYTES


def piece_size(count: int, item_bytes: int, least: int = 1, budget: float = np.inf) -> int:
    """How many of ``count`` items go in a piece, so that pieces are small, even, and the same number per lane.

    Work is not cut into pieces of fewer than ``least`` items merely to occupy more lanes. The pieces that run at once
    take about ``budget`` bytes at most.
    """
    largest = max(1, int(min(piece_bytes(), budget / len(worker_devices()))) // max(item_bytes, 1))
    if count <= min(least, largest):
        return max(count, 1)
    width = max(1, min(len(worker_devices()), count // min(least, largest)))
    rounds = max(1, -(-count // (largest * width)))
    size = max(1, -(-count // (rounds * width)))
    # A multiple of 16 fills whole vector registers.
    return size if size < 128 or size >= count else -(-size // 16) * 16


class Workers:
    """Threads that run pieces in the creating thread's precision. Piece ``i`` always meets the same device.

    With ``alone``, the creating thread runs them all.
    """

    def __init__(self, alone: bool = False) -> None:
        self.devices = worker_devices()[: 1 if alone else None]
        self._dtype = float_dtype()
        self._pool = ThreadPoolExecutor(len(self.devices))

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._pool.shutdown(cancel_futures=True)

    def device(self, index: int) -> Any:
        return self.devices[index % len(self.devices)]

    def map(self, task: Callable[[int], T], count: int) -> list[T]:
        """``[task(0), ..., task(count - 1)]``, each finished."""

        def run(index: int) -> T:
            with precision_scope(self._dtype), jax.default_device(self.device(index)):
                return jax.block_until_ready(task(index))

        def in_lane(index: int) -> T:
            _worker.device = self.device(index)
            return run(index)

        if count == 1 or len(self.devices) == 1:
            return [run(index) for index in range(count)]
        return list(self._pool.map(in_lane, range(count)))


def map_pieces(function: Callable[..., T], mapped: Sequence[Any], *shared: Any, item_bytes: int | None = None) -> T:
    """``function(*mapped, *shared)``, computed in pieces along the leading axis of the ``mapped`` pytrees.

    ``function`` is jitted and treats the entries of that axis independently. Every piece has one shape, so it compiles
    once. ``item_bytes`` is the working memory of one entry, by default the size of its input. An eager call returns
    NumPy arrays.
    """
    if tracing():
        return function(*mapped, *shared)
    function, (count, size) = _unblocked(function), _count_and_size(mapped, item_bytes)
    if size >= count:
        return jax.tree.map(np.array, function(*jax.tree.map(lambda leaf: leaf[:], tuple(mapped)), *shared))

    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((size, *leaf.shape[1:]), leaf.dtype), tuple(mapped))
    outputs = jax.eval_shape(function, *shapes, *shared)
    result = jax.tree.map(lambda out: np.empty((count, *out.shape[1:]), out.dtype), outputs)

    with Workers() as workers:
        copies = {device: jax.device_put(shared, device) for device in set(workers.devices)}

        def task(index: int) -> None:
            # The last piece steps back to keep its shape, and stores only the entries that are its own.
            first = index * size
            start = min(first, count - size)
            piece = jax.tree.map(lambda leaf: leaf[start : start + size], tuple(mapped))
            outputs = function(*piece, *copies[workers.device(index)])
            for whole, part in zip(jax.tree.leaves(result), jax.tree.leaves(outputs), strict=True):
                whole[first : start + size] = np.asarray(part)[first - start :]

        workers.map(task, -(-count // size))
    return result


@functools.lru_cache(maxsize=1024)
def _unblocked(function: Callable[..., T]) -> Callable[..., T]:
    return jax.jit(unblocked(function))


def map_on_host(function: Callable[..., T], mapped: Sequence[Any], item_bytes: int | None = None) -> T:
    """``function(*mapped)`` in NumPy, computed in pieces along the leading axis of the ``mapped`` pytrees."""
    count, size = _count_and_size(mapped, item_bytes)

    def task(index: int) -> T:
        with np.errstate(all="ignore"):
            return function(*jax.tree.map(lambda leaf: leaf[index * size : (index + 1) * size], tuple(mapped)))

    if size >= count:
        return task(0)
    with Workers() as workers:
        return jax.tree.map(lambda *leaves: np.concatenate(leaves), *workers.map(task, -(-count // size)))


def _count_and_size(mapped: Sequence[Any], item_bytes: int | None) -> tuple[int, int]:
    """The length of the leading axis, and that of a piece."""
    leaves = jax.tree.leaves(mapped)
    count = len(leaves[0])
    item_bytes = item_bytes or sum(leaf.nbytes for leaf in leaves) // max(count, 1)
    # Starting threads costs about as much as working through this many bytes.
    return count, piece_size(count, item_bytes, least=max(1, (1 << 18) // max(item_bytes, 1))) if count > 1 else 1
