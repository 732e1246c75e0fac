"""Censored observations, against SciPy's distribution functions and NumPyro's own log density."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density
from scipy import integrate, stats

import jbayes as jb
from jbayes.errors import DataError

KEY = jax.random.key(0)
INF = np.inf
FAMILIES = {
    "Weibull": (lambda s: dist.Weibull(s, 1.5), lambda s: stats.weibull_min(1.5, scale=s)),
    "LogNormal": (lambda s: dist.LogNormal(0.0, s), stats.lognorm),
    "Pareto": (lambda s: dist.Pareto(s, 3.0), lambda s: stats.pareto(3.0, scale=s)),
    "Uniform": (lambda s: dist.Uniform(0.0, 2 * s), lambda s: stats.uniform(0, 2 * s)),
    "Gamma": (lambda s: dist.Gamma(2.0, s), lambda s: stats.gamma(2.0, scale=1 / s)),
    "Exponential": (dist.Exponential, lambda s: stats.expon(scale=1 / s)),
    "Normal": (lambda s: dist.Normal(s, 1.0), stats.norm),
    "Logistic": (lambda s: dist.Logistic(s, 1.0), stats.logistic),
    "Cauchy": (lambda s: dist.Cauchy(s, 1.0), stats.cauchy),
}
# Between, from 0, to infinity, anywhere, below, above, outside and exact. An ignored limit may be anything.
RECORDS = np.array([[1.5, 2], [0, 2], [1.5, INF], [-INF, INF], [-INF, 9], [-1, 0], [1.5, 2], [2, 2]])
LEFT, RIGHT = np.array([0, 0, 0, 0, 1, 0, 1, 0]), np.array([0, 0, 0, 0, 0, 1, 1, 0])


def interval_terms(law):
    between = law.cdf(2) - law.cdf(1.5)
    return np.log([between, law.cdf(2) - law.cdf(0), law.sf(1.5), 1, law.cdf(9), law.sf(-1), 1 - between, law.pdf(2)])


def intervals(left, right, y=None):
    s = sample("s", dist.LogNormal(0.0, 1.0))
    with numpyro.plate("rows", len(left)):
        sample("y", dist.IntervalCensoredDistribution(dist.Weibull(s, 1.5), left, right), obs=y)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_kind_of_record_has_its_probability_and_a_gradient(family):
    base, law = FAMILIES[family]
    model = jb.Model(
        s=jb.flat(),
        both=lambda s: dist.IntervalCensoredDistribution(base(s), LEFT, RIGHT),
        left=lambda s: dist.LeftCensoredDistribution(base(s), np.array([0, 1, 1, 1])),
        right=lambda s: dist.RightCensoredDistribution(base(s), np.array([0, 1, 1, 1])),
    )
    target = model.condition(both=RECORDS, left=[2, 2, 9, INF], right=[2, 2, 0, -1])

    def expected(s):
        own = law(s)
        left, right = [own.logpdf(2), *own.logcdf([2, 9, INF])], [own.logpdf(2), *own.logsf([2, 0, -1])]
        return np.r_[interval_terms(own), left, right]

    found = target.log_likelihood({"s": 1.2})
    np.testing.assert_allclose(np.r_[found["both"], found["left"], found["right"]], expected(1.2), atol=1e-12)
    with jax.enable_x64(True):
        slope = float(jax.grad(target.log_density)({"s": 1.2})["s"])
    assert slope == pytest.approx((expected(1.2 + 1e-6) - expected(1.2 - 1e-6)).sum() / 2e-6, rel=1e-6)


@pytest.mark.slow
def test_a_limit_below_a_moving_support(assert_moments):
    def model(t, censored):
        s = sample("s", dist.Uniform(0.0, 5.0))
        sample("t", dist.RightCensoredDistribution(dist.Pareto(s, 3.0), censored), obs=t)

    target = jb.from_numpyro(model, np.array([2.5, 3, 4, 2.2, 0.5]), np.arange(5) == 4)
    grid = np.linspace(1e-9, 2.2, 20_001)
    law = stats.pareto(3.0, scale=grid[:, None])
    density = law.pdf([2.5, 3, 4, 2.2]).prod(1) * law.sf(0.5)[:, 0] / 5
    total = integrate.trapezoid(density, grid)
    mean, square = (integrate.trapezoid(density * grid**k, grid) / total for k in (1, 2))
    assert mean == pytest.approx(2.043, abs=5e-4)
    assert_moments(jb.sample(KEY, target)["s"], mean, np.sqrt(square - mean**2))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 2, 5])
def test_intervals_count_once_and_are_predicted_as_records(rows):
    y, no = np.arange(1.0, rows + 1)[:, None] + [0, 0.7], np.zeros(rows, bool)
    target = jb.from_numpyro(intervals, no, no, y)
    with jax.enable_x64(True):
        expected = float(jax.jit(lambda s: log_density(intervals, (no, no, y), {}, {"s": s})[0])(2.0))
    assert target.log_density({"s": 2.0}) == pytest.approx(expected, rel=1e-12)
    assert target.log_likelihood({"s": np.ones(3)})["y"].shape == (3, rows)
    predicted = target.predict(KEY, {"s": np.full(500, 2.0)})["y"]
    assert predicted.shape == (500, rows, 2)
    np.testing.assert_array_equal(predicted[..., 0], predicted[..., 1])
    assert stats.kstest(predicted[..., 0].ravel(), stats.weibull_min(1.5, scale=2).cdf).pvalue > 1e-3


@pytest.mark.slow
def test_the_evidence_of_records_with_infinite_limits():
    def density(s):
        return stats.lognorm.pdf(s, 1) * np.exp(interval_terms(stats.weibull_min(1.5, scale=s)).sum())

    found = jb.evidence.compute(KEY, jb.from_numpyro(intervals, LEFT, RIGHT, RECORDS))
    assert found.log_evidence == pytest.approx(np.log(integrate.quad(density, 0.3, 200)[0]), abs=4 * found.se + 1e-6)
    assert np.isfinite(jax.tree.leaves(found._data)).all()


@pytest.mark.slow
def test_in_a_scan_and_in_a_ragged_batch():
    def stepped(left, right, y):
        s = sample("s", dist.LogNormal(0.0, 1.0))

        def step(_, row):
            return None, sample("y", dist.IntervalCensoredDistribution(dist.Weibull(s, 1.5), *row[:2]), obs=row[2])

        scan(step, None, (left, right, y))

    expected = interval_terms(stats.weibull_min(1.5, scale=1.2))
    found = jb.from_numpyro(stepped, LEFT, RIGHT, RECORDS).log_likelihood({"s": 1.2})["y"]
    np.testing.assert_allclose(found, expected, atol=1e-12)
    parts = {name: [own, own[:3]] for name, own in {"left": LEFT, "right": RIGHT, "y": RECORDS}.items()}
    batch = jb.from_numpyro(intervals, LEFT, RIGHT, RECORDS).condition_each(**parts)
    found = batch.log_likelihood({"s": np.full(2, 1.2)})["y"]
    np.testing.assert_allclose(found, [expected, np.where(np.arange(8) < 3, expected, np.nan)], atol=1e-12)


def test_far_tails_and_counts():
    model = jb.Model(
        m=jb.flat(),
        y=lambda m: dist.RightCensoredDistribution(dist.Normal(m, 1.0), True),
        n=lambda m: dist.LeftCensoredDistribution(dist.Poisson(m), np.array([0, 1, 1, 1])),
    )
    found = model.condition(y=22.0, n=[3, 0, 2.5, INF]).log_likelihood({"m": 2.0})
    assert found["y"] == pytest.approx(stats.norm.logsf(20))
    np.testing.assert_allclose(found["n"], [stats.poisson.logpmf(3, 2), *stats.poisson.logcdf([0, 2, INF], 2)])


@pytest.mark.parametrize("record", [[2.0, 1.0], [np.nan, 1.0], [-2.0, 0.0], [-1.0, -1.0], [INF, INF]])
def test_an_impossible_record_is_named(record):
    y, no = np.array([[1.0, 2.0], record]), np.zeros(2, bool)
    with pytest.raises(DataError, match=r"y\[1"):
        jb.from_numpyro(intervals, no, no, y)
    model = jb.Model(s=jb.flat(), y=lambda s, no: dist.IntervalCensoredDistribution(dist.Weibull(s, 1.5), no, no))
    with pytest.raises(DataError, match=r"y\[1"):
        model.condition(no=no, y=y)
