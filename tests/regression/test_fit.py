import jax
import mpmath
import numpy as np
import optax
import pytest
from scipy import optimize, stats

import jbayes as jb
from jbayes._tracing.jaxprs import FACTORIZATIONS, equations
from jbayes.errors import ConvergenceWarning, DataError, FitWarning
from jbayes.regression import fit

D_X, D_Y = np.arange(6.0), np.array([1.1, 2.9, 5.2, 6.8, 9.1, 10.9])
TEXTBOOK = dict(intercept=False, standardize=False)


def problem(seed, rows=40, columns=4, batch=(), noise=1.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(*batch, rows, columns)) * rng.uniform(0.5, 2, columns) + 1
    return x, x @ rng.normal(size=columns) + noise * rng.normal(size=(*batch, rows)) + 0.5


def fixed_point(x, y, alpha=None, beta=None, dof=None):
    """MacKay's updates, α = γ/‖m‖² and β = (N - γ)/‖y - Φm‖², on dense matrices."""
    a, b, dof = alpha or 1.0, beta or 1.0, dof or len(y)
    for _ in range(2000):
        covariance = np.linalg.inv(a * np.eye(x.shape[1]) + b * x.T @ x)
        mean, gamma = b * covariance @ x.T @ y, x.shape[1] - a * np.trace(covariance)
        a, b = alpha or gamma / (mean @ mean), beta or (dof - gamma) / np.sum((y - x @ mean) ** 2)
    return dict(alpha=a, beta=b, coef=mean, covariance=covariance, effective_parameters=gamma)


def assert_at_fixed_point(result, x, y, rtol, **given):
    """The textbook's covariance is that of a fit which is given both precisions."""
    known = fit(x, y, alpha=result.alpha, beta=result.beta, **TEXTBOOK)
    for name, value in fixed_point(x, y, **given).items():
        found = getattr(known if name == "covariance" else result, name)
        np.testing.assert_allclose(found, value, rtol=rtol, atol=1e-14, err_msg=name)


def marginal(x, y, alpha, beta):
    return stats.multivariate_normal(cov=np.eye(len(y)) / beta + x @ x.T / alpha).logpdf(y)


def assert_same(one, other, index=(), rtol=1e-7):
    for name in ("coef", "intercept", "alpha", "beta", "log_evidence", "covariance"):
        np.testing.assert_allclose(getattr(one, name)[index], getattr(other, name), rtol, 1e-12, err_msg=name)


@pytest.mark.quick
@pytest.mark.parametrize("given", [{}, {"alpha": 3.0}, {"beta": 0.2}, {"alpha": 3.0, "beta": 0.2}])
def test_matches_the_fixed_point(given):
    x, y = problem(0)
    result = fit(x, y, **given, **TEXTBOOK)
    assert result.converged
    assert_at_fixed_point(result, x, y, 1e-8, **given)
    assert result.log_evidence == pytest.approx(marginal(x, y, result.alpha, result.beta), rel=1e-12)


@pytest.mark.slow
def test_defaults_match_the_fixed_point_on_scaled_columns():
    x, y = problem(1)
    result, scale = fit(x, y), x.std(0)
    expected = fixed_point((x - x.mean(0)) / scale, y - y.mean(), dof=len(y) - 1)
    np.testing.assert_allclose([result.alpha, result.beta], [expected["alpha"], expected["beta"]], rtol=1e-8)
    np.testing.assert_allclose(result.coef, expected["coef"] / scale, rtol=1e-8)
    result = fit(x, y, alpha=result.alpha, beta=result.beta)
    # The flat intercept is a column of ones whose prior precision is 0.
    full, new = np.c_[np.ones(len(y)), x], np.c_[np.ones(3), 2 * x[:3]]
    covariance = np.linalg.inv(np.diag(np.r_[0, result.alpha * scale**2]) + result.beta * full.T @ full)
    prediction, variance = result.predict(new[:, 1:]), np.diag(new @ covariance @ new.T)
    np.testing.assert_allclose(result.covariance, covariance[1:, 1:])
    np.testing.assert_allclose(prediction.mean, new @ covariance @ full.T @ y * result.beta)
    np.testing.assert_allclose(prediction.latent_std**2, variance)
    np.testing.assert_allclose(prediction.std**2, variance + 1 / result.beta)
    curves = result.sample_curves(jax.random.key(0), new[:, 1:], 40_000)
    white = np.linalg.solve(np.linalg.cholesky(new @ covariance @ new.T), (curves - prediction.mean).T)
    np.testing.assert_allclose(white @ white.T / 40_000, np.eye(3), atol=4 * np.sqrt(2 / 40_000))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.sgd(0.5), optax.lbfgs()], ids=["adam", "sgd", "lbfgs"])
def test_any_optax_optimizer(optimizer):
    x, y = problem(2, batch=(3,))
    result = fit(x, y, optimizer=optimizer)
    assert result.converged.all()
    assert_same(result, fit(x, y), rtol=1e-6)


@pytest.mark.slow
def test_an_optimizer_that_does_not_move_is_reported():
    with pytest.warns(ConvergenceWarning, match="optimiser did not converge"):
        assert not fit(*problem(2), optimizer=optax.sgd(0.0)).converged


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_finds_the_highest_of_several_peaks(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(40, 4)) * [1e-4, 1e-2, 1, 1e2]
    y = x @ (rng.normal(size=4) * [1e4, 1e1, 0.3, 1e-2]) + rng.normal(size=40)
    values, vectors = np.linalg.eigh(x @ x.T)
    spread = 1 + np.exp(np.linspace(-25, 25, 5001))[:, None] * np.where(values > 1e-9, values, 0)
    profile = -20 * np.log(2 * np.pi * np.e * np.mean((y @ vectors) ** 2 / spread, 1)) - np.log(spread).sum(1) / 2
    assert fit(x, y, **TEXTBOOK).log_evidence == pytest.approx(profile.max(), abs=1e-3)


@pytest.mark.slow
def test_bishop_evidences(published):
    case = published["bishop_sinusoid"]
    for degree, expected in enumerate(case["evidence"]["computed"]["log_evidence"]):
        basis = jb.basis.polynomial(degree, center=0.0, scale=1.0, constant=True)
        result = fit(case["data"]["x"], case["data"]["t"], basis=basis, alpha=0.005, beta=11.1, **TEXTBOOK)
        assert result.log_evidence == pytest.approx(expected, abs=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("basis", [None, jb.basis.polynomial(2), jb.basis.gaussian(3)], ids=repr)
@pytest.mark.parametrize(("y_unit", "x_unit", "origin"), [(1e6, 1, 0), (1e-6, 1, 0), (1, 1, 1000), (1e12, 1e-12, 0)])
def test_units_and_origin_do_not_matter(basis, y_unit, x_unit, origin):
    base, moved = fit(D_X, D_Y, basis=basis), fit(D_X * x_unit + origin, D_Y * y_unit, basis=basis)
    assert moved.log_evidence == pytest.approx(base.log_evidence - 5 * np.log(y_unit), abs=1e-8)
    expected = np.multiply(base.predict([2.5, 5.4]).interval(), y_unit)
    np.testing.assert_allclose(moved.predict(np.array([2.5, 5.4]) * x_unit + origin).interval(), expected, rtol=1e-8)


def test_evidence_keeps_its_constants():
    assert fit([-1, 0, 1], [-1, 0, 2], alpha=1, beta=1, **TEXTBOOK).log_evidence == pytest.approx(-4.306122, abs=1e-6)
    assert fit(D_X, D_Y, alpha=1, beta=1, standardize=False).log_evidence == pytest.approx(-8.853782, abs=1e-6)


@pytest.mark.slow
def test_more_columns_than_rows_keep_the_null_space():
    result = fit([[1, 0, 0], [0, 2, 0]], [1, 2], alpha=1, beta=1, **TEXTBOOK)
    np.testing.assert_allclose(result.covariance, np.diag([1 / 2, 1 / 5, 1]), atol=1e-15)
    assert result.predict([[0, 0, 3]]).latent_std == pytest.approx(3)
    assert result.sample(jax.random.key(0), 20_000)["coef"].var(0) == pytest.approx([1 / 2, 1 / 5, 1], rel=0.04)


@pytest.mark.slow
def test_wide_design_with_a_free_alpha():
    x, y = problem(3, rows=10, columns=25)
    result = fit(x, y, beta=1.0, **TEXTBOOK)
    assert_at_fixed_point(result, x, y, 1e-7, beta=1.0)


@pytest.mark.parametrize("basis", [None, jb.basis.gaussian(3)], ids=repr)
def test_weights_are_repeated_rows(basis):
    weights = [1, 2, 0, 3, 1, 1]
    repeated = fit(np.repeat(D_X, weights), np.repeat(D_Y, weights), basis=basis)
    weighted = fit(D_X, D_Y, weights=weights, basis=basis)
    assert_same(weighted, repeated)
    np.testing.assert_allclose(weighted.predict(D_X).std, repeated.predict(D_X).std)


@pytest.mark.parametrize(("y", "at_ten", "alpha"), [(np.full(6, 7.0), 7, np.inf), (2 * D_X + 1, 21, 1 / 4 / D_X.var())])
def test_an_exact_fit_says_that_the_noise_is_not_identified(y, at_ten, alpha):
    with pytest.warns(FitWarning, match="noise is not identified"):
        result = fit(D_X, y)
    assert not result.noise_identified
    assert (result.beta, result.log_evidence, result.alpha) == (np.inf, np.inf, pytest.approx(alpha))
    assert result.predict([10]).mean == pytest.approx(at_ten)
    assert np.isfinite(result.predict([10]).interval()).all()


@pytest.mark.slow
def test_a_wide_optimum_without_noise_has_the_limiting_evidence():
    x = problem(4, rows=10, columns=25)[0]
    y = x @ x.T @ x @ np.ones(25) / 100
    with pytest.warns(FitWarning, match="noise is not identified"):
        result = fit(x, y, **TEXTBOOK)
    best = optimize.minimize_scalar(lambda s: -marginal(x, y, np.exp(s), np.inf))
    assert (result.alpha, result.log_evidence) == pytest.approx((np.exp(best.x), -best.fun), rel=1e-6)


@pytest.mark.parametrize("constant", [np.full(6, 0.1), np.zeros(6), np.array([0.3, 0.1 + 0.2] * 3)])
def test_a_constant_column_changes_nothing(constant):
    result, base = fit(np.c_[D_X, constant], D_Y), fit(D_X, D_Y)
    np.testing.assert_allclose(result.coef, [base.coef[0], 0], atol=1e-12)
    assert result.log_evidence == pytest.approx(base.log_evidence)


@pytest.mark.slow
def test_an_optimum_at_infinite_alpha_is_reported():
    y = np.array([1.0, -1.0, -1.0, 1.0, 1.0, -1.0])
    result, empty = fit(D_X, y), fit(np.zeros((6, 0)), y)
    assert (result.alpha, result.converged, result.effective_parameters) == (np.inf, True, 0)
    assert "alpha = inf" in repr(result)
    assert result.log_evidence == pytest.approx(empty.log_evidence)
    assert result.predict([100]).mean == pytest.approx(0, abs=1e-12)
    assert empty.predict(np.zeros((1, 0))).interval()[1] == pytest.approx(
        stats.t.ppf(0.975, 5) * y.std(ddof=1) * np.sqrt(7 / 6)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "x",
    [
        np.vander(np.linspace(1, 2, 30), 9),
        problem(5, 30, 9)[0] * np.logspace(-12, 12, 9),
        np.tile(problem(5, 30, 3)[0], 3),
    ],
    ids=["ill-conditioned", "graded", "duplicated"],
)
def test_hard_designs_match_exact_arithmetic(x):
    y = problem(6, 30)[1]
    result = fit(x, y, alpha=1e-10, beta=2.0, **TEXTBOOK)
    with mpmath.workdps(80):
        phi, t = mpmath.matrix(x.tolist()), mpmath.matrix(y.tolist())
        covariance = phi * phi.T / mpmath.mpf(1e-10) + mpmath.eye(30) / 2
        solved = mpmath.lu_solve(covariance, t)
        expected = -(mpmath.log(mpmath.det(2 * mpmath.pi * covariance)) + (t.T * solved)[0]) / 2
        fitted = np.array((t - solved / 2).tolist(), float).ravel()
    assert result.log_evidence == pytest.approx(float(expected), abs=1e-6)
    np.testing.assert_allclose(result.predict(x).mean, fitted, atol=1e-6)


def test_a_small_residual_is_not_lost_to_subtraction():
    x, y = problem(7, noise=1e-9)
    residual = np.linalg.lstsq(np.c_[np.ones(40), x], y)[1][0]
    assert fit(x, y).beta == pytest.approx(35 / residual, rel=1e-5)


@pytest.mark.quick
@pytest.mark.parametrize(("x_batch", "y_batch"), [((2, 3), (2, 3)), ((), (2, 3)), ((2, 1), (3,)), ((2, 3), ())])
def test_batches_equal_single_fits(x_batch, y_batch):
    x, y = problem(8, batch=(2, 3))
    x[1, 0, :, 1] = x[1, 0, :, 0]
    x, y = x[:, :1] if x_batch == (2, 1) else x if x_batch else x[0, 0], y[(0,) * (2 - len(y_batch))] + x[0, 0, :, 0]
    result = fit(x, y)
    for index in np.ndindex(2, 3):
        single = fit(np.broadcast_to(x, (2, 3, 40, 4))[index], np.broadcast_to(y, (2, 3, 40))[index])
        assert_same(result, single, index)
        np.testing.assert_allclose(result.predict(np.ones((5, 4))).std[index], single.predict(np.ones((5, 4))).std)


@pytest.mark.slow
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("weighted", [True, False])
def test_targets_on_one_design_keep_their_digits_at_any_level_and_noise(intercept, weighted):
    rng = np.random.default_rng(5)
    x, counts = rng.normal(size=(40, 3)) + 2, rng.integers(0, 4, 40) if weighted else np.ones(40, int)
    level, noise = 10.0 ** np.arange(7)[:, None, None] * intercept, 10.0 ** -np.arange(7)[:, None]
    y = level + x @ [1.0, -2.0, 0.5] + noise * rng.normal(size=(7, 7, 40))
    result = fit(x, y, weights=counts if weighted else None, intercept=intercept)
    rows, targets = np.repeat(x, counts, 0), np.repeat(y - level, counts, -1)
    if intercept:
        rows, targets = rows - rows.mean(0), targets - targets.mean(-1, keepdims=True)
    for index in np.ndindex(7, 7):
        expected = fixed_point(rows / np.repeat(x, counts, 0).std(0), targets[index], dof=counts.sum() - intercept)
        assert result.beta[index] == pytest.approx(expected["beta"], rel=1e-7), index


def test_a_large_batch_and_a_batch_of_precisions():
    x, y = problem(9, batch=(3001,))
    result = fit(x, y)
    for index in (0, 1500, 3000):
        assert_same(result, fit(x[index], y[index]), index)
    grid = fit(x[0], y[0], alpha=[[1.0], [2.0]], beta=[1.0, 2.0, 3.0], **TEXTBOOK)
    assert grid.log_evidence[1, 2] == pytest.approx(marginal(x[0], y[0], 2.0, 3.0))


@pytest.mark.slow
@pytest.mark.parametrize("duplicate", [False, True])
def test_a_tall_problem_in_blocks(duplicate):
    x, y = problem(10, rows=250_001)
    x[:, 1] = x[:, 0] if duplicate else x[:, 1]
    weights = np.arange(len(y)) % 3
    result = fit(x, y, weights=weights, alpha=1.0, beta=2.0, **TEXTBOOK)
    covariance = np.linalg.inv(np.eye(4) + 2 * (x.T * weights) @ x)
    mean = 2 * covariance @ (x.T @ (weights * y))
    misfit = 2 * weights @ (y - x @ mean) ** 2 + mean @ mean
    np.testing.assert_allclose(result.coef, mean, rtol=1e-8)
    expected = (np.linalg.slogdet(covariance)[1] - weights.sum() * np.log(np.pi) - misfit) / 2
    assert result.log_evidence == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("basis", [None, jb.basis.polynomial(2)], ids=repr)
def test_bad_problems_do_not_spoil_a_batch(basis):
    x, y = problem(11, batch=(5,))
    weights, clean = np.ones((5, 40)), fit(x[0], y[0], basis=basis)
    x[1, 3, 2], y[3, 0], weights[4] = np.nan, np.inf, 0
    with pytest.warns(FitWarning, match="Problems 1, 3, 4 have"):
        result = fit(x, y, weights=weights, basis=basis)
    np.testing.assert_array_equal(result.converged, [True, False, True, False, False])
    assert np.isnan(result.coef[[1, 3, 4]]).all()
    assert_same(result, clean, 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(y=np.where(D_X == 2, np.nan, D_Y)), r"y\[2\] is nan"),
        (dict(x=np.where(D_X == 2, np.inf, D_X)), r"x\[2, 0\] is inf"),
        (dict(y=D_Y[:, None]), r"y has shape \(6, 1\)"),
        (dict(weights=-D_X), r"weights\[1\] is -1"),
        (dict(weights=np.full(6, 1 / 6)), "sum of the weights"),
        (dict(alpha=0), "alpha is 0"),
        (dict(x=[], y=[]), "no rows"),
        (dict(x=np.ones((2, 6, 1)), y=np.ones((3, 6))), "do not broadcast"),
        (dict(optimizer="adam"), "optax"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(DataError, match=message):
        fit(**{"x": D_X, "y": D_Y, **changes})


def test_extrapolation_is_flagged_and_widens_the_bands():
    with pytest.warns(jb.errors.ModelCheckWarning, match="1 of 2 points lie beyond"):
        prediction = fit(D_X, D_Y, basis=jb.basis.bspline(4)).predict([2.5, 50])
    np.testing.assert_array_equal(prediction.extrapolated, [False, True])
    assert prediction.latent_std[1] > 10 * prediction.latent_std[0]


def test_refitting_compiles_nothing(no_compilation):
    fit(*problem(12), basis=jb.basis.polynomial(2)).predict(np.ones((2, 4)))
    with no_compilation():
        fit(*problem(13), basis=jb.basis.polynomial(2)).predict(np.zeros((2, 4)))


@pytest.mark.quick
def test_float32_and_traced_fits_agree_with_float64():
    x, y = problem(14, batch=(3,))
    expected = fit(x, y)
    for result in (fit(x, y, dtype=np.float32), jax.jit(jax.vmap(fit))(x, y)):
        assert result.coef.dtype == np.float32
        assert result.converged.all()
        assert_same(result, expected, rtol=3e-3)


def test_the_peak_is_found_however_the_compiler_rounds():
    """Without optimisation, XLA's older code generator finds a peak with no curvature in the third problem."""
    x, y = problem(14, batch=(3,))
    unoptimised = jax.jit(jax.vmap(fit), compiler_options={"xla_backend_optimization_level": 0})
    assert_same(unoptimised(x, y), fit(x, y), rtol=3e-3)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(12, 3), (5, 8)], ids=["orthogonal", "wide"])
def test_derivatives_where_eigenvalues_coincide(shape):
    rng = np.random.default_rng(15)
    x, direction = np.eye(*shape) * 3, rng.normal(size=shape)
    y, given = x @ rng.normal(size=shape[1]) * 3 + rng.normal(size=shape[0]), {} if shape[1] == 3 else {"beta": 2.0}

    def outputs(step):
        result = fit(x + step * direction, y + step, **given, **TEXTBOOK)
        return result.log_evidence, result.alpha, result.coef, result.predict(np.ones((1, shape[1]))).std

    with jax.enable_x64():
        program = jax.jit(jax.jacrev(outputs)).trace(0.0)
        slopes = program.lower().compile()(0.0)
    # A batch of factorisations that a caller's transformation has enlarged can deadlock XLA's threads.
    assert all(
        step.invars[0].aval.ndim == 2 for step in equations(program.jaxpr) if step.primitive.name in FACTORIZATIONS
    )
    for slope, above, below in zip(slopes, outputs(1e-5), outputs(-1e-5), strict=True):
        np.testing.assert_allclose(slope, (above - below) / 2e-5, rtol=1e-4, atol=1e-7)


@pytest.mark.slow
def test_lowers_for_cuda(lowers_for_cuda):
    def everything(key, x, y):
        result = fit(x, y, basis=jb.basis.polynomial(2))
        scatter = jb._linalg.gram.scatter_of(x, y, None)
        by_gram = jb.regression._spectrum.from_scatter(scatter, True, True)
        return result.predict(x).interval(), result.covariance, result.sample_curves(key, x), by_gram

    lowers_for_cuda(everything, jax.random.PRNGKey(0), *problem(0))
