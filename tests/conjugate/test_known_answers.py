"""Published figures, extreme parameters, and changes of units."""

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.datasets import load_diabetes

from jbayes import conjugate as c

X, Y = np.column_stack([np.ones(6), np.arange(6.0)]), np.array([1.1, 2.9, 5.2, 6.8, 9.1, 10.9])


def test_radiata_pine(published):
    pine = published["radiata_pine"]
    prior = c.GaussianGammaRegression([3000, 185], [0.06, 6], shape=3, rate=2 * 300**2)
    designs = [np.column_stack([np.ones(42), pine["data"][name] - np.mean(pine["data"][name])]) for name in "xz"]
    found = [prior.update(design, pine["data"]["y"]).log_evidence for design in designs]
    assert_allclose(found, pine["computed"]["log_evidence"], rtol=0, atol=1e-8)


@pytest.mark.slow
def test_bayes_factor_in_the_tail():
    x, y = map(stats.zscore, load_diabetes(return_X_y=True))
    full, without_bmi = (
        c.GaussianGammaRegression(np.zeros(design.shape[1] + 1), 1, 2, 1).update(np.insert(design, 0, 1, axis=1), y)
        for design in (x, np.delete(x, 2, axis=1))
    )
    assert full.log_evidence == pytest.approx(-498.8222, abs=5e-5)
    assert full.log_evidence - without_bmi.log_evidence == pytest.approx(26.6065, abs=5e-5)


def test_a_vague_regression_prior_gives_least_squares():
    posterior = c.GaussianGammaRegression([0, 0], 1e-14, 1e-14, 1e-14).update(X, Y)
    band = posterior.predictive([1.0, 2.5])
    assert_allclose(posterior.location, np.linalg.lstsq(X, Y)[0])
    assert_allclose(band.std, np.sqrt(np.linalg.lstsq(X, Y)[1] / 4 * (1 + 1 / 6)))


def test_more_columns_than_rows_keep_the_prior_of_the_rest():
    posterior = c.GaussianGammaRegression(np.zeros(3), 1, 1e15, 1e15).update([[1, 0, 0], [0, 2, 0]], [1, 2])
    assert_allclose(np.linalg.inv(posterior.precision), np.diag([1 / 2, 1 / 5, 1]), atol=1e-14)
    assert_allclose(posterior.covariance, np.diag([1 / 2, 1 / 5, 1]), atol=1e-14)


def test_one_column_may_be_a_vector():
    posterior = c.GaussianGammaRegression([0], 1, 1e15, 1e15).update([-1, 0, 1], [-1, 0, 2])
    assert posterior.log_evidence == pytest.approx(-4.306122, abs=5e-7)


@pytest.mark.slow
def test_fair_coin():
    result = c.bayes_factor(0.5, c.BetaBinomial(1, 1), 115, trials=200)
    assert result.factor == pytest.approx(201 * stats.binom.pmf(115, 200, 0.5))
    assert result.probability == pytest.approx(result.factor / (1 + result.factor))
    assert "point" in repr(result)
    two_headed = [c.bayes_factor(1.0, c.BetaBinomial(1, 1), flips).factor for flips in ([1, 1, 1], [1, 0])]
    assert two_headed == pytest.approx([4, 0])
    assert c.bayes_factor(0.5, c.BetaBinomial(1, 1).update([1, 1]), 1).factor == pytest.approx(0.5 / 0.75)


@pytest.mark.slow
def test_a_sharp_prior_gives_the_likelihood():
    big, x, matrix = 1e15, np.array([[0.3, -1.0], [2.0, 0.5], [1.0, 1.0]]), np.array([[2.0, 0.5], [0.5, 1.0]])
    assert c.BetaBinomial(big, big).update(3, 10).log_evidence == pytest.approx(-2.143980, abs=5e-7)
    normal = stats.multivariate_normal.logpdf(x, [1, 0], matrix).sum()
    for posterior, expected in [
        (
            c.DirichletMultinomial([big, big, 2 * big]).update([1, 2, 4]),
            stats.multinomial.logpmf([1, 2, 4], 7, [0.25, 0.25, 0.5]),
        ),
        (c.GammaPoisson(3 * big, big).update(4), stats.poisson.logpmf(4, 3)),
        (c.GammaExponential(3 * big, big).update(4), stats.expon.logpdf(4, scale=1 / 3)),
        (c.GaussianGamma(1, big, big, 4 * big).update(Y), stats.norm.logpdf(Y, 1, 2).sum()),
        (c.MultivariateGaussianPrecision(big, big * matrix, [1, 0]).update(x), normal),
        (c.GaussianWishart([1, 0], big, big, big * matrix).update(x), normal),
        (c.GaussianGammaRegression([1, 2], big, big, 4 * big).update(X, Y), stats.norm.logpdf(Y, X @ [1, 2], 2).sum()),
    ]:
        assert posterior.log_evidence == pytest.approx(expected, abs=1e-10)


@mp.workdps(40)
def test_beta_log_density_at_the_extremes():
    for a, b, x in [(1e15, 1e15, 0.5 + 2.0**-26), (1e-3, 1e-3, 1e-200), (1e-3, 1e15, 1e-20), (1e8, 2, 1 - 2.0**-26)]:
        exact = (mp.mpf(a) - 1) * mp.log(x) + (mp.mpf(b) - 1) * mp.log1p(-x) - mp.log(mp.beta(a, b))
        assert c.BetaBinomial(a, b).log_density(x) == pytest.approx(float(exact), abs=1e-7)
    found = [c.BetaBinomial(a, 3).log_density(x) for a, x in [(1, 0), (2, 0), (0.5, 0), (1, 1.5), (1, -0.5)]]
    assert found == pytest.approx([np.log(3), -np.inf, np.inf, -np.inf, -np.inf])


def test_a_hypothesis_comes_back_from_underflow():
    posterior = c.Hypotheses([0.5, 0.5, 0]).update(log_likelihood=[-5000, 0, 0]).update(log_likelihood=[0, -5000, 0])
    assert_allclose(posterior.probabilities, [0.5, 0.5, 0])
    assert posterior.log_evidence == pytest.approx(-5000)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_units_and_origin_do_not_matter(seed):
    """With the prior in the same new units, only the Jacobian enters the evidence."""
    rng = np.random.default_rng(seed)
    units = 10.0 ** rng.uniform(-9, 9, 2)
    origin, x = 1e6 * units * rng.normal(size=2), rng.normal(size=(20, 2))
    matrix = np.array([[2.0, 0.5], [0.5, 1.0]])
    builders = [
        lambda s, o: c.GaussianMean(o[0], s[0] ** -2, 3 * s[0] ** -2),
        lambda s, o: c.GaussianPrecision(2, s[0] ** 2, o[0]),
        lambda s, o: c.GaussianGamma(o[0], 0.5, 2, s[0] ** 2),
        lambda s, o: c.MultivariateGaussianMean(o, matrix / np.outer(s, s), s**-2),
        lambda s, o: c.MultivariateGaussianPrecision(3, matrix * np.outer(s, s), o),
        lambda s, o: c.GaussianWishart(o, 0.5, 3, matrix * np.outer(s, s)),
    ]
    for build, column in zip(builders, [0] * 3 + [slice(None)] * 3, strict=True):
        plain = build(np.ones(2), np.zeros(2)).update(x[:, column])
        data = (x * units + origin)[:, column]
        moved = build(units, origin).update(data[:7]).update(data[7:])
        assert moved.log_evidence == pytest.approx(plain.log_evidence - 20 * np.log(units[column]).sum(), abs=1e-7)
        assert_allclose((moved.predictive().mean - origin[column]) / units[column], plain.predictive().mean, atol=1e-8)
        assert_allclose(moved.predictive().std / units[column], plain.predictive().std, rtol=1e-8)

    s, t = units
    waits = [c.GammaExponential(2, u).update(u * Y) for u in (1, s)]
    counts = [c.GammaPoisson(2, u).update(Y.round(), exposure=u * Y) for u in (1, s)]
    assert_allclose([waits[1].mean * s, counts[1].mean * s], [waits[0].mean, counts[0].mean])
    assert_allclose(
        [waits[1].log_evidence + 6 * np.log(s), counts[1].log_evidence], [waits[0].log_evidence, counts[0].log_evidence]
    )

    change = np.array([[1, 1000 * t], [0, t]])
    plain = c.GaussianGammaRegression([0, 0], matrix, 2, 1).update(X, Y)
    moved = c.GaussianGammaRegression([1e6 * s, 0], change.T @ matrix @ change, 2, s**2).update(
        X @ change, s * (Y + 1e6)
    )
    assert moved.log_evidence == pytest.approx(plain.log_evidence - 6 * np.log(s), abs=1e-7)
    assert_allclose(change @ moved.location / s - [1e6, 0], plain.location, atol=1e-7)
    assert_allclose(moved.predictive(X @ change).std / s, plain.predictive(X).std, rtol=1e-7)
