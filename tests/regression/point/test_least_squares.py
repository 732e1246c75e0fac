import json

import jax
import mpmath
import numpy as np
import pytest

import jbayes as jb
from jbayes.errors import DataError, FitWarning, MemoryLimitError
from jbayes.regression import least_squares

NIST = ["Filip", "Longley", "NoInt1", "NoInt2", "Norris", "Pontius", *(f"Wampler{k}" for k in range(1, 6))]
X, Y = np.arange(6.0), np.array([1.1, 2.9, 5.2, 6.8, 9.1, 10.9])


def padded(x, y, intercept=True):
    """The fit at one shape, to compile once: extra rows have no weight, and extra columns are 0."""
    (count, width), design = np.shape(x), np.zeros((82, 11))
    design[:count, :width] = x
    with pytest.warns(FitWarning):
        fit = least_squares(design, np.pad(y, (0, 82 - count)), weights=np.arange(82) < count, intercept=intercept)
    assert fit.converged
    assert not fit.dependent[:width].any()
    skip = slice(not intercept, width + 1)
    return np.r_[fit.intercept, fit.coef][skip], np.r_[fit.intercept_se, fit.coef_se][skip], fit


@pytest.mark.quick
@pytest.mark.parametrize("name", NIST)
def test_nist_sets_have_seven_digits(reference_dir, name):
    data = json.loads((reference_dir / "nist" / f"{name}.json").read_text())
    x = np.array(data["x"], float)
    x = x if data["degree"] is None else x[:, None] ** np.arange(1, data["degree"] + 1)
    coef, errors, fit = padded(x, np.array(data["y"], float), data["intercept"])
    np.testing.assert_allclose(coef, np.array(data["certified_coef"], float), rtol=1e-7 if name == "Filip" else 1e-13)
    np.testing.assert_allclose(errors, np.array(data["certified_coef_sd"], float), rtol=1e-7, atol=1e-14)
    np.testing.assert_allclose(fit.residual_std, float(data["certified_residual_sd"]), rtol=1e-7, atol=1e-14)


def test_bishops_polynomials(published):
    case = published["bishop_sinusoid"]
    x, y = np.array(case["data"]["x"]), np.array(case["data"]["t"])
    for degree, expected in case["least_squares"]["computed"]["coef"].items():
        np.testing.assert_allclose(padded(x[:, None] ** np.arange(1, int(degree) + 1), y)[0], expected, rtol=1e-9)


@pytest.mark.quick
def test_an_ill_conditioned_design_with_large_residuals_gets_the_exact_solution():
    rng = np.random.default_rng(0)
    x, y = rng.uniform(3, 9, (40, 1)) ** np.arange(1, 11), rng.normal(size=40)
    with mpmath.workdps(80):
        design = mpmath.matrix(np.c_[np.ones(40), x].tolist())
        expected = np.array(mpmath.lu_solve(design.T * design, design.T * mpmath.matrix(y.tolist())).tolist(), float)
    np.testing.assert_allclose(padded(x, y)[0], expected[:, 0], rtol=1e-11)


@pytest.mark.slow
def test_awkward_problems_match_numpy_on_the_columns_that_are_kept(awkward):
    _, x, y, weights = awkward(30, 6, 4)
    with pytest.warns(FitWarning):
        fit = least_squares(x, y, weights=weights)
    assert fit.converged.all()
    for i in range(len(y)):
        design, target = np.sqrt(weights[i])[:, None] * np.c_[np.ones(30), x[i]], np.sqrt(weights[i]) * y[i]
        ranks = [np.linalg.matrix_rank(design[:, :k]) for k in range(1, 8)]
        np.testing.assert_array_equal(fit.dependent[i], np.diff(ranks) == 0)
        kept = np.r_[True, ~fit.dependent[i]]
        inverse, dof = np.linalg.pinv(design[:, kept]), weights[i].sum() - kept.sum()
        squares = np.sum((target - design[:, kept] @ (inverse @ target)) ** 2)
        np.testing.assert_allclose(np.r_[fit.intercept[i], fit.coef[i]][kept], inverse @ target, rtol=1e-8, atol=1e-9)
        np.testing.assert_allclose(fit.noise_std[i], np.sqrt(squares / weights[i].sum()), atol=1e-10)
        assert np.all(fit.coef[i][~kept[1:]] == 0)
        assert np.all(fit.coef_se[i][~kept[1:]] == np.inf)
        if dof > 0:
            covariance = inverse @ inverse.T * squares / dof
            found = fit.covariance[i][np.ix_(kept[1:], kept[1:])]
            np.testing.assert_allclose(found, covariance[1:, 1:], rtol=1e-7, atol=1e-12)
            np.testing.assert_allclose(fit.intercept_se[i], np.sqrt(covariance[0, 0]), rtol=1e-7, atol=1e-12)
        else:
            assert fit.residual_std[i] == fit.intercept_se[i] == np.inf


def test_dependent_columns_are_named_also_when_a_far_origin_hides_the_dependence_in_rounding():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(82, 11)) + 1e7
    x[:, 4], x[:, 9] = 0.3 * x[:, 0] - 0.7 * x[:, 2], 5.0
    with pytest.warns(FitWarning, match=r"rank-deficient: column\(s\) 4 \(x4\), 9 \(x9\) are"):
        least_squares(x, rng.normal(size=82), weights=np.ones(82))


def test_a_constant_target_predicts_itself_and_says_that_the_noise_is_not_identified():
    with pytest.warns(FitWarning, match="noise is not identified"):
        fit = least_squares(X, np.full(6, 7.0))
    assert fit.predict([2.5, 50]).tolist() == [7, 7]
    assert fit.exact
    assert fit.noise_std == 0


def test_a_basis_expands_x_and_warns_beyond_its_range():
    fit = least_squares(X, Y, basis=jb.basis.polynomial(1))
    np.testing.assert_allclose(fit.predict([0.5, 4]), np.polyval(np.polyfit(X, Y, 1), [0.5, 4]), rtol=1e-13)
    with pytest.warns(jb.errors.ModelCheckWarning, match="Rows 1 of x lie beyond"):
        fit.predict([2, 50])


def test_no_columns_leave_the_mean():
    fit = least_squares(np.empty((6, 0)), Y)
    assert fit.coef.shape == (0,)
    np.testing.assert_allclose([fit.intercept, fit.intercept_se], [Y.mean(), Y.std(ddof=1) / 6**0.5])


def test_bad_input_is_named():
    with pytest.raises(DataError, match=r"y\[2\] is nan"):
        least_squares(X, np.where(X == 2, np.nan, Y))
    with pytest.raises(DataError, match=r"x\[5, 0\] is inf"):
        least_squares(np.where(X == 5, np.inf, X), Y)
    for scale in (1e-200, 1e200):
        with pytest.raises(DataError, match="too extreme"):
            least_squares(X * scale, Y)
    with pytest.raises(DataError, match=r"y has shape \(6, 1\)"):
        least_squares(X, Y[:, None])
    with pytest.raises(MemoryLimitError, match="fewer columns"):
        least_squares(np.broadcast_to(1.0, (6, 10**6)), Y)


@pytest.mark.slow
def test_the_errors_have_derivatives_and_so_has_the_fit_to_a_constant():
    @jax.jit
    def outputs(data):
        def score(data):
            fit = least_squares(data[0], data[1], weights=data[2])
            return jax.numpy.array([fit.noise_std + fit.coef_se[0] + fit.intercept_se, fit.coef[0]])

        return score(data), jax.jacfwd(score)(data)

    data = np.array([X, Y, 1 + X / 5])
    with jax.enable_x64(True):
        steps = 1e-6 * np.eye(18).reshape(18, 3, 6)
        expected = [(outputs(data + h)[0][0] - outputs(data - h)[0][0]) / 2e-6 for h in steps]
        np.testing.assert_allclose(outputs(data)[1][0].ravel(), expected, atol=1e-8)
        np.testing.assert_allclose(outputs(np.array([X, 0 * X, X**0]))[1][1, 1], (X - 2.5) / 17.5)
