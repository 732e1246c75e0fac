"""Discrete latent variables, against draws that are exact."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import jbayes as jb

KEY, SHAPE = jax.random.key(0), (4, 1000)
Y, MOVES = np.array([0.1, 1.9, 0.8, 6.0]), np.array([[0.8, 0.2], [0.3, 0.7]])


def hidden_markov(y, moves):
    level = numpyro.sample("level", dist.Normal(2.0, 0.5))

    def step(state, y):
        state = numpyro.sample("state", dist.Categorical(moves[state]))
        numpyro.sample("y", dist.Normal(level * state, 1.0), obs=y)
        return state, None

    scan(step, 0, y)


def exact_hidden_markov(moves):
    """Every path with the level integrated out, then the level given the path."""
    rng, paths = np.random.default_rng(0), np.array(list(itertools.product((0, 1), repeat=len(Y))))
    weights = moves[np.c_[0 * paths[:, 0], paths[:, :-1]], paths].prod(1)
    weights *= [stats.multivariate_normal(2 * z, np.eye(len(Y)) + np.outer(z, z) / 4).pdf(Y) for z in paths]
    state = paths[rng.choice(len(paths), SHAPE, p=weights / weights.sum())]
    precision = 4 + state.sum(-1)
    return {"level": rng.normal((8 + state @ Y) / precision, precision**-0.5), "state": state}


@pytest.mark.slow
def test_hidden_states_in_a_scan(no_compilation):
    target = jb.from_numpyro(hidden_markov, Y, MOVES)
    with numpyro.handlers.trace() as seen:
        result = jb.crosscheck(KEY, target, exact_hidden_markov(MOVES))
    assert result.agrees, result
    assert not seen
    assert list(result.table.index) == ["level", *(f"state[{step}]" for step in range(4))]
    with no_compilation():
        wrong = jb.crosscheck(KEY, target, exact_hidden_markov(np.full((2, 2), 0.5)))
    assert wrong.verdict == "disagrees"
    assert "The mean of state[" in wrong.reasons[0]


@pytest.mark.slow
def test_counts_and_ranges_with_nothing_continuous():
    """Thinning leaves a Poisson number unseen. The support of ``kept`` moves with that count."""
    model = jb.Model(
        count=dist.Poisson(12.0),
        seen=lambda count: dist.Binomial(count, 0.5),
        kept=lambda count: dist.Binomial(count, 0.1),
        die=dist.DiscreteUniform(3, 8),
    )
    rng, target = np.random.default_rng(0), model.condition(seen=7)
    count = 7 + rng.poisson(6.0, SHAPE)
    draws = {"count": count, "kept": rng.binomial(count, 0.1), "die": rng.integers(3, 9, SHAPE) * 1.0}
    result = jb.crosscheck(KEY, target, draws)
    assert result.agrees, result
    assert jb.crosscheck(KEY, target, {**draws, "count": count + 1}).verdict == "disagrees"


@pytest.mark.parametrize(
    ("distribution", "message"),
    [
        (dist.Multinomial(3, jnp.full(3, 1 / 3)), "entries of k are tied"),
        (dist.DiscreteUniform(0, 9999).expand([3]), "k have 30,000 values"),
    ],
)
def test_refusals(distribution, message):
    with pytest.raises(jb.errors.ModelError, match=message):
        jb.crosscheck(KEY, jb.Model(k=distribution).condition(), {"k": np.ones((*SHAPE, 3), int)})
