"""How time and memory grow: jbayes against itself, on one core or on a tenth of the work."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jbayes as jb
from bench import batches, harness
from bench.harness import Contest, Side, Workload

_BUDGET_MB, _CHUNK_ROWS, _COLUMNS = 200, 250_000, 20
# Ten times the work may take twelve times as long.
_TENFOLD = (round(10 / 12, 2),)


def _on_cores() -> Side:
    x, y = batches.data_sets(batches.student, 1000)
    return Side(lambda: batches.sample_each(batches.student, x, y), lambda draws: int(draws.converged.sum()))


def cores() -> Contest:
    """Threads that exist already keep their cores, so one core needs a new process."""

    def peers() -> list[Side]:
        code = (
            f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]); import bench.scale as s; s.serve()"
        )
        child = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

        def run() -> Any:
            print(file=child.stdin, flush=True)
            return json.loads(child.stdout.readline())

        return [Side(run, lambda found: found["converged"], "one core")]

    def check(ours: Any, theirs: Any) -> None:
        np.testing.assert_allclose(ours["beta"].mean(), theirs["mean"], rtol=2e-3)

    return Contest(_on_cores(), peers, check, turns=9)


def serve() -> None:
    side = _on_cores()
    for _ in sys.stdin:
        draws = side.run()
        print(json.dumps({"converged": side.work(draws), "mean": draws["beta"].mean()}), flush=True)


def streamed() -> Contest:
    """Making the chunks is timed too, so they are cheap: a few blocks of rows, copied and shifted."""
    rng = np.random.default_rng(0)
    blocks, coef = rng.normal(size=(4, _CHUNK_ROWS, _COLUMNS + 1)), rng.normal(size=_COLUMNS)
    signals = blocks[..., 1:] @ coef + blocks[..., 0]

    def fit(rows: int) -> Any:
        shifts = enumerate(np.linspace(0, 1, rows // _CHUNK_ROWS))
        chunks = ((blocks[k % 4, :, 1:] + shift, signals[k % 4] + shift * coef.sum()) for k, shift in shifts)
        state = jb.regression.stream(_COLUMNS).update_from(chunks)
        return state.weight, state.fit()

    def check(*results: Any) -> None:
        for _, found in results:
            np.testing.assert_allclose([*found.coef, found.beta], [*coef, 1], atol=0.006)

    ours = Side(lambda: fit(50_000_000), lambda result: result[0], allowed=lambda _: 2000)
    return Contest(ours, lambda: [Side(lambda: fit(5_000_000), ours.work, "a tenth")], check)


def tenfold(run_at: Callable[[int], Callable[[], jb.Draws]], size: int) -> Contest:
    """The memory allowed is that of the process after a tenth of the work, plus the budget and the results."""
    small, large = run_at(size // 10), run_at(size)
    small()
    before = harness.peak_megabytes()

    def allowed(draws: jb.Draws) -> float:
        return before + _BUDGET_MB + sum(value.nbytes for value in draws.values()) / 1e6

    def check(*results: jb.Draws) -> None:
        for draws in results:
            assert np.all(draws.converged)
            np.testing.assert_allclose(draws["beta"].mean(), 1, atol=0.35)

    return Contest(
        Side(large, lambda _: size, allowed=allowed), lambda: [Side(small, lambda _: size // 10, "a tenth")], check
    )


def _with_sets(count: int) -> Callable[[], jb.Draws]:
    data = batches.data_sets(batches.gaussian, count)
    return lambda: batches.sample_each(batches.gaussian, *data, max_memory=1e6 * _BUDGET_MB)


def _with_one(rows: int, chains: int) -> Callable[[], jb.Draws]:
    """Every step reads every row, and the number of steps is fixed."""
    (x,), (y,) = batches.data_sets(batches.student, 1, rows)
    options = dict(num_chains=chains, num_warmup=100, num_draws=300, max_memory=1e6 * _BUDGET_MB)
    return lambda: jb.sample(jax.random.key(0), jb.from_numpyro(batches.student, x, y), **options)


WORKLOADS = [
    Workload("S1", "B1 on two cores", "data sets/s", (1.6,), cores),
    Workload("S2", "A regression streamed over 50,000,000 × 20", "rows/s", _TENFOLD, streamed),
    Workload("S3", "B2 with 10,000 data sets", "data sets/s", _TENFOLD, lambda: tenfold(_with_sets, 10_000)),
    Workload(
        "S4",
        "One Student-t regression, 10,000 chains",
        "chains/s",
        _TENFOLD,
        lambda: tenfold(lambda n: _with_one(100, n), 10_000),
    ),
    Workload(
        "S5",
        "The same, 16 chains and 100,000 rows",
        "rows/s",
        _TENFOLD,
        lambda: tenfold(lambda n: _with_one(n, 16), 100_000),
    ),
]
