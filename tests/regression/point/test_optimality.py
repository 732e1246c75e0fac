"""Each estimator against an independent solver or certificate, on awkward problems."""

import functools
import itertools

import numpy as np
import pytest
from scipy import optimize
from sklearn import datasets, linear_model

from jbayes.errors import DataError, FitWarning
from jbayes.regression import lad, least_squares, map_estimate

POWER = {"gaussian": 2, "laplace": 1}
GRID = dict(num_penalties=6)
SETTINGS = pytest.mark.parametrize(
    ("count", "width", "options"),
    [(30, 6, GRID), (8, 12, dict(penalty=[3.0, 0.0, 1e-3, 0.5, 1e5], standardize=False))],
    ids=["tall", "wide"],
)


def scales(x, weights, standardize):
    mean = np.average(x, axis=0, weights=weights)
    sd = np.sqrt(np.average((x - mean) ** 2, axis=0, weights=weights))
    return np.where(standardize & (sd > 1e-12), sd, 1)


def least_deviation(x, y, weights, prior):
    """The minimum of Σ w|r| + Σ prior|b|, as the maximum of the dual linear programme."""
    # HiGHS drops entries below 1e-9, as of high powers. Centring removes those, and the intercept absorbs it.
    x = x - x.mean(0)
    limits = dict(A_ub=np.r_[x.T, -x.T], b_ub=np.r_[prior, prior], A_eq=np.ones((1, len(y))), b_eq=[0])
    tolerances = dict(primal_feasibility_tolerance=1e-10, dual_feasibility_tolerance=1e-10)
    return -optimize.linprog(-y, **limits, bounds=np.c_[-weights, weights], options=tolerances).fun


def solved(awkward, count, width, options, **pairing):
    """For each problem and penalty: the data, the penalty, the column scales, the answer, residuals and objective."""
    _, x, y, weights = awkward(count, width, 4)
    fit = map_estimate(x, y, weights=weights, **options, **pairing)
    assert fit.converged.all()
    assert fit.optimality.max() < 1e-12
    residuals = y[:, None] - fit.predict(x)
    for i, j in np.ndindex(fit.intercept.shape):
        scale = scales(x[i], weights[i], options.get("standardize", True))
        yield x[i], y[i], weights[i], fit.penalty[i, j], scale, fit.coef[i, j], residuals[i, j], fit.objective[i, j]


@pytest.mark.slow
@SETTINGS
def test_ridge_is_least_squares_with_extra_rows(awkward, count, width, options):
    for x, y, w, penalty, scale, coef, r, objective in solved(awkward, count, width, options):
        rows = np.sqrt(w)[:, None] * (x - np.average(x, axis=0, weights=w)) / scale
        target = np.sqrt(w) * (y - np.average(y, weights=w))
        rows, target = np.r_[rows, np.sqrt(penalty) * np.eye(width)], np.pad(target, (0, width))
        if penalty > 0 or np.linalg.norm(rows) > 1e-9:
            np.testing.assert_allclose(coef * scale, np.linalg.lstsq(rows, target, 1e-13)[0], rtol=1e-5, atol=1e-8)
        np.testing.assert_allclose(objective, (w @ r**2 + penalty * np.sum((coef * scale) ** 2)) / 2, atol=1e-9)


@pytest.mark.slow
@SETTINGS
def test_the_lasso_meets_its_optimality_conditions(awkward, count, width, options):
    for x, y, w, penalty, scale, coef, r, objective in solved(awkward, count, width, options, prior="laplace"):
        slope, rounding = (w * r) @ x, 1e-12 * (w * (1 + np.abs(y) + np.abs(x) @ np.abs(coef))) @ (1 + np.abs(x))
        bound = penalty * scale
        assert np.all(np.where(coef == 0, np.abs(slope) - bound, np.abs(slope - bound * np.sign(coef))) <= rounding)
        assert abs(w @ r) <= rounding.max()
        assert np.count_nonzero(coef) < np.count_nonzero(w)
        np.testing.assert_allclose(objective, w @ r**2 / 2 + bound @ np.abs(coef), atol=1e-9)


@pytest.mark.slow
@SETTINGS
def test_laplace_noise_and_prior_reach_the_linear_programmes_minimum(awkward, count, width, options):
    for x, y, w, penalty, scale, coef, r, objective in solved(
        awkward, count, width, options, noise="laplace", prior="laplace"
    ):
        np.testing.assert_allclose(objective, w @ np.abs(r) + penalty * scale @ np.abs(coef), atol=1e-7)
        np.testing.assert_allclose(objective, least_deviation(x, y, w, penalty * scale), rtol=1e-7, atol=1e-7)
        assert np.all((coef == 0) | (np.abs(coef * scale) > 1e-10))


@pytest.mark.slow
@SETTINGS
def test_laplace_noise_with_a_gaussian_prior_has_a_zero_subgradient(awkward, count, width, options):
    for x, _, w, penalty, scale, coef, r, objective in solved(awkward, count, width, options, noise="laplace"):
        np.testing.assert_allclose(objective, w @ np.abs(r) + penalty * np.sum((coef * scale) ** 2) / 2, atol=1e-7)
        rows, tied = w[:, None] * np.c_[np.ones(count), x / scale], np.abs(r) < 1e-11 * (1 + np.abs(x) @ np.abs(coef))
        rest = np.r_[0, penalty * coef * scale] - np.sign(r[~tied]) @ rows[~tied]
        if tied.any():
            rest = optimize.lsq_linear(rows[tied].T, rest, (-1, 1), "bvls", 1e-15).fun
        assert np.abs(rest).max() < 1e-7


@pytest.mark.slow
def test_lad_lands_on_an_optimal_vertex(awkward):
    _, x, y, weights = awkward(30, 6, 4)
    with pytest.warns(FitWarning, match="rank-deficient in problems 4, 5, 6"):
        fit = lad(x, y, weights=weights)
    assert fit.converged.all()
    assert np.all(fit.coef[fit.dependent] == 0)
    for i, residual in enumerate(y - fit.predict(x)):
        best = least_deviation(x[i], y[i], weights[i], np.zeros(6))
        found = [weights[i] @ np.abs(residual), fit.objective[i], fit.noise_scale[i] * weights[i].sum()]
        np.testing.assert_allclose(found, best, rtol=1e-8, atol=1e-8)
        through = (np.abs(residual) < 1e-13 * (1 + np.abs(x[i]) @ np.abs(fit.coef[i]))) & (weights[i] > 0)
        assert np.linalg.matrix_rank(np.c_[np.ones(30), x[i]][through]) == 7 - fit.dependent[i].sum()


@pytest.mark.slow
@pytest.mark.parametrize("pairing", ["least squares", "lad", *itertools.product(POWER, POWER)], ids=str)
def test_units_origin_order_and_repeats_do_not_matter_and_bad_problems_spoil_no_other(awkward, pairing, no_compilation):
    _, xs, ys, ws = awkward(30, 6, 4)
    x, y, weights = xs[0].copy(), ys[0].copy(), np.tile([1, 2, 0, 3, 0, 0.0], 5)
    units, origin = np.array([1e-9, -3, 1e12, 1, 1, 1]), np.array([1e-6, 1000, 0, 0, 0, 0])
    repeated = np.arange(30).repeat(weights.astype(int))
    # The data, and the factors by which x and y were multiplied.
    cases = [
        (x, y * 1e6, weights, 1, 1e6),
        (x, y * 1e-6, weights, 1, 1e-6),
        (x, y * 1e-100, weights, 1, 1e-100),
        (x, y + 1000, weights, 1, 1),
        (x * units + origin, y, weights, units, 1),
        (x[::-1], y[::-1], weights[::-1], 1, 1),
        (x[repeated], y[repeated], np.ones(30), 1, 1),
    ]
    bad = [(np.where(x > 1, np.nan, x), y, weights), (x, np.where(y > 1, np.inf, y), weights), (x, y, 0 * weights)]
    xs[:], ys[:], ws[:] = x, y, weights
    for i, case in enumerate(cases + bad):
        xs[i], ys[i], ws[i] = case[:3]
    estimator = {"least squares": least_squares, "lad": lad}.get(pairing)
    estimate = estimator or functools.partial(map_estimate, noise=pairing[0], prior=pairing[1], **GRID)
    with pytest.warns(FitWarning, match="Problems 7, 8, 9 have"):
        fit = estimate(xs, ys, weights=ws)
    assert np.isnan(fit.coef[7:10]).all()
    assert np.flatnonzero(~fit.converged.reshape(60, -1).all(1)).tolist() == [7, 8, 9]
    curves = fit.predict(np.nan_to_num(xs))
    for i, (_, target, _, x_unit, y_unit) in enumerate(cases):
        np.testing.assert_allclose(fit.coef[i] * x_unit / y_unit, fit.coef[-1], rtol=1e-9)
        if i < 5:
            np.testing.assert_allclose((target - curves[i]) / y_unit, y - curves[-1], atol=1e-9)
        if not estimator:
            factor = y_unit ** (POWER[pairing[0]] - POWER[pairing[1]])
            np.testing.assert_allclose(fit.penalty[i], fit.penalty[-1] * factor)
    if pairing[1] == "laplace":
        assert np.count_nonzero(fit.coef[-1, 0]) == 0 < np.count_nonzero(fit.coef[-1, 1])
    with no_compilation(), pytest.warns(FitWarning):
        estimate(xs + 1, ys * 2, weights=ws)


@pytest.mark.slow
def test_stack_loss_also_with_a_wild_outlier(published):
    data = pytest.importorskip("statsmodels.datasets.stackloss").load_pandas()
    expected = published["stackloss_lad"]["computed"]
    for y in (data.endog, data.endog + 1e15 * (np.arange(21) == 0)):
        fit = lad(data.exog, y)
        np.testing.assert_allclose(np.r_[fit.intercept, fit.coef], expected["coef"], rtol=0, atol=1e-12)
    assert "AIRFLOW" in repr(fit)


@pytest.mark.quick
def test_lad_agrees_with_scikit_learn():
    x, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    peer, fit = linear_model.QuantileRegressor(alpha=0, fit_intercept=False).fit(x, y), lad(x, y, intercept=False)
    np.testing.assert_allclose(fit.coef, peer.coef_, rtol=1e-8)
    assert fit.intercept == 0


@pytest.mark.quick
def test_the_automatic_lasso_path_agrees_with_scikit_learn():
    x, y = datasets.load_diabetes(return_X_y=True)
    fit = map_estimate(x, y, prior="laplace", intercept=False, standardize=False)
    alphas = linear_model.lasso_path(x, y, alphas=50)[0]
    # Coordinate descent stops about 1e-6 short. LARS gives the corners of the path exactly.
    corners, _, coefs = linear_model.lars_path(x, y, method="lasso")
    expected = np.array([np.interp(alphas, corners[::-1], coef[::-1]) for coef in coefs])
    np.testing.assert_allclose(fit.penalty / len(y), alphas, rtol=1e-12)
    np.testing.assert_allclose(fit.coef, expected.T, atol=1e-7)
    np.testing.assert_array_equal(fit.coef == 0, np.abs(expected.T) < 1e-10)
    assert repr(fit).split()[:3] == ["penalty", "nonzero", "objective"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "far origin", "weights", "correlated", "exact", "constant y"])
def test_a_large_lasso_agrees_with_scikit_learn_by_either_route(kind):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(200, 64)), rng.integers(0, 3, 200) if kind == "weights" else None
    x = x + {"far origin": 1e4, "correlated": 30 * x[:, :1]}.get(kind, 0)
    y = (x[:, :20] @ rng.normal(size=20) + rng.normal(size=200) * (kind != "exact")) * (kind != "constant y") + 7.1
    penalty = 1e-6 if kind == "exact" else 20.0
    fit = map_estimate(x, y, penalty, prior="laplace", standardize=False, weights=weights)
    x, y = (x, y) if weights is None else (x.repeat(weights, 0), y.repeat(weights))
    rows, target = x - x.mean(0), y - y.mean()
    # The exact path, scaled so that the peer's absolute tolerance on the last penalty does not matter.
    expected = (
        linear_model.lars_path(rows, 1e6 * target, method="lasso", alpha_min=1e6 * penalty / len(y))[2][:, -1] / 1e6
    )
    assert fit.converged
    np.testing.assert_allclose(fit.coef, expected, atol=1e-9)
    np.testing.assert_allclose(fit.predict(x), y.mean() + rows @ expected, atol=1e-7)
    objective = np.sum((target - rows @ expected) ** 2) / 2 + penalty * np.abs(expected).sum()
    np.testing.assert_allclose(fit.objective, objective, rtol=1e-9, atol=1e-20)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(penalty=[1, -1]), r"penalty\[1\] is -1"),
        (dict(penalty=np.inf), "finite"),
        (dict(penalty=[]), "empty"),
        (dict(penalty=1, num_penalties=3), "not both"),
        (dict(num_penalties=0), "at least 1"),
        (dict(noise="cauchy"), "noise must be"),
        (dict(prior="l1"), "prior must be"),
        (dict(penalty=np.ones((3, 1))), "do not broadcast"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(DataError, match=message):
        map_estimate(np.arange(4), np.ones((2, 4)), **options)
