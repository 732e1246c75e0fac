import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from scipy import optimize, stats

import jbayes as jb
from jbayes.errors import DataError, FitWarning, ModelError

KEY = jax.random.key(0)
POSITIVE = jb.flat(support=dist.constraints.positive)
rng = np.random.default_rng(0)
X = rng.normal(size=(40, 4))
Y = X @ [1.0, -1.0, 0.5, 0.0] + rng.normal(size=40)
REGRESSION = jb.Model(
    alpha=dist.Gamma(5.0, 1.0),
    beta=dist.Gamma(1.0, 1.0),
    w=lambda alpha: dist.Normal(jnp.zeros(4), alpha**-0.5),
    y=lambda w, beta, X: dist.Normal(X @ w, beta**-0.5),
)


def maximum(function, start):
    options = {"xatol": 1e-9, "fatol": 1e-12, "maxiter": 5000}
    found = optimize.minimize(lambda u: -function(u), start, method="Nelder-Mead", options=options)
    return found.x, -found.fun


def log_evidence(logs):
    return stats.multivariate_normal(cov=X @ X.T / np.exp(logs[0]) + np.eye(40) / np.exp(logs[1])).logpdf(Y)


@pytest.mark.quick
@pytest.mark.parametrize("optimizer", [None, optax.adam(0.05)], ids=["default", "adam"])
def test_the_exact_evidence_and_its_curvature(optimizer):
    result = jb.evidence.optimize(KEY, REGRESSION.condition(X=X, y=Y), ["alpha", "beta"], optimizer=optimizer)
    logs, height = maximum(log_evidence, [0, 0])
    assert (result.method, result.converged, result.optimized, len(result.optima)) == (
        "exact",
        True,
        ("alpha", "beta"),
        1,
    )
    np.testing.assert_allclose([result.values["alpha"], result.values["beta"]], np.exp(logs), rtol=1e-4)
    assert result.log_evidence == pytest.approx(height, abs=1e-8)
    diagonal = [
        (2 * height - log_evidence(logs + step) - log_evidence(logs - step)) / 1e-6 for step in 1e-3 * np.eye(2)
    ]
    np.testing.assert_allclose(np.diag(result.curvature), diagonal, rtol=1e-3)


@pytest.mark.slow
def test_the_hyperprior_counts_only_on_request_and_units_do_not_matter(no_compilation):
    result = jb.evidence.optimize(KEY, REGRESSION.condition(X=X, y=Y), ["alpha", "beta"], hyperprior=True)
    logs = maximum(lambda u: log_evidence(u) + stats.gamma.logpdf(np.exp(u), [5, 1]).sum(), [0, 0])[0]
    assert result.values["alpha"] == pytest.approx(np.exp(logs[0]), rel=1e-4)
    assert result.log_evidence == pytest.approx(log_evidence(logs), abs=1e-3)
    base = jb.evidence.optimize(KEY, REGRESSION.condition(X=X, y=Y), ["alpha", "beta"])
    with no_compilation():
        moved = jb.evidence.optimize(KEY, REGRESSION.condition(X=X, y=1e6 * Y), ["alpha", "beta"])
    assert moved.values["alpha"] * 1e12 == pytest.approx(base.values["alpha"], rel=1e-3)


@pytest.mark.slow
def test_a_location_in_large_units_and_a_start_from_a_fixed_value():
    y = 1e6 * (3 + rng.normal(size=20))
    model = jb.Model(
        mean=jb.flat(),
        sd=POSITIVE,
        u=lambda mean, sd: dist.Normal(mean, sd).expand([20]),
        y=lambda u: dist.Normal(u, 5e5),
    )
    result = jb.evidence.optimize(KEY, model.condition(y=y, sd=1e6), ["mean", "sd"])
    np.testing.assert_allclose(list(result.values.values()), [y.mean(), np.sqrt(y.var() - 25e10)], rtol=1e-3)
    assert result.improper == ()


@pytest.mark.slow
def test_distinct_optima_are_listed():
    model = jb.Model(c=dist.Normal(0.0, 2.0), y=lambda c: dist.Normal(jnp.stack([c**2, c / 4]), 1.0))
    result = jb.evidence.optimize(KEY, model.condition(y=[4.0, 1.0]), "c", num_starts=16)
    expected = [maximum(lambda c: stats.norm.logpdf([4, 1], [c[0] ** 2, c[0] / 4]).sum(), [s]) for s in (2, -2)]
    found = [(values["c"], height) for values, height in result.optima]
    np.testing.assert_allclose(found, [(c[0], height) for c, height in expected], atol=1e-4)


@pytest.mark.slow
def test_an_optimum_at_the_edge_is_reported():
    model = jb.Model(sd=POSITIVE, u=lambda sd: dist.Normal(0.0, sd), y=lambda u: dist.Normal(u, 1.0))
    with pytest.warns(FitWarning, match="flat in sd"):
        result = jb.evidence.optimize(KEY, model.condition(y=0.5), "sd")
    assert result.log_evidence == pytest.approx(stats.norm.logpdf(0.5), abs=1e-5)


COUNTS = np.array([0, 1, 7, 2, 0, 12, 3, 1])
GROUPS = jb.Model(sd=POSITIVE, u=lambda sd: dist.Normal(jnp.zeros(8), sd), y=lambda u: dist.Poisson(2 * jnp.exp(u)))


@pytest.mark.slow
def test_the_laplace_approximation_is_differentiated_through_its_mode():
    def laplace(log_sd):
        sd = np.exp(log_sd[0])
        modes = np.array([optimize.brentq(lambda u, n=n: n - 2 * np.exp(u) - u / sd**2, -20, 20) for n in COUNTS])
        peaks = stats.poisson.logpmf(COUNTS, 2 * np.exp(modes)) - modes**2 / (2 * sd**2)
        return np.sum(peaks - np.log1p(2 * np.exp(modes) * sd**2) / 2)

    result = jb.evidence.optimize(KEY, GROUPS.condition(y=COUNTS), "sd", gradients="laplace")
    logs, height = maximum(laplace, [0])
    assert (result.method, result.gradients) == ("laplace", "laplace")
    assert (result.values["sd"], result.log_evidence) == pytest.approx((np.exp(logs[0]), height), abs=1e-4)


@pytest.mark.slow
def test_gradients_from_draws_reach_the_true_optimum():
    nodes, weights = np.polynomial.hermite_e.hermegauss(120)

    def exact(log_sd):
        likelihoods = stats.poisson.pmf(COUNTS[:, None], 2 * np.exp(np.exp(log_sd[0]) * nodes))
        return np.log(likelihoods @ weights / np.sqrt(2 * np.pi)).sum()

    result = jb.evidence.optimize(KEY, GROUPS.condition(y=COUNTS), "sd", gradients="draws")
    logs, height = maximum(exact, [0])
    # The mean slope over 16,384 draws has an error of about 1% of the sd of log sd, which is 0.35.
    assert np.log(result.values["sd"]) == pytest.approx(logs[0], abs=0.02)
    assert result.log_evidence == pytest.approx(height, abs=4 * result.se + 1e-3)


@pytest.mark.slow
def test_the_bayesian_lasso(published):
    from sklearn.datasets import load_diabetes

    x, y = load_diabetes(return_X_y=True)
    model = jb.Model(
        penalty=POSITIVE,
        mu=jb.flat(),
        log_sigma=jb.flat(),
        w=lambda log_sigma, penalty: dist.Laplace(jnp.zeros(10), jnp.exp(log_sigma) / penalty),
        y=lambda mu, w, log_sigma, x: dist.Normal(mu + x @ w, jnp.exp(log_sigma)),
    )
    result = jb.evidence.optimize(KEY, model.condition(x=x, y=y - y.mean()), over=["penalty"])
    assert (result.gradients, result.converged) == ("draws", True)
    known = published["bayesian_lasso_diabetes"]["computed"]["lambda_marginal_ml"]
    assert result.values["penalty"] == pytest.approx(known, abs=0.005)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (dict(over=["alfa"]), ModelError, "Did you mean 'alpha'"),
        (dict(over=["X"]), ModelError, "make it a variable"),
        (dict(over=[]), DataError, "no variable"),
        (dict(over=["w"]), ModelError, "prior of w depends on alpha"),
        (dict(over=["alpha"], optimizer="adam"), DataError, "optax"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jb.evidence.optimize(KEY, REGRESSION.condition(X=X, y=Y), **arguments)
