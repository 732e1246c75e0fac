import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import stats

import jbayes as jb
from jbayes._core.bessel import bessel_ratio, von_mises_log_density
from jbayes.circular._draws import von_mises_offsets
from jbayes.errors import DataError, FitWarning

ANGLES = stats.vonmises(3.0, 2.5).rvs(20, random_state=0)


def exact_ratio(kappa):
    return mpmath.besseli(1, kappa) / mpmath.besseli(0, kappa)


@pytest.mark.parametrize(("x64", "tolerance"), [(True, 1e-11), (False, 2e-6)])
def test_log_density_neither_overflows_nor_cancels(x64, tolerance):
    with jax.enable_x64(x64):
        values = jax.jit(von_mises_log_density)(np.array([0.01, 1e-4, 1.0]), 0.0, np.array([2000, 1e8, 0]))
    np.testing.assert_allclose(values, [2.78145101426, 7.79140183794, -np.log(2 * np.pi)], atol=tolerance, rtol=0)


def test_bessel_ratio_and_the_derivatives_in_the_concentration():
    kappa = np.array([0, 1e-9, 0.3, 8, 99.9, 100, 1e4, 1e8, 1e20])
    slope = jax.grad(lambda k: von_mises_log_density(0.0, 0.0, k))
    with jax.enable_x64(True):
        (ratio, rest), first, second = jax.jit(jax.vmap(lambda k: (bessel_ratio(k), slope(k), jax.grad(slope)(k))))(
            kappa
        )
    with mpmath.workdps(80):
        exact = [exact_ratio(k) for k in kappa]
        curvature = [float(a * a + a / k - 1) if k else -0.5 for a, k in zip(exact, kappa, strict=True)]
        np.testing.assert_allclose(ratio, [float(a) for a in exact], rtol=1e-14)
        np.testing.assert_allclose([rest, first], [[float(1 - a) for a in exact]] * 2, rtol=1e-12)
    np.testing.assert_allclose(second, curvature, rtol=1e-9)


@pytest.mark.quick
def test_fit_agrees_with_scipy_in_every_quadrant():
    angles = ANGLES + np.array([0.0, 1.5, 3.0, 4.5])[:, None]
    fit = jb.circular.fit(angles)
    for index, row in enumerate(angles):
        kappa, mean, _ = stats.vonmises.fit(row, fscale=1)
        logs = stats.vonmises(kappa, mean).logpdf(row)
        found = fit.mean, fit.concentration, fit.resultant_length, fit.log_likelihood
        expected = mean, kappa, 1 - stats.circvar(row), logs.sum()
        np.testing.assert_allclose(np.array(found)[:, index], expected, rtol=1e-10)
        np.testing.assert_allclose(fit.log_density(angles)[index], logs, rtol=1e-10)
    assert "concentration" in repr(fit)


def test_concentration_is_exact_from_diffuse_to_sharp():
    half = np.array([1.5707, 1.5, 1.2, 1.0, 0.8, 0.5, 0.11, 0.09, 1e-3, 1e-7, 1e-12])
    kappa = jb.circular.fit(half[:, None] * [-1, 1]).concentration
    with mpmath.workdps(60):
        odds = [exact_ratio(k) / (1 - exact_ratio(k)) for k in kappa]
        ratio = [float(o * (1 / mpmath.cos(h) - 1)) for o, h in zip(odds, half, strict=True)]
    np.testing.assert_allclose(ratio, 1, rtol=1e-11)


@pytest.mark.slow
def test_turtles(published):
    case = published["turtles_von_mises"]
    degrees, computed = np.array(case["data"]["degrees"]), case["computed"]
    fit = jb.circular.fit(np.radians(degrees))
    found = fit.mean, fit.concentration, fit.resultant_length, fit.log_likelihood
    expected = [computed[name] for name in ("mu_rad", "kappa", "mean_resultant_length", "log_likelihood")]
    np.testing.assert_allclose(found, expected, rtol=2e-10)
    assert jb.circular.fit(degrees, period=360).mean == pytest.approx(computed["mu_deg"], abs=1e-6)


def test_draws_around_pi_are_summarised_as_a_circle():
    count = 20_000
    fit = jb.circular.fit(np.random.default_rng(1).vonmises(np.pi, 20, count))
    assert abs(fit.mean) == pytest.approx(np.pi, abs=4 * 0.224 / count**0.5)
    assert fit.concentration**-0.5 == pytest.approx(0.224, rel=4 / (2 * count) ** 0.5)


@pytest.mark.parametrize("period", [360, 24, 1e-6, 1e9])
def test_units_origin_and_whole_turns_do_not_matter(period):
    base, unit = jb.circular.fit(ANGLES), period / (2 * np.pi)
    fit = jb.circular.fit((ANGLES + 2) * unit + period * np.arange(-10, 10), period=period)
    assert fit.mean == pytest.approx((base.mean + 2) % (2 * np.pi) * unit, rel=1e-12)
    assert fit.concentration == pytest.approx(base.concentration, rel=1e-12)
    assert fit.log_likelihood == pytest.approx(base.log_likelihood - 20 * np.log(unit), rel=1e-12)
    assert fit.log_density(2 * unit) == pytest.approx(base.log_density(0.0) - np.log(unit), rel=1e-12)


def test_degrees_without_their_period_are_noticed():
    with pytest.warns(FitWarning, match="period=360 for degrees"):
        jb.circular.fit(np.degrees(ANGLES).round())
    assert jb.circular.fit(ANGLES + 20 * np.pi).mean == pytest.approx(jb.circular.fit(ANGLES).mean)


def test_a_mean_at_midnight_is_zero():
    means = jb.circular.fit([[24 - h, h] for h in np.linspace(0.1, 5, 50)], period=24).mean
    assert np.all((means >= 0) & (means < 1e-13))


def test_weights_repeat_angles():
    weights = np.arange(20) % 3
    weighted, repeated = jb.circular.fit(ANGLES, weights=weights), jb.circular.fit(np.repeat(ANGLES, weights))
    np.testing.assert_allclose(jax.tree.leaves(weighted), jax.tree.leaves(repeated), rtol=1e-12)


@pytest.mark.slow
def test_degenerate_problems_are_named_and_spoil_no_others():
    angles = [[10, 10, 370], [0, 120, 240], [1, 2, 3], [10, 20, 30]]
    with pytest.warns(FitWarning) as caught:
        fit = jb.circular.fit(angles, weights=[[1], [1], [0], [1]] * np.ones(3), period=360)
    for warning, words in zip(caught, ["index 2, whose", "index 1: The angles cancel", "index 0: All"], strict=True):
        assert words in str(warning.message)
    np.testing.assert_allclose(fit.mean, [10, 0, np.nan, 20])
    np.testing.assert_allclose(fit.concentration[:3], [np.inf, 0, np.nan])
    np.testing.assert_allclose(fit.log_density([10, 11])[:2], [[np.inf, -np.inf], [-np.log(360)] * 2])
    np.testing.assert_allclose(fit.sample(jax.random.key(0), 3)[[0, 2]], [[10] * 3, [np.nan] * 3])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(angles=[0.0, np.nan]), r"angles\[1\] is nan"),
        (dict(angles=1.0), "single number"),
        (dict(angles=[]), "nothing to fit"),
        (dict(angles=[0, 1], weights=[1, -1]), r"weights\[1\]"),
        (dict(angles=[0, 1], weights=[[1], [1]]), "one per angle"),
        (dict(angles=[0, 1], period=0), "period is 0"),
        (dict(angles=np.ones((3, 2)), period=[1, 2]), "do not broadcast"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(DataError, match=message):
        jb.circular.fit(**arguments)


@pytest.mark.slow
def test_draws_follow_the_distribution():
    kappa = np.array([0, 0.01, 1, 30, 1e12])
    with jax.enable_x64(True):
        draws = np.array(jax.jit(von_mises_offsets)(jax.random.key(0), np.repeat(kappa[:, None], 20_000, 1)))
    laws = [stats.uniform(-np.pi, 2 * np.pi), *map(stats.vonmises, kappa[1:4]), stats.norm(0, 1e-6)]
    assert min(stats.kstest(row, law.cdf).pvalue for row, law in zip(draws, laws, strict=True)) > 1e-3

    fit = jb.circular.fit(np.degrees([ANGLES, ANGLES]), period=360)
    degrees = fit.sample(jax.random.key(1), 5000)
    offsets = np.angle(np.exp(1j * np.radians(degrees - fit.mean[0])))
    assert stats.kstest(offsets.ravel(), stats.vonmises(fit.concentration[0]).cdf).pvalue > 1e-3
    assert abs(np.corrcoef(offsets)[0, 1]) < 4 / 5000**0.5
    assert 0 <= degrees.min() < degrees.max() < 360


@pytest.mark.slow
def test_gradient_matches_differences():
    def score(angles):
        fit = jb.circular.fit(angles)
        return fit.mean + fit.concentration + fit.log_likelihood

    with jax.enable_x64(True):
        gradient = jax.jit(jax.grad(score))(ANGLES)
    steps = 1e-6 * np.eye(20)
    np.testing.assert_allclose(gradient, (score(ANGLES + steps) - score(ANGLES - steps)) / 2e-6, atol=1e-7)


@pytest.mark.slow
def test_compiles_once_and_for_cuda(no_compilation, lowers_for_cuda):
    def use(angles):
        fit = jb.circular.fit(angles)
        return fit, fit.log_density(angles), fit.sample(key, 3)

    key = jax.random.key(0)
    use(ANGLES)
    with no_compilation():
        assert use(ANGLES / 2)[0].mean.dtype == np.float64
    lowers_for_cuda(use, ANGLES)
    single = jax.jit(jb.circular.fit)(ANGLES).concentration
    assert single.dtype == jnp.float32
    assert single == pytest.approx(jb.circular.fit(ANGLES).concentration, rel=1e-5)
