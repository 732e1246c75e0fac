import functools

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, interpolate, special, stats

import jbayes as jb
from jbayes.errors import ConvergenceWarning, DataError, FitWarning, ModelError

ANGLES = np.array([2.9, -3.0, 2.2, 3.1, -2.4, 1.5])
KEY = jax.random.key(0)


class Grid:
    """The joint posterior on a plain grid, from the textbook density."""

    def __init__(self, angles, center, log_prior):
        self.mu, self.log_kappa = center + np.linspace(-np.pi, np.pi, 601), np.linspace(-24, 6, 1501)
        self.kappa = np.exp(self.log_kappa)
        logs = sum(self.log_likelihood(angle) for angle in angles) + log_prior(self.mu[:, None], self.kappa)
        joint = np.exp(logs) * self.kappa
        self.evidence = self.integral(joint)
        self.density = joint / self.evidence

    def log_likelihood(self, angle):
        return self.kappa * np.cos(angle - self.mu[:, None]) - np.log(2 * np.pi * special.i0(self.kappa))

    def integral(self, values):
        return np.trapezoid(np.trapezoid(values, self.log_kappa), self.mu)

    def cdf(self, marginal, axis):
        return interpolate.CubicSpline(axis, marginal).antiderivative()

    def mean_cdf(self, mu):
        offset = np.angle(np.exp(1j * (np.asarray(mu) - self.mu[300])))
        return self.cdf(np.trapezoid(self.density, self.log_kappa), self.mu)(self.mu[300] + offset)

    def concentration_cdf(self, kappa):
        return self.cdf(np.trapezoid(self.density, self.mu, axis=0), self.log_kappa)(np.log(kappa))


def informed(angles):
    return jb.circular.posterior(angles, mean_prior=(1.0, 4.0), concentration_prior=dist.Gamma(2.0, 0.5))


@functools.cache
def solved(informative):
    if not informative:
        result = jb.circular.posterior(ANGLES)
        return result, Grid(ANGLES, result.mean, lambda mu, k: stats.lomax(1).logpdf(k) - np.log(2 * np.pi))
    result, priors = informed(ANGLES), (stats.vonmises(4, 1), stats.gamma(2, scale=2))
    return result, Grid(ANGLES, result.mean, lambda mu, k: priors[0].logpdf(mu) + priors[1].logpdf(k))


@pytest.mark.slow
@pytest.mark.parametrize("informative", [False, pytest.param(True, marks=pytest.mark.quick)])
def test_evidence_mean_and_intervals_agree_with_a_grid(informative):
    result, grid = solved(informative)
    assert result.converged
    assert result.log_evidence == pytest.approx(np.log(grid.evidence), abs=1e-8)
    assert result.log_bayes_factor == pytest.approx(np.log(grid.evidence * (2 * np.pi) ** 6), abs=1e-8)
    assert result.mean == pytest.approx(np.angle(grid.integral(grid.density * np.exp(1j * grid.mu)[:, None])), abs=1e-8)
    assert grid.concentration_cdf(result.concentration) == pytest.approx(0.5, abs=1e-6)
    ends = result.interval(0.9)
    np.testing.assert_allclose(grid.mean_cdf(ends["mean"]), [0.05, 0.95], atol=1e-6)
    np.testing.assert_allclose(grid.concentration_cdf(ends["concentration"]), [0.05, 0.95], atol=1e-6)
    assert ends["mean"][0] < result.mean < ends["mean"][1]
    assert "log_evidence" in repr(result)


@pytest.mark.slow
def test_predictive_density_agrees_with_a_grid():
    result, grid = solved(True)
    expected = [np.log(grid.integral(grid.density * np.exp(grid.log_likelihood(a)))) for a in (0.0, 3.0)]
    np.testing.assert_allclose(result.predictive().log_density([0.0, 3.0]), expected, atol=1e-8)


@pytest.mark.slow
def test_draws_agree_with_a_grid():
    (result, grid), count = solved(True), 20_000
    draws = result.sample(KEY, count)
    assert stats.kstest(grid.mean_cdf(draws["mean"]), "uniform").pvalue > 1e-3
    assert stats.kstest(draws["concentration"], grid.concentration_cdf).pvalue > 1e-3
    joint = np.log(draws["concentration"]) * np.cos(draws["mean"] - 3)
    expected = grid.integral(grid.density * grid.log_kappa * np.cos(grid.mu - 3)[:, None])
    assert joint.mean() == pytest.approx(expected, abs=4 * joint.std() / count**0.5)
    new = np.cos(result.predictive().sample(KEY, count) - 2)
    pull = special.i1e(grid.kappa) / special.i0e(grid.kappa)
    expected = grid.integral(grid.density * pull * np.cos(grid.mu - 2)[:, None])
    assert new.mean() == pytest.approx(expected, abs=4 * new.std() / count**0.5)


def pair_evidence(count, half, outliers=0):
    """Half the angles at ``half``, half at ``-half``, and some at π, by adaptive quadrature over log κ."""
    total, deficit = count + outliers, 2 * count * np.sin(half / 2) ** 2 + 2 * outliers

    def logs(t):
        k = np.exp(t)
        bessels = np.log(special.i0e(k * (total - deficit))) - total * np.log(special.i0e(k))
        return bessels - k * deficit - 2 * np.log1p(k) + t

    grid = np.linspace(-50, 70, 240_001)
    peak = logs(grid).max()
    bulk = grid[logs(grid) > peak - 40]
    area = integrate.quad(lambda t: np.exp(logs(t) - peak), bulk[0] - 1e-3, bulk[-1] + 1e-3, limit=200)[0]
    return peak + np.log(area) - total * np.log(2 * np.pi)


@pytest.mark.slow
def test_evidence_from_two_angles_to_millions_and_from_diffuse_to_sharp():
    count, half = (grid.ravel() for grid in np.meshgrid([2, 3, 4, 50, 1e3, 1e7], [1.57, 1.3, 0.5, 1e-2, 1e-6]))
    result = jb.circular.posterior(half[:, None] * [-1, 1], weights=count[:, None] * [0.5, 0.5])
    expected = [pair_evidence(*case) for case in zip(count, half, strict=True)]
    np.testing.assert_allclose(result.log_evidence, expected, rtol=1e-13, atol=1e-7)
    # Close angles are Gaussian, and the prior's tail κ⁻² makes the mean a Student-t with n - 3 degrees of freedom.
    sharp = (half == 1e-6) & (count >= 50)
    n = count[sharp]
    np.testing.assert_allclose(
        result.interval()["mean"][1][sharp], stats.t.ppf(0.975, n - 3) * 1e-6 / np.sqrt(n - 3), rtol=1e-5
    )


@pytest.mark.slow
def test_predictive_density_of_a_far_outlier():
    result = jb.circular.posterior([-1e-3, 1e-3], weights=[25, 25])
    expected = pair_evidence(50, 1e-3, outliers=1) - pair_evidence(50, 1e-3)
    assert result.predictive().log_density(np.pi) == pytest.approx(expected, abs=1e-7)


@pytest.mark.slow
def test_no_data_gives_back_the_prior():
    result = jb.circular.posterior([])
    assert result.log_evidence == pytest.approx(0, abs=1e-9)
    ends = result.interval(0.9)
    np.testing.assert_allclose(ends["concentration"], stats.lomax(1).interval(0.9), rtol=1e-5)
    np.testing.assert_allclose(ends["mean"], [-0.9 * np.pi, 0.9 * np.pi], rtol=1e-9)


@pytest.mark.slow
def test_units_origin_order_and_weights_do_not_matter():
    weights, unit = np.array([2, 0, 1, 1, 2, 0]), 24 / (2 * np.pi)
    base, prior = informed(np.repeat(ANGLES, weights)[::-1]), dist.Gamma(2.0, 0.5)
    hours = jb.circular.posterior(
        ANGLES * unit + 5, weights=weights, period=24, mean_prior=(unit + 5, 4.0), concentration_prior=prior
    )
    assert hours.mean == pytest.approx((base.mean * unit + 5) % 24)
    assert hours.concentration == pytest.approx(base.concentration)
    assert hours.log_evidence == pytest.approx(base.log_evidence - 6 * np.log(unit))
    assert hours.log_bayes_factor == pytest.approx(base.log_bayes_factor)
    assert np.ptp(hours.interval()["mean"]) == pytest.approx(np.ptp(base.interval()["mean"]) * unit)
    expected = base.predictive().log_density([0, 1]) - np.log(unit)
    np.testing.assert_allclose(hours.predictive().log_density([5, 5 + unit]), expected)


@pytest.mark.slow
def test_equal_angles_need_a_lighter_tail():
    with pytest.raises(DataError, match="all equal"):
        jb.circular.posterior(np.ones(6))
    assert jb.circular.posterior(np.ones(6), concentration_prior=dist.Gamma(2.0, 0.5)).mean == pytest.approx(1)
    with pytest.warns(FitWarning, match="index 1, whose result is NaN"):
        result = jb.circular.posterior([ANGLES, np.ones(6)])
    assert result.converged.tolist() == [True, False]
    assert result.log_evidence[0] == pytest.approx(jb.circular.posterior(ANGLES).log_evidence)
    assert np.isnan(result.concentration).tolist() == [False, True]


def test_an_angle_that_is_not_finite_spoils_only_its_own_problem():
    for bad in (np.nan, np.inf):
        for method in (jb.circular.fit, jb.circular.posterior):
            with pytest.warns(FitWarning, match="index 1, whose result is NaN: Some angles are NaN") as caught:
                result = method([ANGLES, [*ANGLES[1:], bad]])
            assert len(caught) == 1
            np.testing.assert_allclose(result.mean, [method(ANGLES).mean, np.nan])
            np.testing.assert_allclose(result.concentration, [method(ANGLES).concentration, np.nan])


def test_doubtful_results_are_warned_of():
    with pytest.warns(ConvergenceWarning, match="quadrature"):
        assert not jb.circular.posterior(ANGLES, concentration_prior=dist.Gamma(0.001, 0.001)).converged
    with pytest.warns(FitWarning, match="cancel"):
        jb.circular.posterior(np.arange(6) * np.pi / 3)


def test_bad_priors_and_levels():
    improper = dist.ImproperUniform(dist.constraints.positive, (), ())
    for prior in (dist.Normal(), dist.Uniform(0, 9), dist.Gamma(np.ones(2)), dist.Pareto(1.0, 1.0), improper, 2.0):
        with pytest.raises(ModelError, match="concentration_prior must be"):
            jb.circular.posterior(ANGLES, concentration_prior=prior)
    for prior in (1.0, (0, -1), (np.nan, 1)):
        with pytest.raises(DataError, match="mean_prior"):
            jb.circular.posterior(ANGLES, mean_prior=prior)
    with pytest.raises(DataError, match="level is 95"):
        jb.circular.posterior(ANGLES).interval(95)


@pytest.mark.slow
def test_gradient_matches_differences():
    def score(angles):
        result = jb.circular.posterior(angles)
        return result.log_evidence + result.mean + result.concentration

    with jax.enable_x64(True):
        gradient = jax.jit(jax.grad(score))(ANGLES)
    differences = [(score(ANGLES + step) - score(ANGLES - step)) / 2e-5 for step in 1e-5 * np.eye(6)]
    np.testing.assert_allclose(gradient, differences, atol=1e-5)


def use_everything(angles):
    result = informed(angles)
    draws = result.sample(KEY, 20_000), result.predictive().sample(KEY, 20_000)
    return result, result.interval(), result.predictive().log_density(angles[:2]), draws


def test_new_data_compile_nothing(no_compilation):
    use_everything(ANGLES)
    with no_compilation():
        use_everything(ANGLES / 2)


@pytest.mark.slow
def test_lowers_for_cuda(lowers_for_cuda):
    lowers_for_cuda(use_everything, ANGLES)


@pytest.mark.slow
def test_single_precision():
    single = jax.jit(informed)(ANGLES)
    assert single.converged
    assert single.mean.dtype == np.float32
    np.testing.assert_allclose(jax.tree.leaves(single)[:4], jax.tree.leaves(informed(ANGLES))[:4], rtol=1e-4)
