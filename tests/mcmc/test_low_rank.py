import dataclasses

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import jbayes as jb
from jbayes.mcmc._adaptation.low_rank import Sketch, fit_low_rank
from jbayes.mcmc._adaptation.metric import Moments
from jbayes.mcmc._metric import Metric
from tests.planner.geweke import geweke
from tests.planner.zoo import prior_of

KEY = jax.random.key(0)
SIZE = 120
WALK = jb.Model(z=dist.Normal().expand([SIZE]), y=lambda z: dist.Normal(jnp.cumsum(z), 3.0))


def walk_posterior(y):
    design = np.tril(np.ones((SIZE, SIZE))) / 3
    covariance = np.linalg.inv(np.eye(SIZE) + design.T @ design)
    return covariance @ design.T @ y / 3, np.sqrt(np.diag(covariance))


def test_a_fit_finds_a_narrow_and_a_wide_direction():
    rng = np.random.default_rng(0)
    axes, units = np.linalg.qr(rng.normal(size=(SIZE, 2)))[0], np.exp(rng.normal(size=SIZE))
    root = units[:, None] * (np.eye(SIZE) + axes @ np.diag([0.1 - 1, 10 - 1]) @ axes.T)
    white = rng.normal(size=(SIZE, 2000))
    x, g = 5 + root @ white, -np.linalg.solve(root.T, white)

    def condition_number(metric):
        return np.linalg.cond(np.linalg.solve(root, metric.displacement(np.eye(SIZE))))

    with jax.enable_x64():
        old = Metric.of_scales(jnp.zeros(SIZE), jnp.ones(SIZE), np.zeros(SIZE, bool)).with_low_rank()
        sketch = Sketch.of(x, g, np.ones(2000, bool), 0)
        new = jax.jit(fit_low_rank)(old, Moments.of(x, False), Moments.of(g, False), sketch, 2000.0)[0]
        assert condition_number(new.diagonal) > 50 > 6 > condition_number(new)
        np.testing.assert_allclose(new.whiten(new.center[:, None] + new.displacement(white)), white, atol=1e-9)
        np.testing.assert_allclose(new.whiten_gradient(g), new.displacement(np.eye(SIZE)).T @ g, atol=1e-9)


@pytest.mark.parametrize(("sd", "kept"), [(1.7, False), (10.0, True)])
def test_many_dimensions_keep_their_axes_only_for_a_direction_that_stands_out(sd, kept):
    rng, size = np.random.default_rng(0), 600
    axis, white = np.full((size, 1), size**-0.5), rng.normal(size=(size, 2000))
    x, g = white + (sd - 1) * axis @ (axis.T @ white), -white - (1 / sd - 1) * axis @ (axis.T @ white)
    with jax.enable_x64():
        old = Metric.of_scales(jnp.zeros(size), jnp.ones(size), np.zeros(size, bool)).with_low_rank()
        sketch = Sketch.of(x, g, np.ones(2000, bool), 0)
        new = jax.jit(fit_low_rank)(old, Moments.of(x, False), Moments.of(g, False), sketch, 2000.0)[0]
        root = np.asarray(new.factor[:, None] * (np.eye(size) + new.axes * (new.stretch - 1) @ new.axes.T))
        assert (new.stretch != 1).any() == kept
        np.testing.assert_allclose(new.displacement(white), root @ white, atol=1e-9)
        np.testing.assert_allclose(new.whiten_gradient(g), root.T @ g, atol=1e-9)
        np.testing.assert_allclose(new.whiten(new.center[:, None] + root @ white), white, atol=1e-9)


def test_among_many_coordinates_a_slow_one_is_made_as_fast_as_the_rest():
    """The first has two modes, so its sd is 2 and its gradient's is 2 as well. The gradients alone would leave it."""
    rng, size = np.random.default_rng(0), 600
    x = rng.normal(size=(size, 4000))
    g, centers = -x.copy(), 3.75**0.5 * rng.choice([-1, 1], 4000)
    x[0], g[0] = centers + x[0] / 2, 2 * g[0]
    with jax.enable_x64():
        old = Metric.of_scales(jnp.zeros(size), jnp.ones(size), np.zeros(size, bool)).with_low_rank()
        sketch = Sketch.of(x, g, np.ones(4000, bool), 0)
        new = jax.jit(fit_low_rank)(old, Moments.of(x, False), Moments.of(g, False), sketch, 4000.0)[0]
    np.testing.assert_allclose(new.factor, x.std(1), rtol=0.05)


@pytest.mark.slow
@pytest.mark.optimized
def test_a_softmax_regression_gets_a_dense_metric_and_few_chains(assert_moments):
    """The data say nothing of each column's mean over the classes, which leaves 20 directions as wide as the prior."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(1500, 20)), rng.integers(0, 6, 1500)
    model = jb.Model(w=dist.Normal().expand([20, 6]), y=lambda w, x: dist.Categorical(logits=x @ w))
    target = model.condition(x=x, y=y)
    assert jb.plan(target).blocks[0].kernel.dense
    draws = jb.sample(KEY, target)
    assert draws["w"].shape[:2] == (8, 500)
    assert_moments(draws["w"].mean(-1), 0.0, 6**-0.5)

    items = jb.Model(a=dist.Normal().expand([60, 1]), b=dist.Normal().expand([60]), y=lambda a, b: dist.Logistic(a * b))
    assert not jb.plan(items.condition(y=rng.normal(size=(60, 60)))).blocks[-1].kernel.dense


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [jb.mcmc.hmc(), jb.mcmc.nuts()], ids=["hmc", "nuts"])
def test_any_axes_keep_the_joint_distribution(kernel):
    axes = np.linalg.qr(np.random.default_rng(0).normal(1, 1, (SIZE, 8)))[0]

    def stretched(tuning):
        metric = dataclasses.replace(tuning.metric, axes=axes, stretch=np.geomspace(0.3, 3, 8))
        return dataclasses.replace(tuning, metric=metric)

    variables = dict(z=dist.Normal().expand([SIZE]), y=lambda z: dist.Bernoulli(logits=z.sum() / 3))
    p, moved = geweke(*prior_of(variables), lambda target: kernel, stretched)
    assert p > 1e-3
    assert moved > 0.3


@pytest.mark.slow
def test_short_trajectories_suffice_where_a_diagonal_metric_needs_long_ones(assert_moments):
    y = np.cumsum(np.random.default_rng(0).normal(size=SIZE))
    target, options = WALK.condition(y=y), dict(num_warmup=500, num_draws=500, thin=1)
    learned = jb.sample(KEY, target, kernel=jb.mcmc.hmc(max_steps=12), **options)["z"]
    assert_moments(learned, *walk_posterior(y))
    with pytest.warns(jb.errors.ConvergenceWarning):
        diagonal = jb.sample(KEY, target, kernel=jb.mcmc.hmc(max_steps=12, dense=False), **options)["z"]
    assert arviz.ess({"z": learned})["z"].min() > 3 * arviz.ess({"z": diagonal})["z"].min()


@pytest.mark.slow
def test_a_batch_and_cuda(assert_moments, lowers_for_cuda):
    y = np.cumsum(np.random.default_rng(0).normal(size=(2, SIZE)), 1)
    draws = jb.sample(KEY, WALK.condition_each(y=y), kernel=jb.mcmc.hmc())
    assert_moments(draws["z"][-1], *walk_posterior(y[-1]))
    lowers_for_cuda(
        lambda key, y: jb.sample(key, WALK.condition(y=y), kernel=jb.mcmc.hmc())["z"], jax.random.PRNGKey(0), y[0]
    )
