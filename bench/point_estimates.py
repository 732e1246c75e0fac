"""The lasso and least absolute deviations against scikit-learn, which runs at its default tolerances."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import jbayes as jb
from bench.harness import Contest, Side, Workload

# scikit-learn's lasso divides the squares by the number of rows, so this is its alpha, and the penalty per row.
_ALPHA = 0.1


def data(batch: tuple[int, ...], rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(*batch, rows, columns)), rng.normal(size=(*batch, columns))
    return x, (x @ weights[..., None])[..., 0] + rng.normal(size=(*batch, rows))


def loop(make: Callable[[], Any], x: np.ndarray, y: np.ndarray, count: int) -> Callable[[], list[Any]]:
    """Fit the first ``count`` problems one by one. The rate does not depend on how many there are."""
    xs, ys = x.reshape(-1, *x.shape[-2:])[:count], y.reshape(-1, y.shape[-1])[:count]
    return lambda: [make().fit(*problem) for problem in zip(xs, ys, strict=True)]


def agree(tolerance: float, ours: Any, theirs: list[Any]) -> None:
    assert np.all(ours.converged)
    found = np.column_stack([np.ravel(ours.intercept), np.atleast_2d(ours.coef)])[: len(theirs)]
    np.testing.assert_allclose(found, [[fit.intercept_, *fit.coef_] for fit in theirs], rtol=0, atol=tolerance)


def count_fits(fit: Any) -> int:
    return np.size(fit.converged)


def lasso(batch: tuple[int, ...], rows: int, columns: int) -> Contest:
    x, y = data(batch, rows, columns)

    def peer(label: str, **options: Any) -> list[Side]:
        from sklearn.linear_model import Lasso

        return [Side(loop(functools.partial(Lasso, _ALPHA, **options), x, y, 1000), len, label)]

    ours = functools.partial(jb.regression.map_estimate, x, y, _ALPHA * rows, prior="laplace", standardize=False)
    # The peer stops at a relative duality gap of 1e-4, which is all that its coefficients can be held to.
    return Contest(
        Side(ours, count_fits),
        functools.partial(peer, "Lasso"),
        functools.partial(agree, 2e-3),
        functools.partial(peer, "Lasso with precompute=True", precompute=True),
    )


def lad(batch: tuple[int, ...], rows: int, columns: int, solver: str) -> Contest:
    x, y = data(batch, rows, columns)

    def peers() -> list[Side]:
        from sklearn.linear_model import QuantileRegressor

        make = functools.partial(QuantileRegressor, alpha=0, solver=solver)
        return [Side(loop(make, x, y, 300), len, f"QuantileRegressor ({solver})", once=True)]

    return Contest(Side(lambda: jb.regression.lad(x, y), count_fits), peers, functools.partial(agree, 1e-6))


# Each LAD workload meets the faster of the peer's two HiGHS solvers at its size.
WORKLOADS = [
    Workload(name, title, "fits/s", (mark,), functools.partial(*build))
    for name, title, mark, build in [
        ("L1", "1,000 lassos, each 100 × 10", 10, (lasso, (1000,), 100, 10)),
        ("L2", "One lasso, 5,000 × 200", 1, (lasso, (), 5000, 200)),
        ("L3", "1,000 LAD fits, each 100 × 10", 10, (lad, (1000,), 100, 10, "highs")),
        ("L4", "One LAD fit, 5,000 × 200", 1, (lad, (), 5000, 200, "highs-ipm")),
    ]
]
