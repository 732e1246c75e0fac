"""Posteriors that reach where rounding spoils a Gaussian's factorisation. They must be right, or be said not to be."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jbayes as jb

pytestmark = pytest.mark.slow
KEY, ROWS = jax.random.key(0), 12
rng = np.random.default_rng(0)
Y, GRID = 2 * rng.normal(size=ROWS), np.linspace(-2, 2, 200)
HUGE, NARROW, WIDE = rng.normal(size=ROWS), rng.normal(size=(ROWS, 3)), rng.normal(size=(ROWS, 120)) / 10


def ridge(columns):
    def w(sd):
        return dist.Normal(0.0, sd).expand([columns])

    return jb.Model(sd=dist.LogNormal(0.0, 0.3), w=w, y=lambda w, x: dist.Normal(x @ w, 1.0))


def log_joint(others, scale):
    """Of log sd on the grid. The huge column is added to the rows' covariance by the Sherman-Morrison formula."""
    logs = stats.norm.logpdf(GRID, 0, 0.3)
    for k, variance in enumerate(np.exp(2 * GRID)):
        covariance = variance * others @ others.T + np.eye(ROWS)
        solved = np.linalg.solve(covariance, scale * HUGE)
        precision = 1 / variance + scale * HUGE @ solved
        logs[k] += stats.multivariate_normal(cov=covariance).logpdf(Y)
        logs[k] += ((solved @ Y) ** 2 / precision - np.log(precision * variance)) / 2
    return logs


def twice(scale):
    """A design that has the huge column twice, which is as good as once at this scale."""
    return np.c_[scale * HUGE / 2**0.5, scale * HUGE / 2**0.5, NARROW]


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("others", "design", "fatal"), [(WIDE, lambda scale: np.c_[scale * HUGE, WIDE], 6e6), (NARROW, twice, 2e6)]
)
def test_a_data_set_whose_posterior_is_cut_off_has_not_converged(others, design, fatal, assert_moments):
    xs = np.stack([design(scale) for scale in (1.0, 1e4, fatal)])
    with pytest.warns(jb.errors.ConvergenceWarning):
        draws = jb.sample(KEY, ridge(xs.shape[-1]).condition_each(x=xs, y=np.stack([Y] * 3)), num_draws=500, thin=2)
    assert draws.converged.tolist() == [True, True, False]
    assert "Rounding spoils" in draws.at(2).convergence.reasons[0]
    weights = special.softmax(log_joint(others, 1e4))
    assert_moments(np.log(draws["sd"][1]), weights @ GRID, np.sqrt(weights @ GRID**2 - (weights @ GRID) ** 2))


@pytest.mark.optimized
@pytest.mark.parametrize("method", ["importance", "smc"])
def test_an_evidence_that_is_cut_off_is_not_reliable(method):
    found = jb.evidence.compute(KEY, ridge(5).condition(x=twice(1e4), y=Y), method=method)
    expected = special.logsumexp(log_joint(NARROW, 1e4)) + np.log(GRID[1] - GRID[0])
    assert found.log_evidence == pytest.approx(expected, abs=4 * found.se)
    with pytest.warns(jb.errors.ConvergenceWarning):
        assert not jb.evidence.compute(KEY, ridge(5).condition(x=twice(2e6), y=Y), method=method).reliable


@pytest.mark.optimized
def test_a_place_where_the_model_is_not_defined_has_no_mass():
    model = jb.Model(sd=dist.Normal(), w=lambda sd: dist.Normal(0.0, sd), y=lambda w: dist.Normal(w, 1.0))
    sds = np.linspace(0, 8, 2000)
    expected = np.log(np.trapezoid(stats.norm.pdf(sds) * stats.norm.pdf(1.0, 0, np.hypot(1, sds)), sds))
    found = jb.evidence.compute(KEY, model.condition(y=1.0), method="smc")
    assert found.log_evidence == pytest.approx(expected, abs=4 * found.se)
