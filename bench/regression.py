"""Evidence-optimised regression against scikit-learn's BayesianRidge, with default settings on both sides."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

import jbayes as jb
from bench.harness import Contest, Side, Workload

# The peer's loop runs over this many of the problems. Its rate does not depend on how many there are.
_PEER_PROBLEMS = 3000


def contest(x_batch: tuple[int, ...], y_batch: tuple[int, ...], rows: int, columns: int) -> Contest:
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(*x_batch, rows, columns)), rng.normal(size=(*y_batch, columns))
    y = (x @ weights[..., None])[..., 0] + rng.normal(size=(*y_batch, rows))
    count = min(_PEER_PROBLEMS, *y_batch) if y_batch else 1
    xs, ys = np.broadcast_to(x, (*(y_batch or (1,)), rows, columns))[:count], y.reshape(-1, rows)[:count]

    def peers() -> list[Side]:
        from sklearn.linear_model import BayesianRidge

        def loop() -> list[Any]:
            return [BayesianRidge().fit(*problem) for problem in zip(xs, ys, strict=True)]

        return [Side(loop, len, "BayesianRidge", once=count * rows > 10_000)]

    def check(ours: Any, theirs: list[Any]) -> None:
        # The peer neither scales the columns nor counts the intercept, so the two differ by a little of a posterior sd.
        assert np.all(ours.converged)
        np.testing.assert_allclose(
            ours.coef.reshape(-1, columns)[:count], [fit.coef_ for fit in theirs], atol=0.3 / rows**0.5
        )
        np.testing.assert_allclose(np.ravel(ours.beta)[:count], [fit.alpha_ for fit in theirs], rtol=2 / rows)

    return Contest(Side(lambda: jb.regression.fit(x, y), lambda fit: np.size(fit.beta)), peers, check)


WORKLOADS = [
    Workload(name, title, "fits/s", marks, functools.partial(contest, *shapes))
    for name, title, marks, shapes in [
        ("E1", "10,000 regressions, each 200 × 10", (30, 60), ((10_000,), (10_000,), 200, 10)),
        ("E2", "100,000 targets on one 200 × 10 design", (300, 600), ((), (100_000,), 200, 10)),
        ("E3", "One regression, 1,000,000 × 100", (10, 15), ((), (), 1_000_000, 100)),
        ("E4", "One regression, 200 × 10", (1, 2), ((), (), 200, 10)),
    ]
]
