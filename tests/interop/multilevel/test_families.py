"""Each family and link against statsmodels' maximum likelihood, on enough rows that the prior hardly matters."""

import functools

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import special, stats
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.othermod.betareg import BetaModel

from jbayes.interop import formula

pytestmark = [pytest.mark.slow, pytest.mark.optimized, pytest.mark.filterwarnings("ignore::UserWarning:statsmodels")]

ROWS = 900
RNG = np.random.default_rng(0)
DATA = pd.DataFrame(
    {"x": RNG.uniform(10, 14, ROWS), "site": RNG.choice(list("abc"), ROWS), "n": 1 + np.arange(ROWS) % 6}
)
X = np.column_stack([np.ones(ROWS), DATA.x, DATA.site == "b", DATA.site == "c"])
NAMES = ["intercept", "x", "site[T.b]", "site[T.c]"]
ETA = X @ [-4.6, 0.4, -0.5, 0.3]
MEAN, SHARE, LOG_N = np.exp(ETA), special.expit(ETA), np.log(DATA.n.to_numpy())
LINKS = {"logit": sm.families.links.Logit, "probit": sm.families.links.Probit, "cloglog": sm.families.links.CLogLog}
DATA = DATA.assign(
    binary=RNG.random(ROWS) < SHARE,
    successes=RNG.binomial(DATA.n, SHARE),
    poisson=RNG.poisson(DATA.n * MEAN),
    spread=RNG.poisson(DATA.n * MEAN * RNG.gamma(2, 1 / 2, ROWS)),
    inflated=RNG.poisson(DATA.n * MEAN) * (RNG.random(ROWS) > 0.3),
    positive=RNG.gamma(3, MEAN / 3),
    share=RNG.beta(8 * SHARE, 8 * (1 - SHARE)),
    noisy=MEAN + 0.4 * RNG.normal(size=ROWS),
    grade=1 + np.searchsorted([-1, 0.2, 1.5], ETA + RNG.logistic(size=ROWS)),
    choice=np.array(list("pqr"))[(np.c_[0 * ETA, ETA, -ETA / 2] + RNG.gumbel(size=(ROWS, 3))).argmax(1)],
)


@functools.cache
def fitted(response, family, link=None, more=""):
    return formula.fit(f"{response} ~ x + site{more}", DATA, family=family, link=link)


def assert_near(fit, names, estimates, errors):
    """Monte Carlo error is under 0.04 sd, and the posterior's skew and its prior move it by about 0.1."""
    found = fit.summary().loc[names]
    assert fit.converged
    np.testing.assert_array_less(np.abs(found["mean"].to_numpy() - estimates) / errors, 0.25)
    np.testing.assert_allclose(found["sd"], errors, rtol=0.1)


def assert_predicts(fit, y, law, log_density=None):
    """As the distribution at the maximum does, for the uncertainty of the parameters is small beside the noise."""
    rows, ends = fit.predict(DATA[:30]), np.array([0.1, 0.9])[:, None]
    np.testing.assert_allclose(rows.mean, law.mean()[:30], rtol=0.02)
    np.testing.assert_allclose(rows.std, law.std()[:30], rtol=0.04)
    if hasattr(law, "logpmf"):
        found = np.array(rows.interval(0.8))
        assert (law.cdf(np.resize(found.T, (ROWS, 2)).T)[:, :30] > ends - 0.015).all()
        assert (law.cdf(np.resize(found.T, (ROWS, 2)).T - 1)[:, :30] < ends + 0.015).all()
    else:
        np.testing.assert_allclose(np.array(rows.interval(0.8)) - law.ppf(ends)[:, :30], 0, atol=0.05 * law.std().max())
    expected = (log_density or (law.logpmf if hasattr(law, "logpmf") else law.logpdf))(y)[:30]
    np.testing.assert_allclose(rows.log_density(y[:30]), expected, atol=0.06)


@pytest.mark.parametrize("link", LINKS)
def test_binomial_counts(link):
    counts = np.c_[DATA.successes, DATA.n - DATA.successes]
    oracle = sm.GLM(counts, X, sm.families.Binomial(LINKS[link]())).fit()
    fit = fitted("cbind(successes, n - successes)", "binomial", link)
    assert_near(fit, NAMES, oracle.params, oracle.bse)
    assert_predicts(fit, DATA.successes, stats.binom(DATA.n, oracle.mu))
    np.testing.assert_allclose(fit.predict(DATA[["x", "site"]][:9]).mean, oracle.mu[:9], atol=0.005)
    np.testing.assert_array_equal(fit.predict(DATA[["x", "site", "n"]][:9]).mean, fit.predict(DATA[:9]).mean)


def test_a_binary_response_and_its_marginal_effects():
    oracle, fit = sm.Logit(DATA.binary, X).fit(disp=0), fitted("binary", "binomial")
    assert_near(fit, NAMES, oracle.params, oracle.bse)
    assert_predicts(fit, DATA.binary, stats.bernoulli(oracle.predict()))
    slope, margins = fit.marginal_effects("x").loc["x"], oracle.get_margeff()
    assert abs(slope["mean"] - margins.margeff[0]) < 0.25 * margins.margeff_se[0]
    assert slope["sd"] == pytest.approx(margins.margeff_se[0], rel=0.1)
    shares = [oracle.predict(np.c_[X[:, :2], np.tile(own, (ROWS, 1))]).mean() for own in ([0, 0], [1, 0], [0, 1])]
    contrasts = fit.marginal_effects("site")
    assert list(contrasts.index) == NAMES[2:]
    np.testing.assert_allclose(contrasts["mean"], np.subtract(shares[1:], shares[0]), atol=0.004)
    np.testing.assert_allclose(fit.average_predictions("site")["mean"], shares, atol=0.02)


def test_poisson_with_an_offset():
    oracle = sm.GLM(DATA.poisson, X, sm.families.Poisson(), offset=LOG_N).fit()
    fit = fitted("poisson", "poisson", more=" + offset(log(n))")
    assert_near(fit, NAMES, oracle.params, oracle.bse)
    assert_predicts(fit, DATA.poisson, stats.poisson(oracle.mu))
    assert fit.marginal_effects("n").loc["n", "mean"] == pytest.approx(np.mean(oracle.mu / DATA.n), rel=0.005)


def test_negative_binomial():
    oracle = sm.NegativeBinomial(DATA.spread.to_numpy(), X, offset=LOG_N).fit(disp=0, method="newton")
    fit, shape = fitted("spread", "negative_binomial", more=" + offset(log(n))"), 1 / oracle.params[-1]
    errors = oracle.bse * np.r_[np.ones(4), shape**2]
    assert_near(fit, [*NAMES, "shape"], np.r_[oracle.params[:4], shape], errors)
    assert_predicts(fit, DATA.spread, stats.nbinom(shape, shape / (shape + oracle.predict())))


def test_zero_inflated_poisson():
    oracle = sm.ZeroInflatedPoisson(DATA.inflated.to_numpy(), X, offset=LOG_N).fit(disp=0, maxiter=500)
    fit, zero = fitted("inflated", "zero_inflated_poisson", more=" + offset(log(n))"), special.expit(oracle.params[0])
    errors = oracle.bse * np.r_[zero * (1 - zero), np.ones(4)]
    assert_near(fit, ["zero_inflation", *NAMES], np.r_[zero, oracle.params[1:]], errors)
    assert_predicts(fit, DATA.inflated, oracle.get_distribution())


def test_gamma():
    oracle, fit = (
        sm.GLM(DATA.positive, X, sm.families.Gamma(sm.families.links.Log())).fit(),
        fitted("positive", "gamma"),
    )
    shape = stats.gamma.fit(DATA.positive / oracle.mu, floc=0)[0]
    errors = np.r_[
        oracle.bse / np.sqrt(oracle.scale * shape), (ROWS * (special.polygamma(1, shape) - 1 / shape)) ** -0.5
    ]
    assert_near(fit, [*NAMES, "shape"], np.r_[oracle.params, shape], errors)
    assert_predicts(fit, DATA.positive, stats.gamma(shape, scale=oracle.mu / shape))


def test_beta():
    oracle = BetaModel(DATA.share.to_numpy(), X).fit(disp=0)
    fit, precision, mean = fitted("share", "beta"), np.exp(oracle.params[-1]), oracle.predict()
    assert_near(fit, [*NAMES, "precision"], np.r_[oracle.params[:4], precision], oracle.bse * np.r_[[1] * 4, precision])
    # Near 0 and 1 the density is steep in the parameters, so it is averaged over their asymptotic distribution.
    drawn = np.random.default_rng(0).multivariate_normal(oracle.params, oracle.cov_params(), 2000)
    means, sizes = special.expit(drawn[:, :4] @ X[:30].T), np.exp(drawn[:, 4:])
    averaged = np.log(stats.beta.pdf(DATA.share[:30], sizes * means, sizes * (1 - means)).mean(0))
    assert_predicts(fit, DATA.share, stats.beta(precision * mean, precision * (1 - mean)), lambda _: averaged)


def test_gaussian_with_a_log_link():
    model = sm.GLM(DATA.noisy, X, sm.families.Gaussian(sm.families.links.Log()))
    oracle, fit = model.fit(start_params=[-4.6, 0.4, -0.5, 0.3]), fitted("noisy", "gaussian", "log")
    sigma = oracle.scale**0.5
    assert_near(fit, [*NAMES, "sigma"], np.r_[oracle.params, sigma], np.r_[oracle.bse, sigma / np.sqrt(2 * ROWS)])
    assert_predicts(fit, DATA.noisy, stats.norm(oracle.mu, sigma))


@pytest.mark.parametrize(("link", "noise"), [("logit", "logit"), ("probit", "probit"), ("cloglog", stats.gumbel_l)])
def test_ordinal(link, noise):
    model = OrderedModel(DATA.grade.to_numpy(), X[:, 1:], distr=noise)
    oracle = model.fit(np.array([0.3, -0.3, 0.2, 3, 0, 0]), method="bfgs", maxiter=500, disp=0)
    fit = fitted("grade", "ordinal", link)
    assert_near(fit, [*NAMES[1:], "cutpoint(1|2)"], oracle.params[:4], oracle.bse[:4])
    cutpoints, found = model.transform_threshold_params(oracle.params)[1:-1], fit.summary().iloc[3:]
    np.testing.assert_array_less(np.abs(found["mean"] - cutpoints), 0.25 * found["sd"])
    rows, shares = fit.predict(DATA[:30]), oracle.predict(X[:30, 1:])
    assert list(rows.probabilities) == [1, 2, 3, 4]
    np.testing.assert_allclose(rows.probabilities, shares, atol=0.005)
    np.testing.assert_allclose(rows.mean, shares @ [1, 2, 3, 4], atol=0.01)
    np.testing.assert_allclose(rows.std**2 + rows.mean**2, shares @ [1, 4, 9, 16], atol=0.06)
    clear = np.abs(shares.cumsum(1) - 0.5).min(1) > 0.005
    np.testing.assert_array_equal(rows.quantile(0.5)[clear], 1 + (shares.cumsum(1) < 0.5).sum(1)[clear])


def test_categorical():
    oracle, fit = sm.MNLogit(DATA.choice.to_numpy(str), X).fit(disp=0), fitted("choice", "categorical")
    assert_near(fit, [f"{name}[{own}]" for name in NAMES for own in "qr"], oracle.params.ravel(), oracle.bse.ravel())
    rows, shares = fit.predict(DATA[:30]), oracle.predict(X[:30])
    np.testing.assert_allclose(rows.probabilities[list("pqr")], shares, atol=0.005)
    np.testing.assert_allclose(rows.log_density(["q"] * 30), np.log(shares[:, 1]), atol=0.02)
    slopes = fit.marginal_effects("x")
    assert list(slopes["category"]) == list("pqr")
    np.testing.assert_allclose(slopes["mean"], oracle.get_margeff().margeff[0], atol=0.003)


def test_weights_count_as_repeated_rows():
    oracle = sm.GLM(DATA.poisson, X, sm.families.Poisson(), freq_weights=DATA.n - 1).fit()
    fit = formula.fit("poisson ~ x + site", DATA, family="poisson", weights=DATA.n - 1)
    assert_near(fit, NAMES, oracle.params, oracle.bse)
    slope = np.average(oracle.mu, weights=DATA.n - 1) * oracle.params.iloc[1]
    assert fit.marginal_effects("x").loc["x", "mean"] == pytest.approx(slope, rel=0.005)


def test_priors_that_are_set_are_in_the_users_units():
    """With one coefficient and the intercepts pinned down, the rest are those of a fit with that offset."""
    pinned = {"x": dist.Normal(0.25, 1e-4), "intercept": dist.Uniform(-3.0001, -2.9999)}
    fit = formula.fit("poisson ~ x + site + offset(log(n))", DATA, family="poisson", priors=pinned)
    oracle = sm.GLM(DATA.poisson, X[:, 2:], sm.families.Poisson(), offset=LOG_N + 0.25 * DATA.x - 3).fit()
    assert_near(fit, NAMES[2:], oracle.params, oracle.bse)
    assert (fit.priors.given, str(fit.priors["x"])) == (("intercept", "x"), "Normal(0.25, 0.0001)")
    odds = {"x[q]": dist.Normal(0.3, 1e-3), "intercept[r]": dist.Normal(2.0, 1e-3)}
    found = formula.fit("choice ~ x", DATA, family="categorical", priors=odds).summary()["mean"]
    np.testing.assert_allclose(found[list(odds)], [0.3, 2], atol=1e-3)
    shares = special.softmax(np.c_[0 * ETA, X[:, :2] @ found.to_numpy().reshape(2, 2)], axis=1)
    assert shares[:, 1].mean() == pytest.approx((DATA.choice == "q").mean(), abs=0.005)
