"""Cutting a batch into shards, and running host code on each of them in the worker threads."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jbayes._backend.compiling import VECTOR_WIDTH
from jbayes._backend.workers import Workers, worker_devices
from jbayes._core.platform import on_cpu

# A shard should stay in a CPU's cache, whereas an accelerator wants as much as it can hold.
_CPU_SHARD_BYTES = 4 << 20
_ACCELERATOR_SHARD_BYTES = 1 << 30
# From this size on, rounding a shard up to whole vector registers adds little to it.
_LEAST_ROUNDED = 8 * VECTOR_WIDTH


def shard_bytes() -> int:
    """The working memory that suits one shard."""
    return _CPU_SHARD_BYTES if on_cpu() else _ACCELERATOR_SHARD_BYTES


def shard_size(count: int, item_bytes: int, least: int = 1) -> int:
    """How many of ``count`` items go in a shard, so that shards are small, even, and the same number per worker.

    Work is not cut into shards of fewer than ``least`` items merely to occupy more workers.
    """
    largest = max(1, shard_bytes() // max(item_bytes, 1))
    if count <= min(least, largest):
        return max(count, 1)
    width = max(1, min(len(worker_devices()), count // min(least, largest)))
    rounds = max(1, -(-count // (largest * width)))
    size = max(1, -(-count // (rounds * width)))
    return size if size < _LEAST_ROUNDED or size >= count else -(-size // VECTOR_WIDTH) * VECTOR_WIDTH


def map_slices(task: Callable[[slice], Any], count: int, size: int, *, equal: bool = False, alone: bool = False) -> Any:
    """``task(rows)`` for each slice of ``size`` out of ``count`` rows, joined in NumPy arrays.

    Each array of a result leads with the slice's rows. With ``equal``, the last slice steps back to be as long as the
    others, so that it compiles nothing new. With ``alone``, this thread runs them all. NumPy warns of no NaN.
    """
    if size >= count:
        with np.errstate(all="ignore"):
            return jax.tree.map(_writable, task(slice(0, count)))
    joined: list[Any] = []
    lock = threading.Lock()

    def run(index: int) -> None:
        first, stop = index * size, min((index + 1) * size, count)
        start = stop - size if equal else first
        with np.errstate(all="ignore"):
            parts = jax.tree.map(np.asarray, task(slice(start, stop)))
        with lock:
            if not joined:
                joined.append(jax.tree.map(lambda part: np.empty((count, *part.shape[1:]), part.dtype), parts))
        for whole, part in zip(jax.tree.leaves(joined), jax.tree.leaves(parts), strict=True):
            np.copyto(whole[first:stop], part[first - start :], casting="safe")

    with Workers(alone) as workers:
        workers.map(run, -(-count // size))
    return joined[0]


def map_indices(task: Callable[[int], Any], count: int) -> Any:
    """``task(index)`` for each index below ``count``, stacked. A worker takes the next index when it is free."""
    return map_slices(lambda rows: jax.tree.map(lambda leaf: np.asarray(leaf)[None], task(rows.start)), count, 1)


def _writable(leaf: Any) -> np.ndarray:
    return leaf if isinstance(leaf, np.ndarray) and leaf.flags.writeable else np.array(leaf)
