import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jbayes as jb
from jbayes.errors import DataError, ModelError

KEY = jax.random.key(0)


def assert_transitions(states, matrix):
    """Given how often each state is left, the moves from it are multinomial."""
    counts = np.zeros_like(matrix)
    np.add.at(counts, (states[:, :-1], states[:, 1:]), 1)
    expected, possible = counts.sum(1, keepdims=True) * matrix, matrix > 0
    assert not counts[~possible].any()
    assert stats.chisquare(counts[possible], expected[possible], ddof=len(matrix) - 1).pvalue > 1e-3


@pytest.mark.slow
def test_matrix_metropolis_follows_its_exact_matrix():
    weights, proposal = np.array([1.0, 2.0, 5.0]), np.array([[0.1, 0.6, 0.3], [0.2, 0.0, 0.8], [0.0, 0.5, 0.5]])
    supports = {"z": dist.constraints.integer_interval(4, 6)}
    target = jb.from_log_density(lambda v, w: jnp.log(w[v["z"] - 4]), {"z": 4}, data={"w": weights}, supports=supports)
    draws = jb.sample(KEY, target, kernel=jb.mcmc.matrix_metropolis(proposal))
    assert_transitions(draws["z"] - 4, jb.markov.metropolis_matrix(weights, proposal))


@pytest.mark.slow
@pytest.mark.parametrize("order", ["systematic", "random"])
def test_enumeration_follows_its_exact_matrix(order):
    grid = np.array([[1.0, 4.0, 2.0], [5.0, 0.0, 3.0]])
    supports = {"a": dist.constraints.boolean, "b": dist.constraints.integer_interval(0, 2)}
    target = jb.from_log_density(
        lambda v, g: jnp.log(g[v["a"], v["b"]]), {"a": 0, "b": 0}, data={"g": grid}, supports=supports
    )
    draws = jb.sample(KEY, target, kernel=jb.mcmc.enumeration(order=order), thin=1)
    live = grid.ravel() > 0
    states = (np.cumsum(live) - 1)[3 * draws["a"] + draws["b"]]
    assert_transitions(states, jb.markov.gibbs_matrix(grid, order)[live][:, live])


@pytest.mark.slow
def test_the_default_kernel_takes_discrete_and_continuous_variables(assert_moments):
    model = jb.Model(z=dist.Bernoulli(0.3), m=lambda z: dist.Normal(2.0 * z, 1.0), y=lambda m: dist.Normal(m, 1.0))
    odds = 0.3 / 0.7 * np.exp(np.diff(stats.norm([0, 2], np.sqrt(2)).logpdf(1.5))[0])
    assert_moments(jb.sample(KEY, model.condition(y=1.5))["z"], odds / (1 + odds), np.sqrt(odds) / (1 + odds))


@pytest.mark.slow
def test_a_support_that_depends_on_data(assert_moments):
    target = jb.Model(k=lambda n: dist.Binomial(n, 0.5)).condition(n=np.array(4))
    with pytest.raises(ModelError, match=r"k has no fixed, finite set.*num_states"):
        jb.sample(KEY, target, kernel=jb.mcmc.enumeration())
    assert_moments(jb.sample(KEY, target, kernel=jb.mcmc.enumeration(num_states=9))["k"], 2, 1)


def test_bad_proposal_matrices():
    with pytest.raises(DataError, match="sum"):
        jb.mcmc.matrix_metropolis([[0.5, 0.4], [0.5, 0.5]])
    with pytest.raises(ModelError, match="z takes 2 values, but the proposal matrix has 3 rows"):
        jb.sample(KEY, jb.Model(z=dist.Bernoulli(0.5)).condition(), kernel=jb.mcmc.matrix_metropolis(np.eye(3)))
