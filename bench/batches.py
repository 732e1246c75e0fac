"""One model and a thousand data sets, against NumPyro's NUTS on each."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

import jbayes as jb
from bench import nuts
from bench.batch_peer import nuts_on_each
from bench.harness import Contest, Side, Workload

# The peer's shortest runs that bring nearly every data set to an ESS of 400, and the best width of its vmap.
_WARMUP, _DRAWS, _WIDTH = 200, 750, 100
# The slower variants of the peer run on this many of the data sets.
_FEW = 200


def _regression(noise: Callable[..., Any], x: Any, y: Any) -> None:
    beta = numpyro.sample("beta", dist.Gamma(2.0, 2.0))
    coef = numpyro.sample("coef", dist.Normal(0.0, 2.0).expand([x.shape[1]]))
    numpyro.sample("y", noise(x @ coef, beta**-0.5), obs=y)


def student(x: Any, y: Any) -> None:
    _regression(functools.partial(dist.StudentT, 4.0), x, y)


def gaussian(x: Any, y: Any) -> None:
    _regression(dist.Normal, x, y)


def logistic(x: Any, y: Any) -> None:
    coef = numpyro.sample("coef", dist.Normal(0.0, 2.0).expand([x.shape[1]]))
    numpyro.sample("y", dist.Bernoulli(logits=x @ coef), obs=y)


def data_sets(model: Callable[..., None], count: int, rows: int = 100) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    if model is logistic:
        x, coef = rng.normal(size=(count, rows, 24)), rng.normal(0, 0.4, (count, 24, 1))
        return x, 1 * (rng.logistic(size=(count, rows)) < (x @ coef)[..., 0])
    x, coef = rng.normal(size=(count, rows, 5)), rng.normal(size=(count, 5, 1))
    return x, (x @ coef)[..., 0] + (
        rng.standard_t(4, (count, rows)) if model is student else rng.normal(size=(count, rows))
    )


def sample_each(model: Callable[..., None], x: np.ndarray, y: np.ndarray, **options: Any) -> jb.Draws:
    return jb.sample(jax.random.key(0), jb.from_numpyro(model, x[0], y[0]).condition_each(x=x, y=y), **options)


def finished(draws: Any) -> int:
    """How many data sets have an ESS of 400."""
    return sum(nuts.smallest_ess({name: draws[name][k] for name in draws}) >= 400 for k in range(len(draws["coef"])))


def contest(model: Callable[..., None], draws: int = _DRAWS, best_width: int = _WIDTH) -> Contest:
    x, y = data_sets(model, 1000)

    def side(count: int, warmup: int, width: int | None, label: str) -> Side:
        return Side(nuts_on_each(model, (x[:count], y[:count]), warmup, draws, width), finished, label, once=True)

    def check(ours: Any, theirs: Any) -> None:
        """Differences of means and sds, in Monte Carlo errors, look like standard normal numbers."""
        assert ours.converged.all()
        mine, other = (
            jb.diagnostics.summary({name: draws[name][: len(theirs["coef"])] for name in theirs}, batched=True)
            for draws in (ours, theirs)
        )
        for column in ("mean", "sd"):
            z = (mine[column] - other[column]) / np.hypot(mine[f"mcse_{column}"], other[f"mcse_{column}"])
            assert z.abs().max() < 5.5, f"a {column} is {z.abs().max():.1f} errors off"
            assert abs(z.mean()) < 5 / len(z) ** 0.5, f"the {column}s are off by {z.mean():.2f} errors on average"

    return Contest(
        Side(lambda: sample_each(model, x, y), finished),
        lambda: [side(len(x), _WARMUP, best_width, "NUTS under vmap"), side(_FEW, _WARMUP, None, "in a loop")],
        check,
        lambda: [side(_FEW, 1000, best_width, "under vmap with 1,000 warm-up steps")],
    )


WORKLOADS = [
    Workload(
        "B1", "1,000 Student-t regressions, each 100 × 5, to ESS 400", "data sets/s", (5,), lambda: contest(student)
    ),
    Workload("B2", "The same with Gaussian noise", "data sets/s", (20,), lambda: contest(gaussian)),
    Workload("B3", "1,000 logistic regressions, each 100 × 24", "data sets/s", (), lambda: contest(logistic, 1100, 25)),
]
