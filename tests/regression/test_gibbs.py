import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS
from scipy import stats

import jbayes as jb
from jbayes.errors import DataError

KEY = jax.random.key(0)
SIZES = dict(num_chains=128, num_draws=500)
PRIORS = dict(alpha_prior=dist.Gamma(3.0, 2.0), beta_prior=dist.Gamma(4.0, 1.0))


def problem(rows, columns):
    rng = np.random.default_rng(rows)
    x = rng.normal(size=(rows, columns)) * rng.uniform(0.1, 10, columns) + 3
    return x, x[:, 0] / x[:, 0].std() + rng.normal(size=rows) + 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((30, 3), {}),
        ((30, 3), dict(weights=np.arange(30) % 3, intercept=False, standardize=False, **PRIORS)),
        ((6, 9), PRIORS),
    ],
    ids=["defaults", "weighted", "wide"],
)
def test_matches_the_quadrature(shape, options, assert_moments):
    x, y = problem(*shape)
    draws, exact = jb.regression.sample(KEY, x, y, **options, **SIZES), jb.regression.integrate(x, y, **options)
    assert_moments(draws["alpha"], exact.alpha, exact.alpha_std)
    assert_moments(draws["beta"], exact.beta, exact.beta_std)
    assert_moments(draws["coef"], exact.coef, np.sqrt(np.diag(exact.covariance)))
    curve = exact.predict(x[:2])
    assert_moments(
        draws["coef"] @ x[:2].T + np.asarray(draws.get("intercept", 0))[..., None], curve.mean, curve.latent_std
    )


@pytest.mark.slow
def test_matches_nuts_on_a_model_written_in_numpyro():
    x, y = problem(30, 3)

    def model():
        alpha, beta = numpyro.sample("alpha", dist.Gamma(3.0, 2.0)), numpyro.sample("beta", dist.Gamma(4.0, 1.0))
        coef = numpyro.sample("coef", dist.Normal(0, alpha**-0.5 / x.std(0)))
        intercept = numpyro.sample("intercept", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.sample("y", dist.Normal(intercept + x @ coef, beta**-0.5), obs=y)

    mcmc = MCMC(NUTS(model, dense_mass=True), num_warmup=1000, num_samples=10_000, progress_bar=False)
    mcmc.run(KEY)
    draws = jb.regression.sample(KEY, x, y, **PRIORS, **SIZES)
    for name, theirs in jax.device_get(mcmc.get_samples(group_by_chain=True)).items():
        for statistic, error in ((np.mean, jb.diagnostics.mcse_mean), (np.std, jb.diagnostics.mcse_sd)):
            gap = statistic(draws[name], (0, 1)) - statistic(theirs, (0, 1))
            assert np.all(np.abs(gap) < 4 * np.hypot(error(draws[name]), error(theirs))), name


def test_the_target_has_the_stated_density():
    (x, y), weights = problem(30, 3), np.arange(30) % 3
    values = dict(alpha=0.5, beta=2.0, coef=np.array([0.1, -0.2, 0.3]), intercept=9.0)
    expected = stats.gamma(3, scale=1 / 2).logpdf(0.5) + stats.gamma(4).logpdf(2)
    expected += stats.norm(0, np.sqrt(2) / np.repeat(x, weights, 0).std(0)).logpdf(values["coef"]).sum()
    expected += weights @ stats.norm(9 + x @ values["coef"], np.sqrt(1 / 2)).logpdf(y)
    assert jb.regression.target(x, y, weights=weights, **PRIORS).log_density(values) == pytest.approx(expected)


@pytest.mark.quick
def test_units_do_not_matter_and_compile_nothing(no_compilation):
    x, y = problem(30, 3)
    base = jb.regression.sample(KEY, x, y, **SIZES)
    with no_compilation():
        moved = jb.regression.sample(KEY, x * 1e-3 + 1, y * 1e6, **SIZES)
    np.testing.assert_allclose(moved["coef"], base["coef"] * 1e9, rtol=1e-6, atol=1)


@pytest.mark.slow
def test_no_columns(assert_moments):
    y = problem(30, 3)[1]
    law = stats.t(29, y.mean(), stats.sem(y))
    draws = jb.regression.sample(KEY, np.zeros((30, 0)), y, **SIZES)
    assert_moments(draws["intercept"], law.mean(), law.std())


def test_bad_input():
    x, y = problem(30, 3)
    with pytest.raises(DataError, match="one problem"):
        jb.regression.sample(KEY, x, [y, y])
    with pytest.raises(DataError, match=r"y\[0\] is nan"):
        jb.regression.sample(KEY, x, y * np.nan)


@pytest.mark.slow
def test_lowers_for_cuda(lowers_for_cuda):
    lowers_for_cuda(jb.regression.sample, jax.random.PRNGKey(0), *problem(30, 3))
