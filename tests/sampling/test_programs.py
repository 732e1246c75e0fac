import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import jbayes as jb
from jbayes._backend import in_blocks
from jbayes._core.platform import on_cpu
from jbayes._core.precision import precision_scope
from jbayes.sampling._programs import Lengths, warm_up


@pytest.mark.parametrize("live", [1, 16, 17, 64])
def test_blocks_give_the_live_data_sets_their_results_and_skip_the_rest(live):
    own, given = np.random.default_rng(0).integers(1, 9, size=(2, 64, 3))

    def function(own, given):
        return own * given, (own + given).T

    first, last = in_blocks(function, np.int32(live), own, given, axes=(0, -1))
    np.testing.assert_array_equal(first[:live], (own * given)[:live])
    np.testing.assert_array_equal(last[:, :live], (own + given).T[:, :live])
    assert np.count_nonzero(first[:, 0]) == (16 * -(-live // 16) if on_cpu() else 64)


@pytest.mark.parametrize("correlation", [0.0, 0.9])
def test_four_chains_learn_a_trajectory_that_suits_the_longest_axis(correlation):
    """Half a turn takes π standard deviations. A shard of a batch waits for its longest trajectory."""
    covariance = correlation + (1 - correlation) * np.eye(24)
    target = jb.Model(x=lambda: dist.MultivariateNormal(np.zeros(24), covariance)).condition()

    def half_turns(key):
        starts = {"x": jax.random.normal(key, (4, 24))}
        tuning = warm_up(key, jb.mcmc.hmc(dense=False), target, starts, Lengths(300, 1, 1)).tuning
        white = covariance * tuning.metric.inverse * tuning.metric.inverse[:, None]
        return jnp.exp(tuning.trajectory.log_length) / (np.pi * jnp.sqrt(jnp.linalg.eigvalsh(white)[-1]))

    with precision_scope(np.dtype(np.float64)):
        found = np.asarray(jax.vmap(half_turns)(jax.random.split(jax.random.key(0), 200)))
    assert 0.5 < np.median(found) < 1.5
    assert np.quantile(found, 0.95) < 3
