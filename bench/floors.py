"""The floor of a workload: the time of the work that its method cannot avoid, done bare on all cores."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from threadpoolctl import threadpool_limits

from jbayes._core import variates

# XLA's code for rows of this length is the fastest that was found: up to twice as fast as for one long vector.
_BLOCK, _STEPS = (16, 128), 500


def _seconds(task: Callable[[int], Any], count: int, cores: int | None = None) -> float:
    """The least of five times for ``count`` calls, shared among the cores."""
    workers, times = cores or os.cpu_count() or 1, []

    def worker(first: int) -> None:
        with jax.enable_x64():
            for index in range(first, count, workers):
                task(index)

    with threadpool_limits(1), ThreadPoolExecutor(workers) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(worker, range(workers)))
            times.append(time.perf_counter() - start)
    return min(times)


def _grams(count: int, shape: tuple[int, ...], decompose: bool, cores: int | None = None) -> float:
    """The products of ``count`` blocks of rows, which come from memory, and their eigenvectors."""
    blocks = np.random.default_rng(0).normal(size=(count, *shape))

    def task(index: int) -> Any:
        gram = blocks[index].mT @ blocks[index]
        return np.linalg.eigh(gram[..., 1:, 1:]) if decompose else gram

    return _seconds(task, count, cores)


def _projections() -> float:
    rng = np.random.default_rng(0)
    targets, basis = rng.normal(size=(100, 1000, 200)), rng.normal(size=(200, 11))
    return _seconds(lambda index: (targets[index] @ basis, np.vecdot(targets[index], targets[index])), len(targets))


def _in_cache(count: float, block: Callable[[Any], Any]) -> float:
    """The time for ``count`` numbers, made as a chain makes them: a small block at each step of one compiled loop."""

    def step(index: Any, total: Any) -> Any:
        return total + block(index)

    run = jax.jit(lambda: jax.lax.fori_loop(0, _STEPS, step, np.zeros(_BLOCK)))
    return _seconds(lambda _: run().block_until_ready(), 8) * count / (8 * _STEPS * math.prod(_BLOCK))


def _noise(count: float, draw: Callable[..., Any] = variates.normal) -> float:
    return _in_cache(count, lambda index: draw(variates.fold_in(jax.random.key(0), index), _BLOCK))


def _logistic_terms(count: float) -> float:
    logits = np.random.default_rng(0).normal(size=_BLOCK)
    return _in_cache(count, lambda index: jax.nn.softplus(logits + index / _STEPS))


def _kept(draws: Any) -> int:
    return draws["coef"][..., 0].size


# From jbayes's result, the floor in seconds. A Gamma or an inverse Gaussian variate takes two random numbers.
FLOORS: dict[str, Callable[[Any], float]] = {
    "E1": lambda _: _grams(50, (200, 200, 11), True),
    "E2": lambda _: _projections(),
    "E3": lambda _: _grams(400, (2500, 101), False),
    "E4": lambda _: _grams(1000, (200, 11), True, cores=1) / 1000,
    "M1": lambda _: _noise(1024 * 3000 * 11, variates.proposal_noise),
    "G1": lambda draws: _noise(_kept(draws) * 14),
    "G2": lambda draws: _noise(_kept(draws) * 32),
    "G3": lambda draws: _logistic_terms(_kept(draws) * 532),
    "B2": lambda draws: _noise(_kept(draws) * 8),
}
