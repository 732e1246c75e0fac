"""Draws, moments and intervals, of posteriors and of predictions."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

from jbayes import conjugate as c

DRAWS = 20_000


def check_draws(draws, mean, std, interval):
    """Each comparison allows 4.5 Monte Carlo errors. The bounds on the tails allow for atoms."""
    assert draws.shape == (DRAWS, *np.shape(mean))
    assert np.all(abs(draws.mean(0) - mean) < 4.5 * stats.sem(draws))
    squares = (draws - mean) ** 2
    assert np.all(abs(squares.mean(0) - std**2) < 4.5 * stats.sem(squares))
    for end, probability in zip(interval, (0.1, 0.9), strict=True):
        slack = 4.5 * np.sqrt(0.09 / DRAWS)
        assert np.all((draws < end).mean(0) < probability + slack)
        assert np.all((draws <= end).mean(0) > probability - slack)


@pytest.mark.slow
def test_draws_moments_and_intervals_agree(case):
    posterior = case.prior.update(*case.rows(slice(3)))
    for law in (posterior, posterior.predictive(*case.ask(*case.rows(0))[0])):
        jax.tree.map(check_draws, law.sample(jax.random.key(0), DRAWS), law.mean, law.std, law.interval(0.8))


def test_tiny_concentrations_never_draw_zero_or_nan():
    key, small = jax.random.key(1), 1e-3
    rates = c.GammaPoisson(small, 1).sample(key, DRAWS)
    chances = c.BetaBinomial(small, small).sample(key, DRAWS)
    shares = c.DirichletCategorical([small] * 3).sample(key, DRAWS)
    joint = c.GaussianGamma(0, small, small, small).sample(key, DRAWS)
    assert min(rates.min(), chances.min(), 1 - chances.max(), shares.min(), joint["precision"].min()) > 0
    assert np.isfinite(joint["mean"]).all()
    assert np.isfinite(c.GaussianGamma(0, small, small, small).predictive().sample(key, DRAWS)).all()
    assert_allclose(shares.sum(1), 1)
    for draws, law in [
        (rates, stats.gamma(small)),
        (chances, stats.beta(small, small)),
        (shares[:, 0], stats.beta(small, 2 * small)),
    ]:
        assert stats.binomtest(int((draws < 1e-100).sum()), DRAWS, law.cdf(1e-100)).pvalue > 1e-4


def test_predictive_counts_match_scipy():
    for a, b, trials in [(2.5, 1.5, 1), (0.01, 0.02, 9), (30, 700, 100), (3, 2, 20_000), (2, 2, 0)]:
        law = c.BetaBinomial(a, b).predictive(trials)
        cumulative = np.cumsum(stats.betabinom.pmf(np.arange(trials + 1), trials, a, b))
        assert_array_equal(law.interval(0.9), np.searchsorted(cumulative, [0.05, 0.95]))
        assert [law.log_density(k) for k in (-1, 0.5, trials + 1)] == [-np.inf] * 3
    for shape, rate in [(1e-3, 1e-3), (0.5, 2), (14, 0.3), (1e6, 1e-3), (1e9, 1e8)]:
        assert_array_equal(
            c.GammaPoisson(shape, rate).predictive().interval(0.99),
            stats.nbinom(shape, rate / (1 + rate)).interval(0.99),
        )


@pytest.mark.parametrize("mean", [0.4, 40.0, 1e12])
def test_draws_of_counts_are_exact_at_any_size(mean):
    key, sharp = jax.random.key(2), 1e20
    for law, exact in [
        (c.GammaPoisson(sharp * mean, sharp).predictive(), stats.poisson(mean)),
        (c.BetaBinomial(sharp, 9 * sharp).predictive(round(10 * mean)), stats.binom(round(10 * mean), 0.1)),
    ]:
        draws = law.sample(key, DRAWS)
        for cut in np.floor(mean + np.array([-0.5, 0, 1, 2.5]) * np.sqrt(mean)):
            assert stats.binomtest(int((draws <= cut).sum()), DRAWS, exact.cdf(cut)).pvalue > 1e-4


@pytest.mark.parametrize(("dof", "correlation"), [(1.1, 0.3), (4.0, -0.999), (30.0, 0.6), (1e6, 0.0)])
def test_intervals_off_the_diagonal_of_a_wishart(dof, correlation):
    """Given the diagonal entry, which is χ², the entry beside it is Gaussian."""
    law = c.MultivariateGaussianPrecision(dof, np.linalg.inv([[1, correlation], [correlation, 1]]), [0, 0])
    for end, probability in zip(law.interval(0.95), (0.025, 0.975), strict=True):

        def conditional(u, x=end[0, 1]):
            square = stats.chi2.ppf(u, dof)
            return stats.norm.cdf(x, correlation * square, np.sqrt((1 - correlation**2) * square))

        found = integrate.quad(conditional, 0, 1, points=[0.02, 0.03, 0.97, 0.98], epsabs=1e-8)[0]
        assert found == pytest.approx(probability, abs=1e-7)
        assert end[0, 0] == pytest.approx(stats.chi2.ppf(probability, dof))


def test_heavy_tails_have_infinite_moments():
    assert c.GaussianPrecision(1, 1).predictive().std == np.inf
    assert c.GammaExponential(1, 1).predictive().mean == np.inf
    assert c.GammaExponential(2, 1).predictive().std == np.inf


def test_problems_draw_independently():
    draws = c.GaussianMean([0.0, 10.0], 1, 1).sample(jax.random.key(0), 4000)
    assert_allclose(draws.mean(1), [0, 10], atol=4.5 / np.sqrt(4000))
    assert abs(np.corrcoef(draws)[0, 1]) < 4.5 / np.sqrt(4000)


def test_joint_draws_have_the_right_dependence(cases):
    """Given its precision, each draw of the mean is Gaussian, so that its squared distance is χ²."""
    key = jax.random.key(3)
    scalar, vector, line = (
        cases[name].prior for name in ("GaussianGamma", "GaussianWishart", "GaussianGammaRegression")
    )
    a, b, w = (prior.sample(key, DRAWS) for prior in (scalar, vector, line))
    gap, error = b["mean"] - vector.location, w["coef"] - line.location
    for distances, dof in [
        (scalar.count * a["precision"] * (a["mean"] - scalar.location) ** 2, 1),
        (vector.count * np.einsum("ni,nij,nj->n", gap, b["precision"], gap), 2),
        (w["noise_precision"] * np.einsum("ni,ij,nj->n", error, line.precision, error), 2),
    ]:
        assert stats.kstest(distances, stats.chi2(dof).cdf).pvalue > 1e-4
