import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import Ridge

import jbayes as jb
from jbayes._backend import slices
from jbayes.errors import DataError, FitWarning, MemoryLimitError, ModelError
from jbayes.regression import bias_variance, bootstrap_bias_variance

X = np.linspace(-1, 1, 12)
PENALTIES = np.array([0.01, 0.3, 5.0])
DRAWS = 400


def key(seed=0):
    return jax.random.key(seed)


def powers(x):
    return x[:, None] ** np.arange(4)


def truth(x):
    return x**4 + x


def ridge(x, y, x_test, penalty):
    return powers(x_test) @ jnp.linalg.solve(powers(x).T @ powers(x) + penalty * jnp.eye(4), y @ powers(x))


def ridge_smoothers():
    return np.array(
        [powers(X) @ np.linalg.solve(powers(X).T @ powers(X) + p * np.eye(4), powers(X).T) for p in PENALTIES]
    )


def closed_form(smoothers, sd):
    """For f = Ly: bias² is the mean of (Lh - h)², and the variance is the mean of Σⱼ Lᵢⱼ²σⱼ²."""
    bias, variance = ((smoothers @ truth(X) - truth(X)) ** 2).mean(-1), (smoothers**2 * sd**2).sum(-1).mean(-1)
    noise = np.mean(sd**2)
    return dict(bias_squared=bias, variance=variance, noise=noise, error=bias + variance + noise)


def assert_within_error(result, expected):
    for name, value in expected.items():
        assert np.all(np.abs(getattr(result, name) - value) <= 4 * getattr(result, f"{name}_se") + 1e-12), name


def gaussian(seed=0, estimator=ridge, **options):
    options = dict(truth=truth, noise_std=0.5, settings=PENALTIES, num_draws=DRAWS) | options
    return bias_variance(key(seed), estimator, X, **options)


def laplace_noise(key, x):
    return truth(x) + (1 + x / 2) * jax.random.laplace(key, x.shape) / 4


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "sd"),
    [
        ({}, 0.5),
        (dict(noise_std=lambda x: 1 + x / 2), 1 + X / 2),
        (dict(noise_std=None, simulate=laplace_noise), (1 + X / 2) / 8**0.5),
        (dict(noise_std=None, truth=None, simulate=laplace_noise), (1 + X / 2) / 8**0.5),
    ],
)
def test_matches_the_closed_form_for_a_linear_smoother(options, sd):
    result = gaussian(**options)
    assert result.vectorized
    assert_within_error(result, closed_form(ridge_smoothers(), sd))
    assert np.all(result.error_se < 0.05 * result.error)
    assert np.all(np.abs(result.mean - ridge_smoothers() @ truth(X)) < 4.5 * result.std / DRAWS**0.5)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, dict(noise_std=None, truth=None, simulate=laplace_noise)])
def test_few_data_sets_leave_no_bias_and_errors_are_honest(options):
    """With 10 data sets, the plain square of the mean is many standard errors too high in this test."""
    runs = 4000

    def run(key):
        given = dict(truth=truth, noise_std=0.5) | options
        return bias_variance(key, ridge, X, settings=PENALTIES, num_draws=10, **given)

    found = jax.jit(jax.vmap(run))(jax.random.split(key(), runs))
    for name, expected in closed_form(ridge_smoothers(), (1 + X / 2) / 8**0.5 if options else 0.5).items():
        values, errors = np.array(getattr(found, name), float), np.array(getattr(found, f"{name}_se"), float)
        assert np.all(np.abs(values.mean(0) - expected) <= 4 * values.std(0) / runs**0.5), name
        # The jackknife's variance is right for the linear part of a quadratic statistic, and about twice the rest.
        assert np.all(np.mean(errors**2, 0) >= 0.85 * values.var(0)), name
        assert np.all(np.mean(errors**2, 0) <= 2.5 * values.var(0)), name


@pytest.mark.slow
def test_a_loop_and_small_shards_give_the_same_numbers(monkeypatch):
    def scikit(x, y, x_test, penalty):
        return Ridge(penalty, fit_intercept=False).fit(powers(x), y).predict(powers(x_test))

    whole, looped = gaussian(num_draws=25), gaussian(estimator=scikit, num_draws=25)
    monkeypatch.setattr(slices, "_CPU_SHARD_BYTES", 3000)
    assert whole.vectorized
    assert not looped.vectorized
    for other in (looped, gaussian(num_draws=25)):
        for found, expected in zip(jax.tree.leaves(other), jax.tree.leaves(whole), strict=True):
            np.testing.assert_allclose(found, expected, 1e-9)


def test_settings_that_change_shapes_and_estimators_that_work_in_place():
    def polynomial(x, y, x_test, degree):
        design = jnp.vander(x_test, degree + 1)
        x *= 2
        return design @ np.linalg.lstsq(np.vander(x / 2, degree + 1), y)[0]

    result = gaussian(estimator=polynomial, settings=range(0, 5, 2))
    projections = np.array([np.vander(X, d + 1) @ np.linalg.pinv(np.vander(X, d + 1)) for d in (0, 2, 4)])
    assert_within_error(result, closed_form(projections, 0.5))
    named = gaussian(estimator=lambda x, y, at, name: getattr(np, name)(y) + 0 * at, settings=["min", "median", "max"])
    assert np.all(np.diff(named.mean[:, 0]) > 0)
    assert "'median'" in repr(named)


def bayesian(x, y, x_test, penalty):
    return jb.regression.fit(powers(x), y, alpha=penalty, beta=1.0, intercept=False, standardize=False).predict(
        powers(x_test)
    )


@pytest.mark.slow
def test_a_prediction_of_fit_is_vectorised():
    result = gaussian(estimator=bayesian)
    assert result.vectorized
    np.testing.assert_allclose(result.error, gaussian().error, 1e-9)


def shrunk_mean(x, y, x_test, factor):
    return jnp.full(len(x_test), factor * y.mean())


@pytest.mark.slow
def test_random_inputs_and_a_simulator_with_its_own_generator():
    rng, factors = np.random.default_rng(0), np.array([0.2, 0.6, 1.0])
    expected = dict(
        bias_squared=((2 * factors[:, None] - X - 2) ** 2).mean(1), variance=factors**2 * 1.25 / len(X), noise=0.25
    )
    common = dict(x_test=X, settings=factors, num_draws=DRAWS)
    for options in (
        dict(truth=lambda x: x + 2, noise_std=0.5, x=lambda key: jax.random.normal(key, X.shape)),
        dict(simulate=lambda _, x: x + 2 + rng.normal(0, 0.5, X.shape), x=lambda _: rng.normal(size=X.shape)),
    ):
        assert_within_error(bias_variance(key(), shrunk_mean, **options, **common), expected)


@pytest.mark.slow
@pytest.mark.parametrize("held_out", [False, True])
def test_the_bootstrap_matches_every_resample_enumerated(held_out):
    x, y, factors = np.arange(4.0), np.array([1.0, 4.0, 2.0, 9.0]), np.array([0.2, 0.6, 1.0])
    resamples = np.array(list(itertools.product(range(4), repeat=4)))
    targets = y[::-1] + 1 if held_out else y
    at_rows = [factors * y[resamples[held_out | (resamples != row).all(1)]].mean(1)[:, None] for row in range(4)]
    expected = dict(
        variance=np.mean([found.var(0) for found in at_rows], 0),
        bias_squared_plus_noise=np.mean([(f.mean(0) - t) ** 2 for f, t in zip(at_rows, targets, strict=True)], 0),
    )
    test = dict(x_test=x, y_test=targets) if held_out else {}
    results = [
        bootstrap_bias_variance(key(seed), shrunk_mean, x, y, settings=factors, num_draws=DRAWS, **test)
        for seed in range(200)
    ]
    for name, value in expected.items():
        values, errors = (np.array([getattr(one, field) for one in results]) for field in (name, f"{name}_se"))
        assert np.all(np.abs(values.mean(0) - value) < 4 * values.std(0) / 200**0.5)
        # An sd from 200 values has a relative error of 5%.
        np.testing.assert_allclose(errors.mean(0), values.std(0), 0.2)
    assert "cannot be told apart" in repr(results[0])
    assert not hasattr(results[0], "bias_squared")


def test_units_and_origin_do_not_matter():
    def mean(x, y, x_test):
        return jnp.full(len(x_test), y.mean())

    plain = gaussian(estimator=mean, settings=None)
    moved = gaussian(estimator=mean, settings=None, truth=lambda x: 1e-3 * truth(x) + 1e5, noise_std=0.5e-3)
    for name in ("bias_squared", "variance", "noise", "error_se"):
        assert getattr(moved, name) == pytest.approx(1e-6 * getattr(plain, name), rel=1e-6, abs=0)


@pytest.mark.slow
def test_failures_are_named():
    def fragile(x, y, x_test, penalty=0.3):
        return jnp.where((penalty == 0.3) & (y[0] > 1), jnp.nan, shrunk_mean(x, y, x_test, penalty))

    with pytest.warns(FitWarning, match="NaN for settings 1,"):
        assert np.isnan(gaussian(estimator=fragile).error).tolist() == [False, True, False]
    with pytest.raises(ModelError, match="on data sets"):
        gaussian(estimator=fragile, settings=None)
    with pytest.raises(ModelError, match=r"shape \(12, 1\)"):
        gaussian(estimator=lambda x, y, at, _: y[:, None])
    with pytest.raises(ModelError, match=r"truth returned shape \(12, 1\)"):
        gaussian(truth=lambda x: x[:, None])
    with pytest.raises(jax.errors.TracerArrayConversionError):
        gaussian(estimator=lambda x, y, at, _: np.sort(y), vectorize=True)
    with pytest.raises(ZeroDivisionError):
        gaussian(estimator=lambda *_: 1 / 0)
    with pytest.raises(MemoryLimitError):
        gaussian(num_draws=10**10)
    for options, message in [
        (dict(noise_std=None), "how y arises"),
        (dict(noise_std=-1.0), "not negative"),
        (dict(num_draws=2), "at least 3"),
        (dict(settings=1.0), "a sequence"),
        (dict(x_test=X[:, None]), "same columns"),
    ]:
        with pytest.raises(DataError, match=message):
            gaussian(**options)
    with pytest.raises(DataError, match="Raise num_draws"):
        bootstrap_bias_variance(key(), lambda x, y, at: at, X, X, num_draws=3, vectorize=False)
    with pytest.raises(DataError, match="y has shape"):
        bootstrap_bias_variance(key(), ridge, X, X[:, None])


@pytest.mark.slow
def test_compiles_once_and_lowers_for_cuda(no_compilation, lowers_for_cuda):
    def both(key, x, settings):
        common = dict(settings=settings, num_draws=DRAWS)
        simulated = bias_variance(key, ridge, x, truth=truth, noise_std=0.5, **common)
        return simulated, bootstrap_bias_variance(key, ridge, x, truth(x), **common)

    first, second = key(0), key(1)
    both(first, X, PENALTIES)
    with no_compilation():
        both(second, X / 2, 2 * PENALTIES)
    lowers_for_cuda(lambda *arrays: both(first, *arrays), X, PENALTIES)
