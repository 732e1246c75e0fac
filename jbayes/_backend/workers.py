"""Spreading eager work over every device, and over every core of a CPU."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import TracebackType
from typing import Any, TypeVar

import jax

from jbayes._backend.cpu.blas import one_blas_thread
from jbayes._core.platform import on_cpu
from jbayes._core.precision import float_dtype, precision_scope

T = TypeVar("T")

# The ``device`` of a worker thread. The other workers are busy, so whatever it starts stays on its own.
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


class Workers:
    """Threads that run tasks in the creating thread's precision. Task ``i`` always meets the same device.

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
        several = len(set(self.devices)) > 1

        def run(index: int) -> T:
            # JAX traces a function anew under another default device, so none is set where there is no choice.
            placed = jax.default_device(self.device(index)) if several else contextlib.nullcontext()
            with precision_scope(self._dtype), placed:
                return jax.block_until_ready(task(index))

        def in_worker(index: int) -> T:
            _worker.device = self.device(index)
            return run(index)

        if count == 1 or len(self.devices) == 1:
            return [run(index) for index in range(count)]
        with one_blas_thread():
            return list(self._pool.map(in_worker, range(count)))
