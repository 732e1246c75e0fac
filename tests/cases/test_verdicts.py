"""Divergences, gradients that are not finite or only reverse-mode, and the errors that go with draws."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from numpyro.infer import Predictive
from scipy import stats

import jbayes as jb
from jbayes._tracing.cotangents import with_finite_cotangents
from jbayes.errors import ConvergenceWarning, DataError, ModelError

KEY = jax.random.key(0)
DOSES = np.array([0.0, 1.0, 4.0, 9.0])


def moments(grid, log_density):
    weights = np.exp(log_density - log_density.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    mean = weights @ grid
    return mean, np.sqrt(weights @ grid**2 - mean**2)


def in_a_scan(b):
    return jax.lax.scan(lambda total, x: (total + jnp.sqrt(b * x), None), 0.0 * b, DOSES)[0]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (lambda b: jnp.sqrt(b * DOSES).sum(), 6 / (2 * np.sqrt(2))),
        (in_a_scan, 6 / (2 * np.sqrt(2))),
        (lambda b: jax.lax.cond(b > 0, in_a_scan, jnp.negative, b), 6 / (2 * np.sqrt(2))),
        (lambda b: jnp.where(DOSES > 0, b * jnp.log(DOSES), 0).sum(), np.log(36)),
        (lambda b: jnp.sum(1 / (1 + b / DOSES)), -np.sum(DOSES / (DOSES + 2) ** 2)),
        (lambda b: jnp.linalg.norm(b * DOSES[:, None] * np.array([3.0, 4.0]), axis=1).sum(), 70),
    ],
)
def test_finite_cotangents_give_the_derivative(function, slope):
    assert np.isnan(jax.jit(jax.grad(function))(2.0))
    assert jax.jit(jax.grad(with_finite_cotangents(function)))(2.0) == pytest.approx(slope, rel=1e-5)


@pytest.mark.slow
def test_a_nan_gradient_does_not_freeze_the_chains():
    rng, group, x = np.random.default_rng(0), np.repeat(np.arange(100), 4), np.tile(DOSES, 100)
    y = rng.normal(np.sqrt(rng.lognormal(size=100)[group] * x), 0.2)
    model = jb.Model(b=dist.LogNormal(0.0, 1.0).expand([100]), y=lambda b, g, x: dist.Normal(jnp.sqrt(b[g] * x), 0.2))
    draws, grid = jb.sample(KEY, model.condition(g=group, x=x, y=y), num_chains=16), np.linspace(1e-4, 20, 20001)
    fits = stats.norm.logpdf(y.reshape(100, 1, 4), np.sqrt(grid[:, None] * DOSES), 0.2).sum(-1)
    mean, _ = moments(grid, fits + stats.lognorm.logpdf(grid, 1))
    assert np.all(np.abs(draws["b"].mean((0, 1)) - mean) < 4.5 * jb.diagnostics.mcse_mean(draws["b"]))


@pytest.mark.slow
def test_a_nan_gradient_in_a_batch():
    """A saturation curve with a dose of 0, for six subjects in each data set."""
    model = jb.Model(
        k=dist.LogNormal(0.0, 0.5).expand([6]), y=lambda k, x: dist.Normal(1 / (1 + k[:, None] / x), 0.1)
    ).condition(x=DOSES)
    y, grid = np.random.default_rng(1).normal(DOSES / (DOSES + 1), 0.1, (4, 6, 4)), np.linspace(1e-3, 10, 5001)
    draws = jb.sample(KEY, model.condition_each(y=y))
    fits = stats.norm.logpdf(y[:, :, None], DOSES / (DOSES + grid[:, None]), 0.1).sum(-1)
    mean, sd = moments(grid, fits + stats.lognorm.logpdf(grid, 0.5))
    assert np.all(np.abs(draws["k"].mean((1, 2)) - mean) < 4 * sd / np.sqrt(400))


@jax.custom_vjp
def opaque(x):
    return x


opaque.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.nan * cotangent,))


@pytest.mark.slow
def test_a_gradient_that_cannot_be_mended(assert_moments):
    model = jb.Model(v=lambda size: dist.Normal().expand([size]), y=lambda v: dist.Normal(opaque(v), 1.0))
    assert_moments(jb.sample(KEY, model.condition(size=3, y=np.ones(3)))["v"], 0.5, np.sqrt(0.5))
    with pytest.raises(ModelError, match="gradient in v is NaN"):
        jb.sample(KEY, model.condition(size=50, y=np.ones(50)))


def funnel(depth):
    return jb.Model(s=dist.Normal(0.0, depth), effects=lambda s: dist.Normal(0.0, jnp.exp(s)).expand([5])).condition()


@pytest.mark.slow
def test_smaller_steps_end_the_divergences(assert_moments):
    target = jb.Model(rate=dist.Gamma(0.5, 1.0).expand([3])).condition()
    options = dict(kernel=jb.mcmc.hmc(target_acceptance=0.3), num_chains=32, num_draws=500, thin=3)
    once = jax.jit(lambda: jb.sample(KEY, target, **options))()
    assert once.num_divergent.sum() > 0.01 * 32 * 1500
    assert not once.converged
    draws = jb.sample(KEY, target, **options)
    assert draws.num_divergent.sum() <= 0.002 * 32 * 1500
    assert_moments(draws["rate"], 0.5, np.sqrt(0.5))


@pytest.mark.slow
def test_divergences_that_remain_are_not_converged_and_get_advice_that_fits():
    options = dict(kernel=jb.mcmc.hmc(max_steps=16), num_chains=16, num_draws=200, thin=1)
    with pytest.warns(ConvergenceWarning, match="HMC diverged.*shows effects as non-centred, write it so"):
        assert not jb.sample(KEY, funnel(10.0), **options).converged
    wall = jb.Model(x=dist.Normal().expand([3]), wall=lambda x: dist.Unit(-1e12 * jnp.sum(jnp.maximum(x, 0) ** 2)))
    with pytest.warns(ConvergenceWarning, match="HMC diverged") as caught:
        assert not jb.sample(KEY, wall.condition(), **options).converged
    assert "non-centred" not in str(caught[0].message)


@pytest.mark.slow
def test_a_solver_with_only_a_reverse_mode_gradient_in_a_batch():
    t, grid = np.linspace(0, 3, 6), np.linspace(1e-3, 4, 4001)
    model = jb.Model(
        k=dist.LogNormal(0.0, 0.5), y=lambda k, t: dist.Normal(odeint(lambda z, _, k: -k * z, 1.0, t, k), 0.1)
    )
    y = np.random.default_rng(0).normal(np.exp(-np.linspace(0.5, 1.5, 32)[:, None] * t), 0.1)
    draws = jb.sample(KEY, model.condition(t=t).condition_each(y=y))
    fits = stats.norm.logpdf(y[:, None], np.exp(-grid[:, None] * t), 0.1).sum(-1)
    mean, sd = moments(grid, fits + stats.lognorm.logpdf(grid, 0.5))
    assert np.all(np.abs(draws["k"].mean((1, 2)) - mean) < 4 * sd / np.sqrt(400))


@pytest.mark.slow
def test_a_data_set_is_picked_by_its_label():
    model = jb.Model(rate=dist.Gamma(2.0, 1.0), y=lambda rate: dist.Poisson(rate))
    draws = jb.sample(KEY, model.condition_each(["Peru", "Norway", "Peru", "Norway"], y=[3, 50, 4, 60]))
    assert draws.at("Norway")["rate"].mean() == pytest.approx(112 / 3, abs=4 * np.sqrt(112 / 400) / 3)
    with pytest.raises(DataError, match="Did you mean 'Norway'"):
        draws.at("Norwey")
    with pytest.raises(IndexError, match="position 2 of 2"):
        draws.at(2)


@pytest.mark.slow
def test_predictive_is_told_how_to_take_draws():
    def model(y=None):
        numpyro.sample("y", dist.Normal(numpyro.sample("m", dist.Normal()), 1e-3), obs=y)

    draws = jb.sample(KEY, jb.from_numpyro(model, 1.0))
    np.testing.assert_allclose(Predictive(model, dict(draws), batch_ndims=2)(KEY)["y"], draws["m"], atol=0.01)
    with pytest.raises(DataError, match=r"Predictive\(model, dict\(draws\), batch_ndims=2\)"):
        Predictive(model, draws)
