"""The evidence finds its main modes in any units, and takes a solver that has only a reverse-mode gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from scipy import optimize, special, stats

import jbayes as jb

pytestmark = pytest.mark.slow
KEY = jax.random.key(0)
rng = np.random.default_rng(0)


def log_area(logs, grid):
    return special.logsumexp(logs) + np.log(grid[1] - grid[0])


def maximum(function, low, high):
    best = optimize.minimize_scalar(lambda x: -function(x), bounds=(low, high), options={"xatol": 1e-8})
    return best.x, -best.fun


def bump(x, m, unit=1.0, xp=np):
    return xp.exp(-(((x - m) / unit) ** 2) / 18)


X, PLACES = np.arange(101.0), np.linspace(-100, 200, 30_001)
Y = bump(X, 25) + 0.4 * bump(X, 52) + rng.normal(0, 0.1, 101)
BUMP = jb.Model(
    m=lambda center, width: dist.Normal(center, width),
    sd=dist.LogNormal(-2.0, 1.0),
    y=lambda m, sd, x, unit: dist.Normal(bump(x, m, unit, jnp), sd),
)
# The unit and origin of x, and the prior's sd in that unit.
FRAMES = [(1.0, 0.0, 30.0), (1e-6, 0.0, 30.0), (1e6, 1e9, 30.0), (1.0, 2000.0, 300.0)]


def bumps(unit, origin, width):
    return BUMP.condition(x=origin + unit * X, y=Y, unit=unit, center=origin + unit * 50, width=unit * width)


def bump_evidence(sd, width):
    fits = stats.norm.logpdf(Y, bump(X, PLACES[:, None]), sd).sum(1)
    return log_area(fits + stats.norm.logpdf(PLACES, 50, width), PLACES)


def test_compute_finds_a_narrow_main_mode_in_any_units():
    for frame in FRAMES:
        expected = bump_evidence(0.1, frame[2])
        for seed in range(5):
            result = jb.evidence.compute(jax.random.key(seed), bumps(*frame).condition(sd=0.1))
            assert result.log_evidence == pytest.approx(expected, abs=4 * result.se + 1e-6), (frame, seed, result)


def test_optimize_finds_a_narrow_main_optimum_in_any_units():
    place, height = maximum(lambda m: stats.norm.logpdf(Y, bump(X, m), 0.1).sum(), 22, 28)
    for unit, origin, width in FRAMES:
        for seed in range(5):
            result = jb.evidence.optimize(jax.random.key(seed), bumps(unit, origin, width).condition(sd=0.1), "m")
            found = (result.values["m"] - origin) / unit, result.log_evidence, result.converged
            assert found == pytest.approx((place, height, True), abs=1e-3), (unit, seed)


def test_optimize_integrates_over_the_main_mode():
    sd, height = maximum(lambda sd: bump_evidence(sd, 30), 0.05, 0.3)
    for frame in FRAMES[:3]:
        result = jb.evidence.optimize(KEY, bumps(*frame), "sd")
        assert (result.values["sd"], result.log_evidence, result.converged) == pytest.approx((sd, height, 1), abs=1e-4)


def test_both_roots_of_a_square_count_in_any_units():
    y, grid = rng.normal(4, 0.5, 10), np.linspace(-3, 3, 6001)
    model = jb.Model(m=lambda unit: dist.Normal(unit, 2 * unit), y=lambda m, unit: dist.Normal((m / unit) ** 2, 0.5))
    expected = log_area(stats.norm.logpdf(y, grid[:, None] ** 2, 0.5).sum(1) + stats.norm.logpdf(grid, 1, 2), grid)
    for unit in (1e-6, 1.0, 1e6):
        target = model.condition(y=y, unit=unit)
        assert jb.evidence.compute(KEY, target).log_evidence == pytest.approx(expected, abs=1e-6)
        roots = sorted(values["m"] / unit for values, _ in jb.evidence.optimize(KEY, target, "m").optima)
        assert roots == pytest.approx(np.sqrt(y.mean()) * np.array([-1, 1]), abs=1e-4)


T, LOG_RATES = np.linspace(0, 4, 12), np.linspace(-3, 2, 5001)
DECAY = np.exp(-0.7 * T) + rng.normal(0, 0.1, 12)


def by_odeint(k, t):
    return odeint(lambda z, t, k: -k * z, jnp.ones(()), t, k)


@jax.custom_vjp
def by_loops(k, t):
    """Its value and its gradient both come from a loop, which reverse mode cannot differentiate."""
    return _squared(1 - k * t / 2**30)


def _squared(x):
    return jax.lax.while_loop(lambda carry: carry[0] < 30, lambda carry: (carry[0] + 1, carry[1] ** 2), (0, x))[1]


by_loops.defvjp(
    lambda k, t: (by_loops(k, t), (k, t)),
    lambda given, pull: (-jnp.sum(pull * given[1] * _squared(1 - given[0] * given[1] / 2**30)), None),
)


def decay_evidence(tau):
    fits = stats.norm.logpdf(DECAY, np.exp(-np.exp(LOG_RATES[:, None]) * T), tau**-0.5).sum(1)
    return log_area(fits + stats.norm.logpdf(LOG_RATES), LOG_RATES)


def decay(solver):
    model = jb.Model(
        k=dist.LogNormal(0.0, 1.0), tau=dist.Gamma(2.0, 0.02), y=lambda k, tau, t: dist.Normal(solver(k, t), tau**-0.5)
    )
    return model.condition(t=T, y=DECAY)


@pytest.mark.parametrize("solver", [by_odeint, by_loops])
def test_compute_through_a_solver(solver):
    result = jb.evidence.compute(KEY, decay(solver).condition(tau=100.0))
    assert (result.method, result.log_evidence) == ("quadrature", pytest.approx(decay_evidence(100.0), abs=1e-4))


def test_a_conjugate_precision_beside_a_solver_is_integrated_out():
    taus, result = np.linspace(2, 800, 400), jb.evidence.compute(KEY, decay(by_odeint))
    expected = log_area(np.vectorize(decay_evidence)(taus) + stats.gamma.logpdf(taus, 2, scale=50), taus)
    assert (result.integrated, result.log_evidence) == (("tau",), pytest.approx(expected, abs=1e-4))


def test_optimize_over_the_rate_of_a_solver():
    rate, height = maximum(lambda k: stats.norm.logpdf(DECAY, np.exp(-k * T), 0.1).sum(), 0.1, 3)
    result = jb.evidence.optimize(KEY, decay(by_odeint).condition(tau=100.0), "k")
    assert (result.values["k"], result.log_evidence, result.converged) == pytest.approx((rate, height, 1), abs=1e-3)


def test_optimize_with_the_rate_of_a_solver_integrated_out():
    (tau, height), result = maximum(decay_evidence, 10, 1000), jb.evidence.optimize(KEY, decay(by_odeint), "tau")
    assert (result.values["tau"], result.log_evidence, result.converged) == pytest.approx((tau, height, 1), rel=1e-3)
