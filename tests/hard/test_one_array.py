"""Entry points that take one array, at extreme scales, in many types, and with one row or none."""

import warnings

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import jbayes as jb
from jbayes import conjugate, diagnostics
from jbayes.errors import JbayesError, JbayesWarning

KEY = jax.random.key(0)
Y = np.array([3.0, 1, 4, 1, 5, 9, 2, 6, 5, 3, 120, 8])
UNITS = [1e-12, 1e12, *10 ** np.random.default_rng(0).uniform(-12, 12, 2)]
GAUSSIAN = jb.Model(
    precision=lambda unit: dist.Gamma(2.0, 3 * unit**2),
    mean=lambda precision: dist.Normal(0.0, precision**-0.5),
    y=lambda mean, precision: dist.Normal(mean, precision**-0.5),
)


def _log_evidence(y):
    """Of the Gaussian model in units of 1, where the data are jointly Student-t."""
    return stats.multivariate_t(np.zeros(len(y)), 1.5 * (np.eye(len(y)) + 1), df=4).logpdf(y) if len(y) else 0.0


def _conjugate(y, unit):
    return conjugate.GaussianGamma(0.0, 1.0, 2.0, 3 * unit**2).update(y).log_evidence + len(y) * np.log(unit)


def _computed(y, unit):
    return jb.evidence.compute(KEY, GAUSSIAN.condition(y=y, unit=unit)).log_evidence + len(y) * np.log(unit)


def _sampled(y, unit):
    """The posterior sd is about 9, so these draws have an error of 0.04."""
    return jb.sample(KEY, GAUSSIAN.condition(y=y, unit=unit), num_chains=128, num_draws=500)["mean"].mean() / unit


def _direction(y):
    return np.angle(np.exp(2j * np.pi * y / 24).sum()) % (2 * np.pi) * 24 / (2 * np.pi)


def _stationary(y, unit):
    return jb.markov.stationary(jb.markov.metropolis_matrix(y))


# A call on data in some unit, the right answer from the data in units of 1, and the tolerance.
CALLS = {
    "GaussianGamma": (_conjugate, _log_evidence, 1e-9),
    "GaussianMean": (
        lambda y, unit: conjugate.GaussianMean(0.0, unit**-2, unit**-2).update(y).mean / unit,
        lambda y: y.sum() / (len(y) + 1),
        1e-9,
    ),
    "GaussianPrecision": (
        lambda y, unit: conjugate.GaussianPrecision(2.0, unit**2).update(y).quantile(0.3) * unit**2,
        lambda y: stats.gamma(2 + len(y) / 2, scale=1 / (1 + y @ y / 2)).ppf(0.3),
        1e-9,
    ),
    "GammaExponential": (
        lambda y, unit: conjugate.GammaExponential(2.0, unit).update(y).predictive().quantile(0.3) / unit,
        lambda y: stats.lomax(2 + len(y), scale=1 + y.sum()).ppf(0.3),
        1e-9,
    ),
    "evidence": (_computed, _log_evidence, 0.02),
    "sample": (_sampled, lambda y: y.sum() / (len(y) + 1), 0.2),
    "circular": (lambda y, unit: jb.circular.fit(y, period=24 * unit).mean / unit % 24, _direction, 1e-9),
    "markov": (_stationary, lambda y: y / y.sum(), 1e-9),
    "polynomial": (lambda y, unit: jb.basis.polynomial(2, center=0, scale=unit)(y), lambda y: np.c_[y, y * y], 1e-8),
    "fourier": (
        lambda y, unit: np.square(jb.basis.fourier(2, period=24 * unit).learn(y)(y)).sum(1),
        lambda y: np.full(len(y), 2),
        1e-9,
    ),
}
each_call = pytest.mark.parametrize("name", CALLS)


@pytest.mark.slow
@each_call
def test_units(name):
    call, oracle, tolerance = CALLS[name]
    for unit in UNITS:
        np.testing.assert_allclose(call(Y * unit, unit), oracle(Y), rtol=0, atol=tolerance)


@pytest.mark.slow
@each_call
def test_types(name):
    call, oracle, tolerance = CALLS[name]
    arrays = [Y.astype(kind) for kind in (np.int8, np.uint8, np.float16, np.float32)]
    for y in [*arrays, Y.tolist(), tuple(map(int, Y)), pd.Series(Y, index=range(5, 17)), pd.Series(Y, dtype="Int64")]:
        np.testing.assert_allclose(call(y, 1.0), oracle(Y), rtol=0, atol=tolerance)


@pytest.mark.slow
@each_call
@pytest.mark.parametrize("y", [Y[:0], Y[:1], np.ones(len(Y), bool)], ids=["no rows", "one row", "all true"])
def test_little_data(name, y):
    call, oracle, tolerance = CALLS[name]
    with warnings.catch_warnings(action="error"):
        try:
            found = call(y, 1.0)
        except (JbayesError, JbayesWarning):
            return
    np.testing.assert_allclose(found, oracle(y.astype(float)), rtol=0, atol=tolerance, equal_nan=False)


@each_call
@pytest.mark.parametrize("bad", [np.nan, np.inf, None, "four"])
def test_a_value_that_is_no_number_is_refused(name, bad):
    with pytest.raises(JbayesError):
        CALLS[name][0]([*Y[1:], bad], 1.0)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gaussian", "sigmoid", "tanh", "bspline", "wavelet", "fourier"])
def test_a_learned_basis_has_no_units(family):
    basis, x = getattr(jb.basis, family)(4), np.random.default_rng(0).uniform(size=20)
    for unit in UNITS:
        np.testing.assert_allclose(basis.learn(x * unit)(x * unit), basis.learn(x)(x), atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rhat", "ess_bulk", "ess_tail", "mcse_mean", "mcse_sd"])
def test_diagnostics_have_no_units_or_types(name):
    function, x = getattr(diagnostics, name), np.random.default_rng(0).integers(-128, 128, (4, 300)).astype(float)
    for unit in 2.0 ** np.array([-40, 40]):
        np.testing.assert_allclose(function(x * unit) / (unit if "mcse" in name else 1), function(x), rtol=1e-9)
    for form in (x.astype(np.int8), x.astype(np.float32), x.tolist(), pd.DataFrame(x)):
        np.testing.assert_allclose(function(form), function(x), rtol=1e-9)
    np.testing.assert_allclose(function(x > 0), function(1.0 * (x > 0)), rtol=1e-9)
    with pytest.raises(JbayesError):
        function(x[:, :0])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [bool, np.int8, np.uint8, np.float32])
def test_counts_do_not_overflow_their_type(kind):
    y = np.ones(300, kind)
    model = jb.Model(p=dist.Beta(1.0, 1.0), y=lambda p: dist.Bernoulli(p))
    np.testing.assert_allclose(jb.evidence.compute(KEY, model.condition(y=y)).log_evidence, -np.log(301))
    np.testing.assert_allclose(conjugate.BetaBinomial(1, 1).update(y).mean, 301 / 302)
    np.testing.assert_allclose(conjugate.GammaPoisson(1, 2).update(y).mean, 301 / 302)
    np.testing.assert_allclose(conjugate.DirichletCategorical([1, 1]).update(y).mean, [1 / 302, 301 / 302])
