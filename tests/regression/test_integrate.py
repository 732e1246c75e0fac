import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

from jbayes.errors import DataError, FitWarning, ModelError
from jbayes.regression import integrate

D_X, D_Y = np.arange(6.0), np.array([1.1, 2.9, 5.2, 6.8, 9.1, 10.9])


def on_a_grid(x, y, alpha_prior, beta_prior, new):
    """The textbook hierarchy on a grid over (log α, log β), from the covariance of y."""
    alpha, beta = (np.exp(axis).ravel() for axis in np.meshgrid(*[np.linspace(-16, 8, 241)] * 2))
    covariance = x @ x.T / alpha[:, None, None] + np.eye(len(y)) / beta[:, None, None]
    solved = np.linalg.solve(covariance, np.c_[y, x @ new])
    log_joint = -(np.linalg.slogdet(2 * np.pi * covariance)[1] + solved[..., 0] @ y) / 2 + np.log(alpha * beta)
    log_joint += alpha_prior.logpdf(alpha) + beta_prior.logpdf(beta)
    coef = solved[..., 0] @ x / alpha[:, None]
    variance = new @ new / alpha - solved[..., 1] @ x @ new / alpha**2 + 1 / beta
    return special.logsumexp(log_joint) + 2 * np.log(0.1), special.softmax(log_joint), alpha, beta, coef, variance


@pytest.mark.quick
@pytest.mark.parametrize("columns", [2, 9])
def test_matches_a_grid_over_alpha_and_beta(columns):
    rng = np.random.default_rng(columns)
    x, new = rng.normal(size=(7, columns)), rng.normal(size=columns)
    y = x @ rng.normal(size=columns) + rng.normal(size=7)
    priors = dict(alpha_prior=dist.Gamma(2.0, 1.5), beta_prior=dist.Gamma(3.0, 2.0))
    result = integrate(x, y, **priors, intercept=False, standardize=False)
    oracle = on_a_grid(x, y, stats.gamma(2, scale=1 / 1.5), stats.gamma(3, scale=1 / 2), new)
    log_evidence, weight, alpha, beta, coef, variance = oracle
    assert result.converged
    assert result.log_evidence == pytest.approx(log_evidence, abs=1e-7)
    np.testing.assert_allclose(result.coef, weight @ coef, rtol=1e-6)
    for name, values in (("alpha", alpha), ("beta", beta)):
        assert getattr(result, name) == pytest.approx(weight @ values, rel=1e-6)
        assert getattr(result, f"{name}_std") ** 2 == pytest.approx(np.cov(values, aweights=weight, ddof=0), rel=1e-6)
    prediction, total = result.predict(new[None]), weight @ variance + np.cov(coef @ new, aweights=weight, ddof=0)
    assert prediction.std**2 == pytest.approx(total, rel=1e-5)
    assert new @ result.covariance @ new == pytest.approx(total - weight @ (1 / beta), rel=1e-5)
    assert weight @ stats.norm(coef @ new, np.sqrt(variance)).cdf(prediction.quantile(0.9)) == pytest.approx(0.9)
    draws = result.sample(jax.random.key(0), 100_000)
    for values, mean in ((draws["alpha"], result.alpha), (draws["beta"], result.beta)):
        assert abs(values.mean() - mean) < 4 * stats.sem(values)
    squares = (draws["coef"] @ new - prediction.mean) ** 2
    assert abs(squares.mean() - prediction.latent_std**2) < 4 * stats.sem(squares)


@pytest.mark.slow
def test_the_band_is_student_t():
    """Flat priors give 0.49925, which the default priors approach and vaguer ones reach."""
    low, high = integrate(D_X, D_Y).predict([2.5]).interval(0.95)
    assert (high - low) / 2 == pytest.approx(0.49925, abs=1e-3)
    vague = dict(alpha_prior=dist.Gamma(1e3, 1e12), beta_prior=dist.Gamma(1e-9, 1e-12))
    low, high = integrate(D_X, D_Y, **vague).predict([2.5]).interval(0.95)
    assert (high - low) / 2 == pytest.approx(0.49925, abs=1e-5)


@pytest.mark.parametrize(("y_unit", "x_unit", "origin"), [(1e6, 1, 0), (1e-6, 1, 0), (1, 1e-9, 0), (1, 1, 1000)])
@pytest.mark.parametrize("standardize", [True, False])
def test_default_priors_follow_the_units(y_unit, x_unit, origin, standardize):
    base = integrate(D_X, D_Y, standardize=standardize)
    moved = integrate(D_X * x_unit + origin, D_Y * y_unit, standardize=standardize)
    assert moved.log_evidence == pytest.approx(base.log_evidence - 5 * np.log(y_unit), abs=1e-7)
    assert moved.predict([7 * x_unit + origin]).std == pytest.approx(base.predict([7]).std * y_unit)


@pytest.mark.slow
def test_the_empty_model_has_a_closed_form_and_usually_wins_on_noise():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(400, 50, 2)), rng.normal(size=(400, 50))
    empty = integrate(np.zeros((50, 0)), y)
    rate, half = 1e-20 * y.var(1), 49 / 2
    expected = special.gammaln(half + 1e-3) - special.gammaln(1e-3) + 1e-3 * np.log(rate) - np.log(50) / 2
    expected -= half * np.log(2 * np.pi) + (half + 1e-3) * np.log(25 * y.var(1) + rate)
    np.testing.assert_allclose(empty.log_evidence, expected, atol=1e-6, rtol=0)
    assert np.mean(empty.log_evidence > integrate(x, y).log_evidence) > 0.9
    assert np.all(integrate(x, y + 2 * x[..., 0]).log_evidence > integrate(x[..., :0], y + 2 * x[..., 0]).log_evidence)


@pytest.mark.slow
def test_weights_are_repeated_rows():
    weights = [1, 2, 0, 3, 1, 1]
    one, other = integrate(D_X, D_Y, weights=weights), integrate(np.repeat(D_X, weights), np.repeat(D_Y, weights))
    assert one.log_evidence == pytest.approx(other.log_evidence)
    np.testing.assert_allclose(one.predict(D_X).interval(), other.predict(D_X).interval())


@pytest.mark.parametrize(("y", "at_ten"), [(np.full(6, 7.0), 7), (2 * D_X + 1, 21)])
def test_an_exact_fit_is_flagged(y, at_ten):
    with pytest.warns(FitWarning, match="noise is not identified"):
        result = integrate(D_X, y)
    assert result.predict([10]).mean == pytest.approx(at_ten)


@pytest.mark.slow
def test_bad_input():
    with pytest.raises(DataError, match="alpha_prior must be a NumPyro Gamma"):
        integrate(D_X, D_Y, alpha_prior=dist.HalfNormal(1.0))
    with pytest.warns(FitWarning, match="Problems 1 have"):
        result = integrate(D_X, [D_Y, D_Y * np.nan])
    assert result.log_evidence[0] == pytest.approx(integrate(D_X, D_Y).log_evidence)


@pytest.mark.slow
def test_derivatives():
    with jax.enable_x64():
        slope = jax.grad(lambda c: integrate(D_X, D_Y * c).log_evidence)(2.0)
    assert float(slope) == pytest.approx(-5 / 2)
    with pytest.raises(ModelError, match="no derivative for x"):
        jax.grad(lambda c: integrate(D_X * c, D_Y).log_evidence)(2.0)


@pytest.mark.slow
def test_lowers_for_cuda(lowers_for_cuda):
    def everything(key, x, y):
        result = integrate(x, y)
        return result.predict(x).interval(), result.covariance, result.sample(key)

    lowers_for_cuda(everything, jax.random.PRNGKey(0), D_X, D_Y)
