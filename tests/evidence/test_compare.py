"""Comparing and averaging models, and the checks that a winner can still fail."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import optimize, stats

import jbayes as jb
from jbayes.errors import DataError, ModelCheckWarning

KEY = jax.random.key(0)
rng = np.random.default_rng(0)
X = rng.uniform(-1, 1, 30)
Y = X + 0.4 * X**2 + rng.normal(0, 0.3, 30)
FIXED = dict(alpha=2.0, beta=10.0, intercept=False, standardize=False)


def marginal(*columns):
    design = np.column_stack(columns)
    return stats.multivariate_normal(cov=design @ design.T / 2 + np.eye(30) / 10).logpdf(Y)


@pytest.fixture(scope="module")
def results():
    model = jb.Model(w=dist.Normal(0.0, 0.5**0.5), out=lambda w, x: dist.Normal(w * x**3, 0.1**0.5))
    return {
        "line": jb.regression.fit(X, Y, **FIXED),
        "parabola": jb.regression.fit(np.c_[X, X**2], Y, **FIXED),
        "cube": jb.evidence.compute(KEY, model.condition(x=X, out=Y)),
    }


@pytest.mark.quick
def test_probabilities_and_bayes_factors_of_a_mix(results):
    comparison = jb.evidence.compare(results, priors={"line": 5, "parabola": 1, "cube": 2})
    weights = np.exp([marginal(X), marginal(X, X**2), marginal(X**3)])
    np.testing.assert_allclose(list(comparison.probabilities.values()), weights * [5, 1, 2] / (weights @ [5, 1, 2]))
    assert comparison.bayes_factor("line", "cube") == pytest.approx((weights[0] / weights[2], 0))
    assert (comparison.best, comparison.notes) == (list(results)[np.argmax(weights * [5, 1, 2])], ())


@pytest.mark.slow
def test_errors_add_and_optimised_evidences_are_marked():
    model = jb.Model(w=dist.Normal(np.zeros(4), 1.0), y=lambda w, scale: dist.Logistic(w, scale))
    a, b = (jb.evidence.compute(KEY, model.condition(y=Y[:4], scale=scale)) for scale in (1.0, 2.0))
    assert jb.evidence.compare({0: a, 1: b}).log_bayes_factor(0, 1)[1] == np.hypot(a.se, b.se) > 0
    comparison = jb.evidence.compare({"fit": jb.regression.fit(X, Y), "whole": jb.regression.integrate(X, Y)})
    assert comparison.optimistic == ("fit",)
    assert "'fit' is optimised, and so optimistic" in repr(comparison)


def test_the_average_has_the_quantiles_of_the_mixture(results):
    comparison = jb.evidence.compare(
        {name: results[name] for name in ("line", "parabola")}, {"line": 1e5, "parabola": 1}
    )
    inputs, weights = {"line": [3.0], "parabola": [[3.0, 9.0]]}, list(comparison.probabilities.values())
    assert min(weights) > 0.02
    laws = [stats.norm((p := results[name].predict(x)).mean[0], p.std[0]) for name, x in inputs.items()]
    roots = [
        optimize.brentq(lambda y, p=p: weights @ np.array([f.cdf(y) for f in laws]) - p, -9, 30) for p in (0.05, 0.95)
    ]
    np.testing.assert_allclose(np.ravel(comparison.predict(inputs).interval(0.9)), roots, rtol=1e-8)
    pooled = comparison.pool(KEY, {"line": np.zeros((4, 9)), "parabola": np.ones((2, 5))}, 40_000)
    assert pooled.mean() == pytest.approx(weights[1], abs=4 * 0.5 / 200)


@pytest.mark.slow
def test_a_batch_is_compared_problem_by_problem():
    y = np.stack([5 * X + Y, rng.normal(size=30)])
    fits = {degree: jb.regression.integrate(X, y, basis=jb.basis.polynomial(degree)) for degree in (0, 1)}
    assert list(jb.evidence.compare(fits).best) == [1, 0]
    with pytest.raises(DataError, match="different data in problems 1"):
        jb.evidence.compare({**fits, 2: jb.regression.integrate(X, y * [[1], [-1]])})


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: jb.regression.fit(X[1:], Y[1:], **FIXED), "different data"),
        (lambda: jb.regression.fit(X, -Y, **FIXED), "different data"),
        (lambda: jb.regression.fit(X, Y + 1e-6 * (X > 0.5), **FIXED), "different data"),
        (lambda: jb.regression.fit(X, Y, weights=np.full(30, 2), **FIXED), "different data"),
        (lambda: jb.regression.fit(X, Y), "intercept has a flat prior in only one"),
        (lambda: jb.regression.least_squares(X, Y), "has no evidence"),
    ],
)
def test_false_comparisons_are_refused(results, other, message):
    with pytest.raises(DataError, match=message):
        jb.evidence.compare({"cube": results["cube"], "other": other()})


@pytest.mark.slow
def test_flat_priors_of_one_name_and_two_sizes_do_not_match():
    model = jb.Model(w=lambda X: jb.flat(X.shape[1]), y=lambda w, X: dist.Normal(X @ w, 1.0))
    results = {size: jb.evidence.compute(KEY, model.condition(X=np.vander(X, size), y=Y)) for size in (2, 3)}
    with pytest.raises(DataError, match=r"w\[2\] has a flat prior in only one"):
        jb.evidence.compare(results)


def test_sensitivity_shows_lindleys_paradox():
    model = jb.Model(mu=lambda scale: dist.Normal(0.0, scale), y=lambda mu: dist.Normal(mu, 1.0))

    def results_at(scale):
        target = model.condition(scale=scale, y=2.5)
        return {"effect": jb.evidence.compute(KEY, target), "none": jb.evidence.compute(KEY, target.condition(mu=0.0))}

    scales = np.array([1.0, 10, 1000])
    found = jb.evidence.sensitivity(results_at, scales)
    expected = stats.norm(0, np.hypot(1, scales)).logpdf(2.5) - stats.norm.logpdf(2.5)
    np.testing.assert_allclose(found.log_bayes_factor("effect", "none")[0], expected)
    assert "depends on the scale" in repr(found)


def test_leaving_each_row_out_gives_the_closed_form():
    check = jb.evidence.check_holdout(KEY, lambda x, y: jb.regression.fit(x, y, **FIXED), X, Y, folds=30, level=0.8)
    precision = np.linalg.inv(np.outer(X, X) / 2 + np.eye(30) / 10)
    errors, sds = precision @ Y / np.diag(precision), np.diag(precision) ** -0.5
    np.testing.assert_allclose(check.log_density, stats.norm(0, sds).logpdf(errors))
    assert check.coverage == np.mean(np.abs(errors) < stats.norm.ppf(0.9) * sds)


@pytest.mark.slow
def test_a_model_that_only_interpolates_fails_forward_in_time():
    t = np.linspace(0, 1, 80)
    y = np.exp(4 * t) + rng.normal(0, 0.1, 80)

    def fit(x, y):
        return jb.regression.integrate(x, y, basis=jb.basis.polynomial(2))

    assert jb.evidence.check_holdout(KEY, fit, t, y).calibrated
    with pytest.warns(ModelCheckWarning, match=r"cover only \d+% of 40 later rows"):
        assert not jb.evidence.check_forecast(fit, t, y, folds=2).calibrated


@pytest.mark.slow
def test_the_best_of_bad_models_of_co2_is_warned_of(co2):
    seasons = jb.basis.fourier(3, period=1.0)
    with pytest.warns(ModelCheckWarning, match=r"correlated: 0\.(4[6-9]|[5-9]\d) at lag 1"):
        jb.regression.compare_bases(*co2, {count: jb.basis.bspline(count) + seasons for count in (6, 12, 18)})
    with pytest.warns(ModelCheckWarning, match="lag 1"):
        jb.regression.fit(*co2, basis=jb.basis.bspline(12) + seasons)
