"""The estimators under jit, vmap, grad and export."""

import functools

import jax
import numpy as np
import pytest

from jbayes.regression import lad, least_squares, map_estimate

PAIRINGS = [(noise, prior) for noise in ("gaussian", "laplace") for prior in ("gaussian", "laplace")]
X, Y = np.arange(6.0), np.array([1.1, 2.9, 5.2, 6.8, 9.1, 10.9])
every_estimator = pytest.mark.parametrize(
    "name", [least_squares, lad, *PAIRINGS], ids=lambda n: getattr(n, "__name__", None) or "-".join(n)
)


def estimate(name, x, y, weights, penalty=2.0, **options):
    if callable(name):
        return name(x, y, weights=weights, **options)
    return map_estimate(x, y, penalty, noise=name[0], prior=name[1], weights=weights, **options)


def problem(count=12, width=3):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, width))
    return x, x[:, 0] - 2 * x[:, 1] + rng.normal(size=count) / 2, rng.uniform(0.5, 1.5, count)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape"),
    [(name, (12, 3)) for name in [least_squares, lad, *PAIRINGS]] + [(PAIRINGS[0], (4, 6))],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_gradients_match_finite_differences(name, shape):
    point = (*problem(*shape), np.float64(2.0))
    rng = np.random.default_rng(1)

    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1, 2, 3))
    def score(*arguments):
        fit = estimate(name, *arguments)
        return fit.coef @ np.arange(1, shape[1] + 1) + 3 * fit.intercept + fit.objective

    with jax.enable_x64(True):
        for k, slope in enumerate(score(*point)[1]):
            step = 1e-6 * rng.normal(size=slope.shape)
            ends = [float(score(*point[:k], point[k] + h, *point[k + 1 :])[0]) for h in (step, -step)]
            np.testing.assert_allclose(np.sum(slope * step), (ends[0] - ends[1]) / 2, rtol=1e-6, atol=1e-13)


def test_second_derivatives_are_those_of_the_closed_form():
    with jax.enable_x64(True):
        found = jax.jit(jax.hessian(lambda penalty: map_estimate(X, Y, penalty, standardize=False).coef[0]))(2.0)
    np.testing.assert_allclose(found, 2 * (X - 2.5) @ Y / (17.5 + 2) ** 3, rtol=1e-12)


@pytest.mark.quick
def test_a_callers_jit_and_vmap_run_in_single_precision():
    def slope(y):
        fit = lad(X, y)
        return fit.coef[0], fit.predict(X[:1]), fit.converged

    coef, first, converged = jax.jit(jax.vmap(slope))(np.array([[1, 3, 5, 70, 9, 11.0], [2, 1, 0, -1, 50, -3]]))
    assert coef.dtype == np.float32
    assert converged.all()
    np.testing.assert_allclose(np.c_[coef, first], [[2, 1], [-1, 2]], rtol=1e-5)


def test_batch_axes_and_penalties_broadcast():
    ys, penalties = np.stack([Y, 2 * Y, -Y]), np.array([[[1.0, 2.0]], [[3.0, 4.0]]])
    fit = map_estimate(X, ys, penalties, standardize=False)
    np.testing.assert_allclose(fit.coef[..., 0], (ys @ (X - 2.5))[:, None] / (17.5 + penalties))
    assert fit.predict([0, 1, 2, 3]).shape == (2, 3, 2, 4)


@pytest.mark.slow
@every_estimator
def test_lowers_for_cuda(name, lowers_for_cuda):
    lowers_for_cuda(lambda *data: estimate(name, *data), *problem())
