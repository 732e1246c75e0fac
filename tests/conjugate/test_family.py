"""Families that a user might write, against SciPy and against the closed forms that they happen to have."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import gammaln, logsumexp
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

import jbayes as jb
from jbayes.conjugate import ExponentialFamily
from jbayes.errors import DataError, FitWarning, ModelError

BERNOULLI = ExponentialFamily(
    lambda x: x,
    lambda eta: jax.nn.softplus(eta),
    init=0.0,
    sampler=lambda key, eta: jax.random.bernoulli(key, jax.nn.sigmoid(eta)),
)
GAUSSIAN = ExponentialFamily(
    lambda x: jnp.array([x, x * x]),
    lambda eta: -(eta[0] ** 2) / (4 * eta[1]) - jnp.log(-2 * eta[1]) / 2,
    lambda x: -np.log(2 * np.pi) / 2,
    init=[0, -0.5],
    upper=[np.inf, 0],
)
GAMMA = ExponentialFamily(
    lambda x: jnp.array([jnp.log(x), -x]),
    lambda eta: gammaln(eta[0]) - eta[0] * jnp.log(eta[1]),
    lambda x: -jnp.log(x),
    init=[1, 1],
    lower=0,
)
X = np.random.default_rng(0).gamma(3.0, 0.5, 30)
DRAWS = 20_000


def categorical(size):
    return ExponentialFamily(
        lambda x: jax.nn.one_hot(x.astype(int), size), lambda eta: logsumexp(jnp.append(eta, 0)), init=np.zeros(size)
    )


@pytest.mark.quick
def test_moments_and_information_by_autodiff():
    shape, rate = natural = np.array([2.5, 4.0])
    assert_allclose(GAMMA.mean(natural), [special.digamma(shape) - np.log(rate), -shape / rate])
    assert_allclose(
        GAMMA.fisher_information(natural), [[special.polygamma(1, shape), -1 / rate], [-1 / rate, shape / rate**2]]
    )
    assert_allclose(GAMMA.log_density(natural, [-1, 0.3, 2]), stats.gamma.logpdf([-1, 0.3, 2], shape, scale=1 / rate))


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1, 1e-9, 1e9])
def test_maximum_likelihood_from_merged_statistics_in_any_units(unit):
    shape, _, scale = stats.gamma.fit(X, floc=0)
    statistics = GAMMA.statistics(unit * X[:11]) + GAMMA.statistics(unit * X[11:])
    assert_allclose(GAMMA.maximum_likelihood(statistics), [shape, 1 / (unit * scale)], rtol=1e-9)
    x = unit * (X + 100)
    assert_allclose(GAUSSIAN.maximum_likelihood(x), np.array([x.mean(), -0.5]) / x.var(), rtol=1e-8)


def test_a_likelihood_without_a_maximum_is_named():
    for family, x in [
        (BERNOULLI, [1, 1, 1]),
        (BERNOULLI, [0]),
        (BERNOULLI, []),
        (GAUSSIAN, [2.0, 2.0]),
        (GAUSSIAN, [0.1] * 3),
        (GAMMA, [3.0]),
        (GAMMA, [0.7] * 3),
    ]:
        with pytest.raises(DataError, match="no maximum"):
            family.maximum_likelihood(x)
    with pytest.warns(FitWarning, match="NaN: 1"):
        assert_allclose(BERNOULLI.natural([[1e-12], [1.0], [0.75]])[:, 0], [special.logit(1e-12), np.nan, np.log(3)])


@pytest.mark.slow
@pytest.mark.parametrize(("a", "b"), [(0.01, 0.02), (2.0, 1.5), (1e6, 3e6)])
def test_bernoulli_family_equals_the_beta_prior(a, b):
    flips = [1, 1, 0, 1]
    prior = BERNOULLI.prior(a, a + b)
    posterior, exact = prior.update(flips[:1]).update(flips[1:]), stats.beta(a + 3, b + 1)
    assert posterior.log_evidence == pytest.approx(special.betaln(a + 3, b + 1) - special.betaln(a, b), abs=1e-7)
    assert_allclose(posterior.mean, special.digamma(a + 3) - special.digamma(b + 1))
    assert_allclose(posterior.std**2, special.polygamma(1, [a + 3, b + 1]).sum())
    assert_allclose(np.ravel(posterior.interval(0.9)), special.logit(exact.interval(0.9)), rtol=1e-7)
    p = exact.mean()
    assert posterior.log_density([special.logit(p)]) == pytest.approx(exact.logpdf(p) + np.log(p * (1 - p)), abs=1e-7)
    assert stats.kstest(special.expit(posterior.sample(jax.random.key(0), DRAWS)[:, 0]), exact.cdf).pvalue > 1e-4
    predictive = posterior.predictive()
    assert_allclose([np.exp(predictive.log_density(1)), *predictive.mean, *predictive.std**2], [p, p, p * (1 - p)])
    assert stats.binomtest(int(predictive.sample(jax.random.key(1), DRAWS).sum()), DRAWS, p).pvalue > 1e-4
    factor = jb.conjugate.bayes_factor([0.0], prior, flips)
    assert factor.log_factor == pytest.approx(4 * np.log(0.5) - posterior.log_evidence)


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "origin", "count"), [(1, 0, 1), (1e-6, 0, 0.3), (1e6, 50, 2)])
def test_gaussian_family_equals_the_gaussian_gamma_prior(unit, origin, count):
    x, location, rate = unit * (X + origin), unit * origin, 2 * unit**2
    prior = GAUSSIAN.prior([count * location, 2 * rate + count * location**2], count)
    posterior, exact = prior.update(x), jb.conjugate.GaussianGamma(location, count, (count + 3) / 2, rate).update(x)
    assert posterior.log_evidence == pytest.approx(exact.log_evidence, abs=1e-6)
    assert_allclose(posterior.mean, exact.mean["precision"] * np.array([exact.location, -0.5]))
    assert posterior.predictive().log_density(x[0]) == pytest.approx(exact.predictive().log_density(x[0]))
    lower, upper = posterior.interval(0.9)
    assert_allclose([-2 * upper[1], -2 * lower[1]], exact.interval(0.9)["precision"])
    draws = exact.sample(jax.random.key(0), DRAWS)
    assert stats.binomtest(int((draws["mean"] * draws["precision"] < lower[0]).sum()), DRAWS, 0.05).pvalue > 1e-4


@pytest.mark.slow
def test_three_parameters_and_the_refusal_beyond():
    labels, concentration = [0, 3, 3, 1, 2, 3], np.array([1.0, 2.0, 0.7, 1.5])
    posterior = categorical(3).prior(concentration[:3], concentration.sum()).update(labels)
    exact = special.gammaln(concentration + np.bincount(labels)).sum() - special.gammaln(concentration).sum()
    assert posterior.log_evidence == pytest.approx(exact - np.log(special.poch(concentration.sum(), 6)), abs=1e-6)
    wide = categorical(4).prior(np.ones(4), 5).update(labels)
    assert_allclose(wide.total, [2, 2, 2, 4])
    assert "total[3]" in repr(wide)
    with pytest.raises(ModelError, match=r"up to 3 natural parameters, not 4.*jb\.sample"):
        _ = wide.log_evidence


@pytest.mark.slow
def test_a_parameter_with_two_bounds():
    """The Laplace distribution tilted by exp(ηx), whose conjugate prior is exp(η total)(1 - η²)^count."""
    family = ExponentialFamily(
        lambda x: x, lambda eta: -jnp.log1p(-(eta**2)), lambda x: -abs(x) - np.log(2), init=0, lower=-1, upper=1
    )
    before, after = (
        integrate.quad(lambda e, t=t, n=n: np.exp(e * t) * (1 - e * e) ** n, -1, 1)[0] for t, n in [(0, 0.1), (3, 1.1)]
    )
    assert family.prior(0, 0.1).update(3.0).log_evidence == pytest.approx(np.log(after / before / 2) - 3, abs=1e-7)


@pytest.mark.slow
def test_order_splitting_weights_and_no_data(no_compilation):
    prior = GAMMA.prior([-0.5, -2], 1)
    whole = prior.update(np.repeat(X, 2))
    expected = whole.log_evidence
    with no_compilation():
        for other in (prior.update(X, weights=2), prior.update(X[::-1]).update(X[:4]).update(X[4:])):
            assert_allclose([*other.total, other.count, other.log_evidence], [*whole.total, whole.count, expected])
    assert prior.update([]).log_evidence == 0


@pytest.mark.slow
@pytest.mark.parametrize("family", [GAMMA, GAUSSIAN])
def test_the_posterior_can_be_sampled(family):
    posterior = family.prior(family.mean(family.init), 1).update(X)
    draws = jb.sample(jax.random.key(0), posterior.target())
    assert draws.converged
    chains = draws["natural"].mean(1)
    assert np.all(abs(chains.mean(0) - posterior.mean) < 4.5 * stats.sem(chains))


def test_derivatives():
    def both(t):
        return BERNOULLI.natural(t / 3)[0] + BERNOULLI.prior(t, 3.0).update([1, 0]).log_evidence

    with jax.enable_x64():
        found = jax.jit(jax.grad(both))(1.2)
    # The sum is logit(t / 3) + log[t (3 - t) / 12].
    assert found == pytest.approx(2 / 1.2)


@pytest.mark.slow
def test_lowers_for_cuda(lowers_for_cuda):
    def everything(x):
        posterior = BERNOULLI.prior(1.0, 2.0).update(x)
        key, natural = jax.random.key(0), BERNOULLI.maximum_likelihood(x)
        laws = posterior.quantile(0.1), posterior.std, posterior.predictive().sample(key, 2), posterior.predictive().std
        return laws, posterior.log_evidence, BERNOULLI.fisher_information(natural)

    lowers_for_cuda(everything, np.array([0.0, 1.0]))


def test_bad_input_names_its_cause():
    with pytest.raises(DataError, match=r"x\[1\] is -1.*outside the support"):
        GAMMA.statistics([1.0, -1.0])
    with pytest.raises(DataError, match="outside the bounds"):
        GAMMA.mean([-0.5, 1])
    with pytest.raises(DataError, match="improper"):
        _ = BERNOULLI.prior(3, 2).update(1).log_evidence
    with pytest.raises(DataError, match="statistics of ExponentialFamily"):
        GAUSSIAN.maximum_likelihood(GAMMA.statistics(X))
    with pytest.raises(DataError, match=r"init\[0\] is 1"):
        ExponentialFamily(lambda x: x, lambda eta: -jnp.log(-eta), init=1, upper=0)
    with pytest.raises(ModelError, match="statistic returns shape"):
        ExponentialFamily(lambda x: x, logsumexp, init=[0, 0])
    with pytest.raises(ModelError, match="positive definite"):
        ExponentialFamily(lambda x: jnp.array([x, 1 - x]), logsumexp, init=[0, 0])
    with pytest.raises(ModelError, match="sampler"):
        GAMMA.prior([-0.5, -2], 1).predictive().sample(jax.random.key(0))


def test_a_predictive_without_a_variance_says_so():
    exponential = ExponentialFamily(lambda x: x, lambda eta: -jnp.log(-eta), init=-1, upper=0)
    for count in (0.5, 1, 3):
        predictive, exact = exponential.prior(2, count).predictive(), stats.lomax(count + 1, scale=2)
        assert_allclose([*predictive.mean, *predictive.std], [exact.mean(), exact.std()])
