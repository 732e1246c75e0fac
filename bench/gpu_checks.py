"""Answers that are known in closed form or by quadrature, computed along the paths that a GPU takes."""

from __future__ import annotations

import functools
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from scipy import special, stats

import jbayes as jb

_RNG = np.random.default_rng(0)
_X = _RNG.normal(size=(60, 3))
_Y = _X @ [1.0, 0.0, -0.5] + _RNG.normal(size=(33, 60))
_COVARIANCE = np.linalg.inv(np.eye(3) + _X.T @ _X)
_MEANS, _SDS = _Y @ _X @ _COVARIANCE, np.sqrt(np.diag(_COVARIANCE))


def _linear() -> jb.Target:
    return jb.Model(w=dist.Normal(0.0, 1.0).expand([3]), y=lambda w, X: dist.Normal(X @ w, 1.0)).condition(X=_X)


def _require_moments(draws: Any, mean: Any, sd: Any) -> None:
    """Within 4 Monte Carlo errors that are not large."""
    for found, error, expected in (
        (draws.mean((0, 1)), jb.diagnostics.mcse_mean(draws), mean),
        (draws.std((0, 1)), jb.diagnostics.mcse_sd(draws), sd),
    ):
        assert np.all(error < 0.05 * np.asarray(sd)), f"the Monte Carlo error is {error}"
        assert np.all(np.abs(found - expected) < 4 * error), f"{found} should be {expected}, within 4 × {error}"


def _regression(kernel: Callable[[], Any], dtype: Any) -> None:
    draws = jb.sample(jax.random.key(0), _linear().condition(y=_Y[0]), kernel=kernel(), dtype=dtype)
    assert draws["w"].dtype == dtype, f"the draws are {draws['w'].dtype}"
    _require_moments(draws["w"], _MEANS[0], _SDS)


def _shared_design() -> None:
    key, batch = jax.random.key(0), _linear().condition_each(y=_Y)
    with tempfile.TemporaryDirectory() as folder:
        draws = jb.sample(key, batch, checkpoint=folder)
    assert np.all(np.abs(draws["w"].mean((1, 2)) - _MEANS) < 5 * _SDS / np.sqrt(1000)), "a mean is off"
    np.testing.assert_array_equal(jb.sample(key, batch)["w"], draws["w"])
    exact = stats.multivariate_normal(np.zeros(60), np.eye(60) + _X @ _X.T).logpdf(_Y)
    np.testing.assert_allclose(jb.evidence.compute(key, batch).log_evidence, exact, rtol=1e-10)
    fit = jb.regression.fit(np.tile(_X, (33, 1, 1)), _Y, alpha=1.0, beta=1.0, intercept=False, standardize=False)
    np.testing.assert_allclose(fit.log_evidence, exact, rtol=1e-10)


def _logistic_batch() -> None:
    model = jb.Model(a=dist.Normal(0.0, 2.0), y=lambda a: dist.Bernoulli(logits=a))
    y, grid = _Y[:, :20] > 0.5, np.linspace(-8, 8, 2001)
    weights = special.softmax(stats.binom.logpmf(y.sum(1)[:, None], 20, special.expit(grid)) - grid**2 / 8, axis=1)
    table = jb.sample(jax.random.key(0), model.condition_each(y=y), dtype=np.float32).summary()
    assert np.all(np.abs(table["mean"] - weights @ grid) < 5 * table["mcse_mean"]), "a mean is off"


def _forecast() -> None:
    model = jb.Model(x=lambda n: dist.GaussianRandomWalk(1.0, n), y=lambda x: dist.Normal(x, 0.5))
    draws = {"x": np.tile([1.0, 3.0], (10_000, 1))}
    table = model.condition(n=2, y=[1.0, 3.0]).predict_intervals(jax.random.key(0), draws, n=5, lengthen="x")["y"][2:]
    sd = np.sqrt(0.25 + np.arange(1, 4))
    # In sds, the Monte Carlo error is 0.01 for the mean and 0.027 for an end of the interval.
    assert np.all(np.abs(table["mean"] - 3) < 0.04 * sd), "a mean is off"
    assert np.all(np.abs(table["upper"] - 3 - 1.96 * sd) < 0.11 * sd), "an interval is off"


def _rounding_is_noticed() -> None:
    y = np.random.default_rng(1).standard_cauchy(10**6)
    target = jb.Model(m=dist.Normal(), y=lambda m: dist.Cauchy(m, 1.0)).condition(y=y)
    options = dict(kernel=jb.mcmc.random_walk(), num_chains=4, num_warmup=0, num_draws=2, thin=1, init={"m": 0.0})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jb.sample(jax.random.key(0), target, dtype=np.float32, **options)
    assert any("differences of the log" in str(own.message) for own in caught), "there was no PrecisionWarning"


CHECKS: dict[str, Callable[[], None]] = {
    "A regression by its plan, in float64": functools.partial(_regression, lambda: None, np.float64),
    "The same in float32": functools.partial(_regression, lambda: None, np.float32),
    "The same by HMC in float32": functools.partial(_regression, jb.mcmc.hmc, np.float32),
    "A batch on one design: draws, checkpoint and evidence": _shared_design,
    "A batch of logistic models in float32": _logistic_batch,
    "A forecast's intervals": _forecast,
    "The warning that float32 is too coarse for a million rows": _rounding_is_noticed,
}
