import itertools

import jax
import numpy as np
import pytest
from scipy import integrate, special, stats

import jbayes as jb
from jbayes._core.variates import as_key
from jbayes.errors import DataError
from jbayes.regression import _g_prior, _select, _subsets

rng = np.random.default_rng(0)
X = rng.normal(size=(40, 6)) @ (np.eye(6) + 0.4) * [1, 1e3, 1e-3, 1, 1, 1] + 5
Y = 0.5 * X[:, 0] + 300 * X[:, 2] + rng.normal(size=40)


def by_loop(x, y, g, chance):
    """Each subset's probability, and the mean and covariance of its weights."""
    x, y, (n, m) = x - x.mean(0), y - y.mean(), x.shape
    subsets = np.array(list(itertools.product([False, True], repeat=m)))
    logs, means, covariances = [], np.zeros((2**m, m)), np.zeros((2**m, m, m))
    for k, inside in enumerate(subsets):
        inverse = np.linalg.inv(x[:, inside].T @ x[:, inside])
        covariance = np.eye(n) + g * x[:, inside] @ inverse @ x[:, inside].T
        misfit = y @ np.linalg.solve(covariance, y)
        prior = stats.bernoulli.logpmf(inside, chance).sum()
        logs.append(prior - np.linalg.slogdet(covariance)[1] / 2 - (n - 1) / 2 * np.log(misfit))
        means[k, inside] = g / (1 + g) * inverse @ x[:, inside].T @ y
        covariances[k][np.ix_(inside, inside)] = g / (1 + g) * inverse * misfit / (n - 3)
    return subsets, special.softmax(logs), means, covariances


@pytest.mark.quick
@pytest.mark.parametrize("options", [dict(g=40), dict(g=7.0, prior_inclusion=np.linspace(0.1, 0.6, 6))])
def test_enumeration_equals_a_loop_over_the_subsets(options):
    found = jb.regression.select(X, Y, **options)
    subsets, weights, means, covariances = by_loop(X, Y, options["g"], options.get("prior_inclusion", 0.5))
    mean = weights @ means
    np.testing.assert_allclose([found.inclusion, found.coef], [weights @ subsets, mean], rtol=1e-8)
    covariance = np.tensordot(weights, covariances, 1) + (means - mean).T * weights @ (means - mean)
    np.testing.assert_allclose(found.covariance, covariance, rtol=1e-7)
    assert (list(found.subsets[0]), found.probabilities[0]) == (
        list(subsets[weights.argmax()]),
        pytest.approx(weights.max()),
    )
    prediction, rows = found.predict(X[:3]), X[:3] - X.mean(0)
    np.testing.assert_allclose(prediction.mean, found.intercept + X[:3] @ mean)
    noise = prediction.std**2 - prediction.latent_std**2
    np.testing.assert_allclose(prediction.latent_std**2, np.diag(rows @ covariance @ rows.T) + noise / 40)


def test_the_evidence_keeps_its_constants():
    x, y = X[:6, 0] - X[:6, 0].mean(), Y[:6] - Y[:6].mean()

    def given(log_variance):
        laws = (
            stats.multivariate_normal(cov=np.exp(log_variance) * (np.eye(6) + g * np.outer(x, x) / (x @ x)))
            for g in (0, 6)
        )
        return np.mean([law.pdf(y) for law in laws]) * np.sqrt(2 * np.pi * np.exp(log_variance) / 6)

    expected = np.log(integrate.quad(given, -8, 15, epsabs=0)[0])
    assert jb.regression.select(X[:6, 0], Y[:6], g=6).log_evidence == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_chains_agree_with_enumeration(monkeypatch):
    x = np.c_[X, rng.normal(size=(40, 8)) + X[:, :1]]
    exact = jb.regression.select(x, Y)
    monkeypatch.setattr(_select, "_MOST_ENUMERATED", 5)
    found = jb.regression.select(x, Y)
    assert (found.method, found.converged) == ("gibbs", True)
    assert np.all(np.abs(found.inclusion - exact.inclusion) < 4 * found.inclusion_se + 1e-9)
    assert found.inclusion_se.max() < 0.01
    sd = np.sqrt(np.diag(exact.covariance))
    np.testing.assert_allclose((found.coef - exact.coef) / sd, 0, atol=0.05)
    np.testing.assert_allclose(np.sqrt(np.diag(found.covariance)), sd, rtol=0.05)


@pytest.mark.slow
def test_more_columns_than_rows():
    x = rng.normal(size=(40, 60))
    found = jb.regression.select(x, x[:, 3] - x[:, 50] + rng.normal(0, 0.3, 40), prior_inclusion=0.05)
    assert list(np.flatnonzero(found.inclusion > 0.9)) == [3, 50]


def test_dependent_and_constant_columns():
    found = jb.regression.select(np.c_[X[:, 0], 2 * X[:, 0], np.full(40, 0.1)], 5 * X[:, 0] + Y)
    np.testing.assert_allclose(found.inclusion, [0.5, 0.5, 0], atol=1e-9)


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (X, np.ones(40), {}, "y is constant"),
        (X, [Y, Y], {}, "one problem"),
        (X * np.nan, Y, {}, "is nan"),
        (X[:3], Y[:3], {}, "4 or more rows"),
        (X, Y, dict(prior_inclusion=[0.5, 0.5]), "each of 6 columns"),
        (X, Y, dict(g=0), "positive"),
    ],
)
def test_bad_input(x, y, options, message):
    with pytest.raises(DataError, match=message):
        jb.regression.select(x, y, **options)


@pytest.mark.slow
def test_lowers_for_cuda(lowers_for_cuda):
    def both(key, gram):
        g = jax.tree.map(jax.numpy.asarray, _g_prior.ZellnerSiow.of(40, 5, gram.dtype))
        prior, chain = _subsets.Prior(g, 0 * gram[0, 1:]), (np.uint32(0), np.zeros(5, bool))
        return _subsets.enumerate_subsets(gram, prior), _subsets.advance_chain(*chain, as_key(key), gram, prior)

    lowers_for_cuda(both, jax.random.PRNGKey(0), np.corrcoef(X.T))
