import jax
import numpy as np
import optax
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import jbayes as jb
from jbayes.errors import DataError, FitWarning, ModelCheckWarning, ModelError

gp = jb.gp
rng = np.random.default_rng(0)
X = rng.uniform(0, 3, (200, 2))
Y = np.sin(2 * X[:, 0]) + 0.3 * X[:, 1] + rng.normal(0, 0.2, 200)
NEW = rng.uniform(0.1, 2.9, (5, 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs", "columns"),
    [
        (gp.rbf([0.7, 2.0], 1.5), 1.5 * kernels.RBF([0.7, 2.0]), 2),
        (
            gp.matern(0.5, 0.7, 1.0) + gp.matern(2.5, 2.0, 1.0),
            kernels.Matern(0.7, nu=0.5) + kernels.Matern(2, nu=2.5),
            2,
        ),
        (gp.matern(1.5, 2.0, 2.0) * gp.linear(standardize=False), 2 * kernels.Matern(2) * kernels.DotProduct(0), 2),
        (gp.periodic(1.3, 0.8, 1.0) * gp.rbf(3.0), kernels.ExpSineSquared(0.8, 1.3) * kernels.RBF(3.0), 1),
    ],
    ids=["rbf", "sum", "product", "periodic"],
)
def test_values_agree_with_scikit_learn(ours, theirs, columns):
    x, new = X[:, :columns], NEW[:, :columns]
    fit = gp.fit(x, Y, ours, noise_variance=0.1, intercept=False)
    peer = GaussianProcessRegressor(theirs, alpha=0.1, optimizer=None).fit(x, Y)
    (mean, covariance), prediction = peer.predict(new, return_cov=True), fit.predict(new)
    assert fit.log_evidence == pytest.approx(peer.log_marginal_likelihood_value_, abs=1e-8)
    np.testing.assert_allclose([prediction.mean, prediction.latent_std**2], [mean, np.diag(covariance)], atol=1e-9)
    curves = fit.sample_curves(jax.random.key(0), new, 40_000)
    np.testing.assert_allclose(np.cov(curves.T), covariance, atol=0.03 * covariance.max())


@pytest.mark.quick
@pytest.mark.parametrize("optimizer", [None, optax.adam(0.1)], ids=["default", "adam"])
def test_the_optimum_agrees_with_scikit_learn(optimizer):
    fit = gp.fit(X, Y, intercept=False, optimizer=optimizer, num_starts=2)
    peer = GaussianProcessRegressor(1.0 * kernels.RBF([1.0, 1.0]) + kernels.WhiteKernel(0.1), alpha=0).fit(X, Y)
    assert fit.log_evidence == pytest.approx(peer.log_marginal_likelihood_value_, abs=1e-5)
    found = [fit.kernel.variance, *fit.kernel.length_scale, fit.noise_variance]
    np.testing.assert_allclose(found, np.exp(peer.kernel_.theta), rtol=0.01)


@pytest.mark.slow
def test_a_basis_kernel_is_a_regression():
    basis = jb.basis.polynomial(5)
    fit, line = gp.fit(X, Y, gp.features(basis), num_starts=1), jb.regression.fit(X, Y, basis=basis)
    assert (1 / fit.kernel.variance, 1 / fit.noise_variance) == pytest.approx((line.alpha, line.beta), rel=1e-3)
    assert jb.evidence.compare({0: fit, 1: line}).log_bayes_factor(0, 1)[0] == pytest.approx(0, abs=1e-6)
    np.testing.assert_allclose(fit.predict(NEW).latent_std, line.predict(NEW).latent_std, rtol=0.05)
    fit = gp.fit(X, Y, fit.kernel, noise_variance=fit.noise_variance)
    line = jb.regression.fit(X, Y, basis=basis, alpha=line.alpha, beta=line.beta)
    ours, theirs = fit.predict(NEW), line.predict(NEW)
    np.testing.assert_allclose([ours.mean, ours.latent_std], [theirs.mean, theirs.latent_std], atol=1e-4)
    average = jb.evidence.compare({0: fit, 1: line}).predict(NEW)
    np.testing.assert_allclose(average.interval(), theirs.interval(), atol=1e-3)


@pytest.mark.slow
def test_units_and_origin_do_not_matter_and_compile_nothing(no_compilation):
    base = gp.fit(X, Y, gp.matern(), num_starts=2)
    with no_compilation():
        moved = gp.fit(X * [1e-6, 1e3] + [0, 1e6], 1e6 * Y + 1e9, gp.matern(), num_starts=2)
    np.testing.assert_allclose(moved.kernel.length_scale, base.kernel.length_scale * [1e-6, 1e3], rtol=1e-3)
    assert moved.log_evidence == pytest.approx(base.log_evidence - 199 * np.log(1e6), abs=1e-5)


def test_curve_and_observation_bands():
    found = gp.fit([0.0], [1.0], gp.rbf(1.0, 1.0), noise_variance=0.25, intercept=False).predict([0.0])
    np.testing.assert_allclose([found.mean, found.latent_std, found.std], [[0.8], [0.447214], [0.670820]], atol=1e-6)


def test_jitter_is_added_only_where_needed_and_is_reported():
    x = np.linspace(0, 1, 50)
    fit = gp.fit(x, np.sin(x), gp.rbf(1.0, 1.0), noise_variance=1e-8, intercept=False)
    assert (fit.log_evidence, fit.jitter) == (pytest.approx(371.59, abs=0.01), 0)
    with pytest.warns(FitWarning, match="jitter of"):
        fit = gp.fit(x, np.sin(x), gp.rbf(1.0, 1.0), noise_variance=0.0, intercept=False)
    assert 0 < fit.jitter < 1e-10
    assert fit.predict([0.5]).mean == pytest.approx(np.sin(0.5), abs=1e-6)


@pytest.mark.slow
def test_the_gradient_at_coincident_points(lowers_for_cuda):
    def log_evidence(length):
        x, kernel = np.array([[0.0, 0], [0, 0], [1, 1]]), gp.matern(1.5, length, 1.0)
        return gp.fit(x, [1, 1.2, 0], kernel, noise_variance=0.1, intercept=False).log_evidence

    with jax.enable_x64():
        assert jax.device_get(jax.value_and_grad(log_evidence)(1.0)) == pytest.approx((-2.708314, -0.0359165), abs=1e-6)
    lowers_for_cuda(lambda x, y: gp.fit(x, y).predict(x).mean, X, Y)
    with pytest.raises(ModelError, match="every hyperparameter is given"):
        jax.grad(lambda y: gp.fit(X, y).log_evidence)(Y)


@pytest.mark.slow
def test_several_starts_find_the_better_optimum_for_co2(co2):
    fit = gp.fit(*co2)
    assert fit.log_evidence - fit.start_evidences.min() > 340
    assert fit.kernel.length_scale < 1
    with pytest.warns(ModelCheckWarning, match="lag 1"):
        poor = gp.fit(*co2, gp.rbf(50.0), tune="length_scale", num_starts=1)
    assert fit.log_evidence - poor.log_evidence == pytest.approx(347, abs=5)


@pytest.mark.slow
def test_a_period_is_refined_and_far_points_are_flagged():
    t = rng.uniform(0, 20, 120)
    x, y = np.c_[rng.normal(size=120), t], np.sin(2 * np.pi * t / 2.03) ** 3 + rng.normal(0, 0.1, 120)
    fit = gp.fit(x, y, gp.periodic(2.0).on(1), tune="period")
    assert fit.kernel.period == pytest.approx(2.03, abs=0.003)
    with pytest.warns(ModelCheckWarning, match="1 of 2 points lie beyond"):
        assert list(fit.predict([[0, 10], [0, 30]]).extrapolated) == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize("y", [np.full(20, 7.0), np.sin(np.arange(20) / 5)], ids=["constant", "smooth"])
def test_an_exact_fit_says_that_the_noise_is_not_identified(y):
    with pytest.warns(FitWarning, match="noise is not identified"):
        fit = gp.fit(np.arange(20), y)
    assert fit.predict([3]).mean == pytest.approx(y[3], abs=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gp.fit(X, Y[:, None]), r"y has shape \(200, 1\)"),
        (lambda: gp.fit(X, Y * np.nan), r"y\[0\] is nan"),
        (lambda: gp.fit(np.zeros(10_001), np.zeros(10_001)), "takes 10,000 rows"),
        (lambda: gp.fit(X, Y, gp.rbf([1.0, 2.0, 3.0])), "3 values, but the kernel gets 2"),
        (lambda: gp.fit(X, Y, gp.rbf().on(2)), "reads column 2"),
        (lambda: gp.fit(X, Y, gp.rbf), "must come from jb.gp"),
        (lambda: gp.fit(X, Y, tune="lengthscale"), "Did you mean 'length_scale'"),
        (lambda: gp.fit(X, Y, noise_variance=-1.0), "not negative"),
        (lambda: gp.matern(2.0), "nu must be"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(DataError, match=message):
        call()
