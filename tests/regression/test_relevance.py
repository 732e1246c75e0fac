"""One precision for each weight or group, tuned bases, and families of bases."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from scipy import optimize, stats
from sklearn.linear_model import ARDRegression

import jbayes as jb
from jbayes.errors import DataError, FitWarning, ModelError

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 6)) * [1, 10, 0.1, 1, 1, 1]
Y = X[:, :3] @ [2.0, -0.1, 5.0] + rng.normal(0, 0.5, 60)
TEXTBOOK = dict(intercept=False, standardize=False)


def log_evidence(x, y, variances, noise):
    return stats.multivariate_normal(cov=x * variances @ x.T + noise * np.eye(len(y))).logpdf(y)


@pytest.mark.quick
@pytest.mark.parametrize("optimizer", [None, optax.lbfgs()], ids=["default", "lbfgs"])
def test_ard_is_the_posterior_at_a_maximum_of_the_evidence(optimizer):
    fit = jb.regression.fit(X, Y, ard=True, optimizer=optimizer, **TEXTBOOK)
    variances, noise = 1 / fit.alpha, 1 / fit.beta
    assert fit.log_evidence == pytest.approx(log_evidence(X, Y, variances, noise), abs=1e-8)
    found = optimize.minimize(lambda s: -log_evidence(X, Y, s[:6] ** 2, s[6] ** 2), np.ones(7))
    assert fit.log_evidence == pytest.approx(-found.fun, abs=1e-4)
    assert list(np.isinf(fit.alpha)) == list(fit.coef == 0) == list(np.abs(found.x[:6]) < 1e-3)
    gain = (X * variances).T @ np.linalg.inv(X * variances @ X.T + noise * np.eye(60))
    np.testing.assert_allclose(fit.coef, gain @ Y, atol=1e-9)
    kernel = jb.regression.equivalent_kernel(fit, np.eye(6))
    np.testing.assert_allclose(kernel * noise, np.diag(variances) - gain @ X * variances, atol=1e-9)
    np.testing.assert_allclose(fit.predict(X[:3]).latent_std ** 2, np.diag(X[:3] @ fit.covariance @ X[:3].T))


@pytest.mark.slow
def test_ard_agrees_with_scikit_learn_in_a_batch_and_ignores_units():
    scales = np.array([1.0, 1e6, 1e-6])[:, None]
    fit = jb.regression.fit(np.stack([X, X * 1e3 + 1e5, X]), scales * Y, ard=True)
    np.testing.assert_allclose(fit.coef / scales * [[1], [1e3], [1]], [fit.coef[0]] * 3, atol=1e-5)
    np.testing.assert_allclose(fit.coef[0], ARDRegression(tol=1e-9).fit(X, Y).coef_, atol=0.01)
    assert fit.alpha.shape == (3, 6)
    assert fit.predict(X[:4]).mean.shape == (3, 4)


@pytest.mark.slow
def test_two_columns_that_only_help_together_are_kept():
    base, gap = rng.normal(size=(2, 80))
    fit = jb.regression.fit(np.c_[base, base + 1e-3 * gap], gap + rng.normal(0, 0.1, 80), ard=True)
    np.testing.assert_allclose(fit.coef, [-1000, 1000], rtol=0.05)


@pytest.mark.slow
def test_a_relevance_vector_machine_is_sparse():
    x = rng.uniform(-10, 10, 100)
    fit = jb.regression.fit(
        x, np.sinc(x / np.pi) + rng.normal(0, 0.1, 100), basis=jb.basis.gaussian(centers=x, width=2.0), ard=True
    )
    grid = np.linspace(-9, 9, 50)
    assert np.count_nonzero(fit.coef) <= 12
    assert np.std(fit.predict(grid).mean - np.sinc(grid / np.pi)) < 0.05


@pytest.mark.slow
def test_groups_share_a_precision():
    t = rng.uniform(0, 5, 80)
    y, basis = (
        30 * (t - 2.5) + 0.5 * np.sin(2 * np.pi * t) + rng.normal(0, 0.3, 80),
        jb.basis.polynomial(2) + jb.basis.fourier(2, period=1.0),
    )
    fit, design = jb.regression.fit(t, y, basis=basis, ard="terms", **TEXTBOOK), basis(t)
    found = optimize.minimize(
        lambda u: -log_evidence(design, y, np.repeat(np.exp(u[:2]), [2, 4]), np.exp(u[2])),
        [5, 0, 0],
        method="Nelder-Mead",
        tol=1e-7,
    )
    assert fit.log_evidence == pytest.approx(-found.fun, abs=1e-5)
    np.testing.assert_allclose(1 / fit.alpha, np.repeat(np.exp(found.x[:2]), [2, 4]), rtol=0.01)
    same = jb.regression.fit(design, y, ard=["trend"] * 2 + ["season"] * 4, **TEXTBOOK)
    np.testing.assert_allclose(same.coef, fit.coef)


@pytest.mark.slow
@pytest.mark.parametrize("y", [np.full(60, 7.0), 3 * X[:, 0]], ids=["constant", "exact"])
def test_ard_on_an_exact_fit(y):
    with pytest.warns(FitWarning, match="noise is not identified"):
        fit = jb.regression.fit(np.c_[X, np.ones(60)], y, ard=True)
    np.testing.assert_allclose(fit.predict(np.c_[X, np.ones(60)]).mean, y, atol=1e-6)


@pytest.mark.slow
def test_the_tools_for_understanding_a_fit_take_ard():
    fit = jb.regression.fit(X, Y, ard=True, **TEXTBOOK)
    precision = np.linalg.inv(X / fit.alpha @ X.T + np.eye(60) / fit.beta)
    np.testing.assert_allclose(jb.regression.leave_one_out(fit, X, Y).mean, Y - precision @ Y / np.diag(precision))
    np.testing.assert_allclose(jb.regression.smoother_matrix(fit, X), np.eye(60) - precision / fit.beta, atol=1e-9)
    expected = stats.norm(X @ fit.coef, fit.beta**-0.5).logpdf(Y).sum()
    assert jb.regression.evidence_parts(fit).best_fit == pytest.approx(expected)


@pytest.mark.slow
def test_a_width_is_tuned_to_the_peak_of_the_evidence():
    x = rng.uniform(0, 1, 60)
    y = np.sin(9 * x) + rng.normal(0, 0.2, 60)
    fit = jb.regression.fit(x, y, basis=jb.basis.gaussian(8), tune="width", **TEXTBOOK)

    def objective(u):
        design = np.exp(-(((x[:, None] - np.linspace(x.min(), x.max(), 8)) / np.exp(u[0])) ** 2) / 2)
        return -log_evidence(design, y, *np.exp(u[1:]))

    found = optimize.minimize(objective, [-2, 0, -3])
    assert (fit.basis.width[0], fit.log_evidence) == pytest.approx((np.exp(found.x[0]), -found.fun), abs=1e-4)
    assert fit.evidence.optimized == ("alpha", "beta", "width")


@pytest.mark.slow
def test_periods_centres_and_own_parameters_are_found():
    t = rng.uniform(0, 100, 300)
    y = np.sin(2 * np.pi * t / np.array([[3.1], [2.6]])) + rng.normal(0, 0.3, 300)
    fit = jb.regression.fit(t, y, basis=jb.basis.fourier(1, period=3.0), tune="period")
    np.testing.assert_allclose(fit.basis.period[:, 0], [3.1, 2.6], atol=0.005)
    y = 3 * np.exp(-(((t - 42) / 6) ** 2) / 2) + 0.1 * np.maximum(t - 71, 0) + rng.normal(0, 0.1, 300)
    basis = jb.basis.gaussian(centers=[38.0], width=4.0) + jb.basis.from_function(
        lambda x, at: jnp.maximum(x - at, 0), at=65.0
    )
    tuned = jb.regression.fit(t, y, basis=basis, tune=["centers", "width", "at"], ard=True).basis
    found = [tuned.left.centers.item(), tuned.left.width.item(), tuned.right.parameters["at"]]
    np.testing.assert_allclose(found, [42, 6, 71], atol=0.7)


@pytest.mark.slow
def test_it_lowers_for_cuda_and_refuses_a_derivative(lowers_for_cuda):
    def coef(x, y):
        return jb.regression.fit(x, y, basis=jb.basis.gaussian(3), ard=True, tune="width").coef

    lowers_for_cuda(coef, X[:, 0], Y)
    with pytest.raises(ModelError, match="no derivative with ard or tune"):
        jax.grad(lambda y: jb.regression.fit(X, y, ard=True).log_evidence)(Y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(ard=True, alpha=1.0), "leave alpha out"),
        (dict(ard=[0, 1]), "there are 6 columns"),
        (dict(ard="terms"), "with a sum of bases"),
        (dict(tune="widht", basis=jb.basis.gaussian(3)), "Did you mean 'width'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(DataError, match=message):
        jb.regression.fit(X, Y, **options)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, dict(alpha=0.5, beta=4.0)], ids=["integrated", "given"])
def test_a_family_of_bases_equals_its_members(options):
    x, y = X[:12, 0], Y[:12]
    bases = {degree: jb.basis.polynomial(degree) for degree in (0, 1, 4)} | {"wide": jb.basis.gaussian(15)}
    options = options or dict(beta_prior=dist.Gamma(2.0, 1.0))
    comparison, single = jb.regression.compare_bases(x, y, bases, **options), "alpha" in options
    for name, basis in bases.items():
        own = (jb.regression.fit if single else jb.regression.integrate)(x, y, basis=basis, **options)
        member = comparison.results[name]
        assert member.log_evidence == pytest.approx(own.log_evidence, abs=1e-7)
        np.testing.assert_allclose(member.covariance, own.covariance, rtol=1e-6, atol=1e-9)
        np.testing.assert_allclose(member.predict(x[:3]).interval(), own.predict(x[:3]).interval(), rtol=1e-6)


@pytest.mark.slow
def test_21_degrees_compile_no_more_than_3(compilations):
    counts = []
    for rows, top in ((40, 3), (41, 21)):
        before = len(compilations)
        jb.regression.compare_bases(X[:rows, 0], Y[:rows], {d: jb.basis.polynomial(d) for d in range(top)})
        counts.append(len(compilations) - before)
    assert 0 < counts[1] <= counts[0] + 2
