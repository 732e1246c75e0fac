import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jbayes as jb
from jbayes.errors import ConvergenceWarning, DataError
from jbayes.planner import has_fixed_trajectories
from tests.planner.geweke import geweke
from tests.planner.zoo import prior_of

KEY = jax.random.key(0)
KERNELS = {name: getattr(jb.mcmc, name)() for name in ("hmc", "nuts", "mala", "independence")} | {"planned": None}
CURVED = dict(
    s=dist.Gamma(3.0, 3.0),
    w=dist.Normal(np.zeros(2), 1.0),
    y=lambda s, w, X: dist.Bernoulli(logits=s * jnp.tanh(X[:4, :2] @ w)),
)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*KERNELS, "random walk"])
def test_the_joint_distribution_is_kept(name):
    kernel = KERNELS.get(name, jb.mcmc.random_walk())
    p, moved = geweke(*prior_of(CURVED), lambda target: kernel or jb.plan(target))
    assert p > 1e-3
    assert moved > 0.3


@pytest.mark.slow
def test_the_integer_walk_keeps_the_joint_distribution():
    variables = dict(n=dist.Poisson(np.full(2, 5.0)), y=lambda n: dist.Normal(n.sum(), 2.0))
    p, moved = geweke(*prior_of(variables), lambda target: jb.mcmc.integer_walk())
    assert p > 1e-3
    assert moved > 0.3


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_scales_and_correlations_are_learned(name, assert_moments):
    def log_density(v):
        a, b = (v["x"] - jnp.array([1e3, 0.0])) / jnp.array([1e2, 1e-3])
        return -(a**2 - 1.9 * a * b + b**2) / (2 * (1 - 0.95**2)) + 2 * jnp.log(v["s"]) - v["s"]

    target = jb.from_log_density(log_density, {"x": np.zeros(2), "s": 1.0}, supports={"s": dist.constraints.positive})
    draws = jb.sample(KEY, target, kernel=KERNELS[name])
    assert_moments(draws["x"], [1e3, 0], [1e2, 1e-3])
    assert_moments(draws["s"], 3, np.sqrt(3))


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_lowers_for_cuda(name, lowers_for_cuda):
    model = jb.Model(w=dist.Normal(np.zeros(2), 1.0), y=lambda w: dist.Cauchy(jnp.sin(w), 1.0))
    lowers_for_cuda(
        lambda key, y: jb.sample(key, model.condition(y=y), kernel=KERNELS[name])["w"],
        jax.random.PRNGKey(0),
        np.ones(2),
    )


@pytest.mark.slow
def test_independence_proposals_reach_heavy_tails():
    target = jb.from_log_density(lambda v: -2 * jnp.log1p(v["x"] ** 2 / 3), {"x": 0.0})
    far = np.abs(jb.sample(KEY, target, kernel=jb.mcmc.independence())["x"]) > 6.0
    assert abs(far.mean() - 2 * stats.t(3).sf(6)) < 4 * jb.diagnostics.mcse_mean(far * 1.0)


@pytest.mark.slow
def test_divergences_are_counted_and_warned_of():
    def funnel(v):
        return -(v["s"] ** 2) / 18 - jnp.sum(v["x"] ** 2) * jnp.exp(-2 * v["s"]) / 2 - 5 * v["s"]

    target = jb.from_log_density(funnel, {"s": 0.0, "x": np.zeros(5)})
    with pytest.warns(ConvergenceWarning, match="HMC diverged"):
        draws = jb.sample(KEY, target, kernel=jb.mcmc.hmc(target_acceptance=0.5), num_draws=100, thin=1)
    assert draws.num_divergent.sum() > 0.002 * 128 * 100


@pytest.mark.slow
@pytest.mark.parametrize("beyond", [-np.inf, np.nan])
def test_the_edge_of_the_support_is_no_divergence_of_nuts(beyond, assert_moments):
    target = jb.from_log_density(lambda v: jnp.where(v["x"] > 0, -(v["x"] ** 2) / 2, beyond), {"x": 1.0})
    draws = jb.sample(KEY, target, kernel=jb.mcmc.nuts())
    assert not draws.num_divergent.any()
    assert draws.num_undefined.any() == np.isnan(beyond)
    assert_moments(draws["x"], stats.halfnorm.mean(), stats.halfnorm.std())


@pytest.mark.slow
@pytest.mark.optimized
def test_nuts_takes_over_where_trajectories_are_too_short(tmp_path, assert_moments):
    """A thin ring takes hundreds of leapfrog steps to go round, whatever the metric."""
    model = jb.Model(x=dist.Normal(0.0, 3.0).expand([2]), r=lambda x: dist.Normal(jnp.sqrt(x @ x), 0.03))
    target = model.condition(r=4.0)
    sweep = dataclasses.replace(jb.plan(target), _shortcut="")
    short = sweep._map_hmc(lambda block, _: dataclasses.replace(block, max_steps=2), ())
    options = dict(thin=1, init={"x": np.array([4.0, 0.0])})
    draws = jb.sample(KEY, target, kernel=short, **options)
    assert_moments(draws["x"], 0, np.sqrt(8))
    jb.save(tmp_path / "draws.npz", draws)
    longer = jb.load(tmp_path / "draws.npz", target=target).extend(100)
    assert not has_fixed_trajectories(longer._sequel.kernel)
    with pytest.warns(ConvergenceWarning):
        jb.sample(KEY, target, kernel=jb.plan(target, replace={"x": jb.mcmc.hmc(max_steps=2)}), **options)


def test_bad_settings():
    with pytest.raises(DataError, match="between 0 and 1"):
        jb.mcmc.hmc(target_acceptance=80)
    with pytest.raises(DataError, match="max_steps"):
        jb.mcmc.hmc(max_steps=0)
