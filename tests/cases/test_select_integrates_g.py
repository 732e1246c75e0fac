"""``select`` under Zellner and Siow's prior, against SciPy's quadrature over g for each subset."""

import itertools

import numpy as np
import pytest
from scipy import integrate, special, stats

import jbayes as jb
from jbayes.regression import _select


def by_quadrature(x, y, new):
    """Inclusion, log Bayes factor, the weights' mean and covariance, and the predictive mean, sd and density."""
    (n, m), level = x.shape, y.mean()
    new, x, y = new - x.mean(0), x - x.mean(0), y - level
    log_g, logs, members = np.linspace(-6, 75, 4001), [], []
    g = np.exp(log_g)
    subsets = np.array([s for s in itertools.product([False, True], repeat=m) if sum(s) < n])
    for inside in subsets:
        b, inverse = np.zeros(m), np.zeros((m, m))
        b[inside] = np.linalg.lstsq(x[:, inside], y)[0]
        inverse[np.ix_(inside, inside)] = np.linalg.inv(x[:, inside].T @ x[:, inside])
        misfit = np.sum((y - x @ b) ** 2) + np.sum((x @ b) ** 2) / (1 + g)
        log = stats.invgamma.logpdf(g, 0.5, scale=n / 2) + log_g - inside.sum() / 2 * np.log1p(g)
        logs.append(log - (n - 1) / 2 * np.log(misfit / (y @ y)))
        s = g / (1 + g)
        scale = np.sqrt(misfit / (n - 1) * (1 + 1 / n + s * (new @ inverse @ new)))
        spread = (s * misfit / (n - 3))[:, None, None] * inverse
        members.append((s[:, None] * b, spread, level + s * (new @ b), scale))
    weights, top = special.softmax(logs), np.max(logs)
    means, spreads, location, scale = map(np.array, zip(*members, strict=True))
    log_factor = top + np.log(integrate.simpson(np.exp(logs - top), x=log_g).sum() / 2**m)
    coef = np.tensordot(weights, means, 2)
    covariance = np.tensordot(weights, spreads + (means - coef)[..., None] * (means - coef)[..., None, :], 2)
    mean = np.sum(weights * location)
    sd = np.sqrt(np.sum(weights * (scale**2 * (n - 1) / (n - 3) + (location - mean) ** 2)))
    density = np.sum(weights * stats.t.pdf(mean + sd, n - 1, location, scale))
    return weights.sum(1) @ subsets, log_factor, coef, covariance, mean, sd, density


def problem(rows, weights, noise):
    rng = np.random.default_rng(rows)
    x = rng.normal(size=(rows, len(weights)))
    return x, 3 + x @ weights + rng.normal(0, noise, rows)


@pytest.mark.parametrize(
    ("rows", "weights", "noise"),
    [(30, [10, 0.5, 0], 0.1), (12, [1e3, 0.1, 0], 0.02), (8, [0.5, 0, 0], 1.0), (5000, [0.05, 0.03, 0], 1.0)],
)
def test_every_answer_is_that_of_quadrature(rows, weights, noise):
    (x, y), new = problem(rows, weights, noise), np.array([1.0, -2.0, 0.5])
    found, (inclusion, log_factor, coef, covariance, mean, sd, density) = (
        jb.regression.select(x, y),
        by_quadrature(x, y, new),
    )
    empty = jb.regression.select(x, y, g=1e-300).log_evidence
    # The share left unexplained comes from a Gram matrix, so it is off by some 1e-16, which is up to 1e-6 of it here.
    assert found.log_evidence - empty == pytest.approx(log_factor, abs=1e-5)
    np.testing.assert_allclose([found.inclusion, found.coef], [inclusion, coef], rtol=1e-5)
    sds = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose(found.covariance / sds / sds[:, None], covariance / sds / sds[:, None], atol=1e-4)
    prediction = found.predict(new[None])
    np.testing.assert_allclose([prediction.mean[0], prediction.std[0]], [mean, sd], rtol=1e-5)
    # Four values of g stand for all in a prediction.
    assert np.exp(prediction.log_density([mean + sd])[0]) == pytest.approx(density, rel=1e-3)


def test_a_small_effect_beside_a_large_one_is_found(tmp_path):
    x, y = problem(30, [10, 0.5, 0], 0.1)
    jb.save(tmp_path / "selection.npz", jb.regression.select(x, y))
    found = jb.load(tmp_path / "selection.npz")
    assert found.inclusion[1] > 0.999
    np.testing.assert_allclose(found.predict(x).std, 0.1, rtol=0.4)


def test_data_without_noise_select_the_columns_that_made_them():
    found = jb.regression.select(*problem(500, [2, -1, 0], 0.0))
    np.testing.assert_allclose([found.inclusion, found.coef], [[1, 1, 0], [2, -1, 0]], atol=1e-6)
    assert np.all(np.diag(found.covariance) >= 0)


@pytest.mark.slow
def test_chains_integrate_g_out_too(monkeypatch):
    x, y = problem(30, [10, 0.5, 0.08, 0.05, 0], 0.1)
    inclusion, _, coef, covariance, *_ = by_quadrature(x, y, x[0])
    monkeypatch.setattr(_select, "_MOST_ENUMERATED", 2)
    found, sds = jb.regression.select(x, y), np.sqrt(np.diag(covariance))
    assert (found.method, found.converged) == ("gibbs", True)
    assert np.all(np.abs(found.inclusion - inclusion) < 4 * found.inclusion_se + 1e-7)
    # The mean of 32,000 nearly independent draws has an error of about 0.006 sds.
    np.testing.assert_allclose((found.coef - coef) / sds, 0, atol=0.025)
