"""Bands allow for hyperparameters that were learned. The oracles are simulation and brute-force quadrature."""

import pickle
import warnings

import jax
import numpy as np
import pytest
from scipy import special, stats

import jbayes as jb

pytestmark = pytest.mark.filterwarnings("ignore::jbayes.errors.JbayesWarning")
KEY, TEXTBOOK = jax.random.key(0), dict(intercept=False, standardize=False)
X = np.random.default_rng(0).normal(size=(12, 3))
Y = X @ [0.6, 0.0, -0.3] + np.random.default_rng(1).normal(size=12)


def assert_covers(hits):
    """92% to 98% of the time, to within two standard errors. ``hits`` has a row for each data set."""
    rates = np.mean(hits, axis=1)
    error = 2 * rates.std() / len(rates) ** 0.5
    assert 0.92 - error < rates.mean() < 0.98 + error


def hits(prediction, curves, rng):
    bands = prediction.interval(latent=True), prediction.interval()
    truths = curves, curves + rng.normal(size=curves.shape)
    return [(low < truth) & (truth < high) for (low, high), truth in zip(bands, truths, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize("sds", [0.4, 3.0, [2.0, 0.0, 0.0]], ids=["weak", "strong", "sparse"])
@pytest.mark.parametrize("options", [{}, {"beta": 1.0}, {"ard": True}], ids=str)
def test_regression_bands_cover(options, sds):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(600, 16, 3)), rng.normal(size=(600, 3)) * sds
    curves = np.einsum("bnm,bm->bn", x, weights)
    fit = jb.regression.fit(x[:, :12], curves[:, :12] + rng.normal(size=(600, 12)), **options)
    errors = np.sqrt(np.diagonal(fit.covariance, axis1=1, axis2=2))
    assert errors.min() > 0.05
    for found in (*hits(fit.predict(x[:, 12:]), curves[:, 12:], rng), np.abs(fit.coef - weights) < 1.96 * errors):
        assert_covers(found)


@pytest.mark.slow
@pytest.mark.parametrize("height", [1.0, 10.0])
def test_the_bands_of_a_tuned_basis_cover(height):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, (200, 26, 1))
    curves = height * np.exp(-(((x[..., 0] - rng.uniform(0.4, 0.6, (200, 1))) / 0.12) ** 2) / 2)
    y, basis = curves[:, :20] + rng.normal(size=(200, 20)), jb.basis.gaussian(centers=[0.5], width=0.15)
    prediction = (fit := jb.regression.fit(x[:, :20], y, basis=basis, tune=["centers", "width"])).predict(x[:, 20:])
    for found in hits(prediction, curves[:, 20:], rng):
        assert_covers(found)
    draws = fit.sample_curves(KEY, x[:, 20:], 400)
    assert np.mean(draws < prediction.quantile(0.1, latent=True)[:, None]) == pytest.approx(0.1, abs=0.01)
    # Bands could cover by being vast, as they would if a narrow bump between two rows could be of any height.
    assert np.quantile(prediction.latent_std, 0.9) < 2


@pytest.mark.slow
@pytest.mark.parametrize("height", [0.7, 4.0])
def test_the_bands_of_a_gaussian_process_cover(height):
    rng, found = np.random.default_rng(0), []
    for _ in range(80):
        x = np.r_[0, 1, rng.uniform(0, 1, 23)]
        curve = height * np.sin(2 * np.pi * (x + rng.uniform()))
        fit = jb.gp.fit(x[:15], curve[:15] + rng.normal(size=15))
        found.append(hits(prediction := fit.predict(x[15:]), curve[15:], rng))
    for each in np.swapaxes(found, 0, 1):
        assert_covers(each)
    draws = fit.sample_curves(KEY, x[15:], 40_000)
    np.testing.assert_allclose(np.mean((draws - prediction.mean) ** 2, 0), prediction.latent_std**2, rtol=0.06)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "given"), [(12, {}), (12, {"alpha": 2.0}), (12, {"beta": 0.7}), (2, {"beta": 0.7})], ids=str
)
def test_the_covariance_is_the_mean_square_error_by_quadrature(rows, given):
    x, y = X[:rows], Y[:rows]
    fit = jb.regression.fit(x, y, **given, **TEXTBOOK)
    grids = {"alpha": np.linspace(-40, 25, 200), "beta": np.linspace(-6, 4, 100)}
    alpha, beta = (own.reshape(-1, 1, 1) for own in np.meshgrid(*(given.get(n, np.exp(u)) for n, u in grids.items())))
    covariances = np.linalg.inv(alpha * np.eye(3) + beta * x.T @ x) if rows > 3 else None
    marginal = np.eye(rows) / beta + x @ x.T / alpha
    if covariances is None:
        covariances = (np.eye(3) - x.T @ np.linalg.solve(marginal, x[None]) / alpha) / alpha
        means = x.T @ np.linalg.solve(marginal, y[None, :, None]) / alpha
        log_evidence = -(np.linalg.slogdet(marginal)[1] + np.linalg.inv(marginal) @ y @ y) / 2
    else:
        means = beta * covariances @ (x.T @ y)[:, None]
        misfit = beta.ravel() * (y @ y - means[..., 0] @ x.T @ y)
        log_evidence = (np.linalg.slogdet(alpha * covariances)[1] + rows * np.log(beta.ravel()) - misfit) / 2
    g = np.ravel(beta / alpha) * np.sum(x**2) / rows
    weight = special.softmax(log_evidence - np.log1p(g) / 2 - ("alpha" not in given) * np.log1p(1 / g))
    errors = means - fit.coef[:, None]
    expected = np.tensordot(weight, covariances + errors * errors.mT, 1)
    np.testing.assert_allclose(fit.covariance, expected, rtol=2e-3, atol=1e-5)
    variance = np.diag(X @ expected @ X.T) + weight @ (1 / beta.ravel())
    np.testing.assert_allclose(fit.predict(X).std ** 2, variance, rtol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"ard": True}], ids=str)
def test_every_way_to_ask_agrees_and_survives_saving(options, tmp_path):
    fit = jb.regression.fit(X, Y, **options)
    prediction, draws = fit.predict(X + 1), fit.sample(KEY, 40_000)
    np.testing.assert_allclose(np.cov(draws["coef"].T), fit.covariance, atol=0.05 * fit.covariance.max())
    curves = draws["coef"] @ (X + 1).T + draws["intercept"][:, None]
    below = np.mean(curves < prediction.quantile(0.025, latent=True), axis=0)
    np.testing.assert_allclose(below, 0.025, atol=4 * stats.bernoulli(0.025).std() / 200)
    jb.save(tmp_path / "fit.npz", [fit, fit.predict(X + 1)])
    loaded, saved = jb.load(tmp_path / "fit.npz")
    for other in (loaded.predict(X + 1), saved, pickle.loads(pickle.dumps(fit.predict(X + 1)))):
        np.testing.assert_array_equal(other.std, prediction.std)


@pytest.mark.slow
def test_a_mean_costs_no_band_and_a_late_band_is_that_of_the_rows_given(monkeypatch):
    for fit in (jb.regression.fit(X, Y, ard=True), jb.gp.fit(X, Y)):
        with monkeypatch.context() as patch:
            patch.setattr("jbayes.regression._bands.map_problems", None)
            patch.setattr("jbayes.gp._fit.explore_hyperparameters", None)
            prediction = fit.predict(rows := X[:2].copy())
            assert np.isfinite(prediction.mean).all()
        rows[:] = 0
        # The chain first runs under this trace, in float32.
        slope = jax.grad(lambda step, fit=fit: fit.predict(X[:2] + step).std[0])(0.0)
        np.testing.assert_array_equal(prediction.std, fit.predict(X[:2]).std)
        above, below = (fit.predict(X[:2] + step).std[0] for step in (1e-5, -1e-5))
        assert slope == pytest.approx((above - below) / 2e-5, abs=1e-3)


@pytest.mark.slow
def test_a_gaussian_process_has_the_mean_square_error_of_quadrature():
    x, new = X[:, 0], np.array([-1.0, 0.5])
    fit = jb.gp.fit(x, Y, jb.gp.rbf(1.0), intercept=False)
    logs = np.reshape(np.meshgrid(*[np.linspace(-16, 8, 80)] * 2), (2, -1, 1, 1))
    variance, noise = np.exp(logs) * np.mean(Y**2)
    inverse = np.linalg.inv(variance * np.exp(-((x[:, None] - x) ** 2) / 2) + noise * np.eye(12))
    cross = variance * np.exp(-((new[:, None] - x) ** 2) / 2)
    log_prior = np.sum(logs / 2 + stats.halfcauchy.logpdf(np.exp(logs / 2)), axis=(0, 2, 3))
    weight = special.softmax(log_prior + (np.linalg.slogdet(inverse)[1] - inverse @ Y @ Y) / 2)
    errors = cross @ inverse @ Y - fit.predict(new).mean
    squares = weight @ (variance[..., 0] - np.sum(cross @ inverse * cross, axis=2) + errors**2)
    # The chain has about 150 effective draws of variances that vary by half their mean, so an sd is good to 2%.
    np.testing.assert_allclose(fit.predict(new).latent_std, squares**0.5, rtol=0.07)
    np.testing.assert_allclose(fit.predict(new).std, (squares + weight @ noise.ravel()) ** 0.5, rtol=0.07)


@pytest.mark.slow
@pytest.mark.optimized
def test_a_tuned_bump_does_not_hide_between_two_rows():
    """Scaled to unit variance, the far tail of a narrow bump fits one row. Its peak then predicts anything."""
    rng, grid = np.random.default_rng(0), np.linspace(0, 1, 201)
    x = rng.uniform(size=(200, 20, 1))
    x[:, :2, 0] = 0, 1
    y = 0.5 * np.sin(6 * x[..., 0]) + rng.normal(size=(200, 20))
    with warnings.catch_warnings(action="ignore"):
        fit = jb.regression.fit(x, y, basis=jb.basis.gaussian(6), tune=["centers", "width"])
    assert np.abs(fit.predict(grid[:, None]).mean).max() < 30 * np.abs(y).max()
