import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jbayes as jb
from jbayes.errors import ModelError
from jbayes.mcmc import gibbs, metropolis_hastings, random_walk

KEY = jax.random.key(0)
PUMPS = jb.Model(
    alpha=dist.Exponential(1.0),
    beta=dist.Gamma(0.1, 1.0),
    theta=lambda alpha, beta, t: dist.Gamma(alpha, beta).expand(t.shape),
    x=lambda theta, t: dist.Poisson(theta * t),
)
PUMP_BLOCKS = {
    "alpha": random_walk(),
    "beta": lambda alpha, theta: dist.Gamma(0.1 + theta.size * alpha, 1 + theta.sum()),
    "theta": lambda alpha, beta, t, x: dist.Gamma(alpha + x, beta + t),
}
CHAIN = jb.Model(a=dist.Normal(0.0, 1.0), b=lambda a: dist.Normal(a, 1.0), c=lambda b: dist.Normal(b, 1.0)).condition()


def multiplicative(key, x):
    new = x * jnp.exp(jax.random.normal(key))
    return new, jnp.log(new / x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "proposal",
    [
        lambda x: dist.LogNormal(jnp.log(x), 1.0),
        lambda: dist.Exponential(0.3),
        lambda x: dist.Uniform(0, 3 * x),
        multiplicative,
    ],
    ids=["log-normal", "independent", "one-way", "keyed"],
)
def test_asymmetric_proposals(proposal, assert_moments):
    draws = jb.sample(KEY, jb.Model(x=dist.Gamma(3.0, 1.0)).condition(), kernel=metropolis_hastings(proposal))
    assert_moments(draws["x"], 3, np.sqrt(3))


@pytest.mark.slow
def test_a_drifting_proposal_around_a_circle(assert_moments):
    kernel = metropolis_hastings(lambda t: dist.Normal(t + 0.3, 1.0))
    draws = jb.sample(KEY, jb.Model(t=dist.VonMises(np.pi, 2.0)).condition(), kernel=kernel)
    assert_moments(draws["t"] % (2 * np.pi), np.pi, stats.vonmises(2).std())


@pytest.mark.slow
def test_a_count_by_metropolis_hastings(assert_moments):
    kernel = metropolis_hastings(lambda n: dist.Poisson(n + 1.0))
    assert_moments(jb.sample(KEY, jb.Model(n=dist.Poisson(4.0)).condition(), kernel=kernel)["n"], 4, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel", [None, gibbs(PUMP_BLOCKS), gibbs(PUMP_BLOCKS, order="random")], ids=["default", "gibbs", "random"]
)
def test_pumps(published, kernel, assert_moments):
    draws = jb.sample(KEY, PUMPS.condition(**published["pumps"]["data"]), kernel=kernel)
    expected = published["pumps"]["computed"]
    assert_moments(np.dstack([draws["alpha"], draws["beta"], draws["theta"]]), expected["mean"], expected["sd"])


class Barker(jb.mcmc.Kernel):
    def __init__(self, name, width):
        self.name, self.width = name, np.asarray(width)

    def step(self, key, target, state, tuning):
        keys = jax.random.split(key)
        new = state[self.name] + self.width * jax.random.normal(keys[0])
        accept = jax.random.logistic(keys[1]) < target.log_density({self.name: new}) - target.log_density(state)
        return {self.name: jnp.where(accept, new, state[self.name])}, jb.mcmc.Info(accept)


@pytest.mark.quick
def test_nested_sweeps_of_every_kind_of_block(assert_moments):
    inner = gibbs({"a": Barker("a", 2.0), "b": random_walk()}, order="random")
    kernel = gibbs({("a", "b"): inner, "c": lambda key, b: b + jax.random.normal(key)})
    draws = jb.sample(KEY, CHAIN, kernel=kernel, thin=3)
    assert_moments(np.dstack([draws["a"], draws["b"] - draws["a"], draws["c"] - draws["b"]]), 0, 1)
    assert_moments(draws["c"], 0, np.sqrt(3))


@pytest.mark.slow
@pytest.mark.parametrize(("order", "share"), [("systematic", 1.0), ("random", 0.5)])
def test_the_order_of_a_sweep(order, share):
    """Each block copies the other and adds 1, so the larger is the one that went last."""
    kernel = gibbs({"a": lambda key, b: b + 1, "b": lambda key, a: a + 1}, order=order)
    with pytest.warns(jb.errors.ConvergenceWarning):
        draws = jb.sample(KEY, CHAIN.condition(c=0.0), kernel=kernel, num_chains=1, num_draws=4000)
    assert np.mean(draws["b"] > draws["a"]) == pytest.approx(share, abs=4 * np.sqrt(share * (1 - share) / 4000))


@pytest.mark.slow
def test_no_two_blocks_share_their_noise():
    normal = dist.Normal(0.0, 1.0)
    kernel = gibbs({"a": lambda: normal, "b": lambda: normal})
    draws = jb.sample(KEY, jb.Model(a=normal, b=normal).condition(), kernel=kernel)
    assert abs(np.mean(draws["a"] * draws["b"])) < 4 / np.sqrt(draws["a"].size)


@pytest.mark.slow
def test_a_block_whose_support_another_block_moves(assert_moments):
    model = jb.Model(a=dist.Gamma(3.0, 2.0), b=lambda a: dist.Uniform(0.0, a))
    draws = jb.sample(KEY, model.condition(), kernel=gibbs({"a": random_walk(), "b": random_walk()}), thin=3)
    assert_moments(draws["a"], 1.5, np.sqrt(3) / 2)
    assert_moments(draws["b"], 0.75, np.sqrt(1 - 0.75**2))


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (gibbs({"a": random_walk()}), "No block updates b, c"),
        (gibbs({("a", "b", "c", "d"): random_walk()}), "names 'd'"),
        (gibbs({"a": lambda a: dist.Normal(a), ("b", "c"): random_walk()}), "cannot depend on its own block"),
        (gibbs({"a": lambda b: dist.Normal(jnp.ones(2)), ("b", "c"): random_walk()}), r"a has shape \(2,\)"),
        (gibbs({"a": lambda b: b, ("b", "c"): random_walk()}), "must return a distribution"),
        (metropolis_hastings(lambda a: dist.Normal(a)), "exactly these names: a, b, c"),
        (metropolis_hastings(lambda key, a, b, c: dict(a=a, b=b, c=c)), "0.0 if it is symmetric"),
    ],
)
def test_ill_formed_kernels(kernel, message):
    with pytest.raises(ModelError, match=message):
        jb.sample(KEY, CHAIN, kernel=kernel)


@pytest.mark.slow
def test_lowers_for_cuda(lowers_for_cuda):
    model = jb.Model(
        z=dist.Bernoulli(0.5),
        a=dist.Gamma(2.0, 1.0),
        b=dist.Normal(),
        c=dist.Normal().expand([2]),
        k=dist.Bernoulli(0.5),
    )
    blocks = dict(
        z=jb.mcmc.enumeration(),
        k=jb.mcmc.matrix_metropolis(np.full((2, 2), 0.5)),
        a=lambda: dist.Gamma(2.0, 1.0),
        b=metropolis_hastings(lambda b: dist.Normal(b)),
        c=random_walk(),
    )
    lowers_for_cuda(
        lambda key: jb.sample(key, model.condition(), kernel=gibbs(blocks, order="random")), jax.random.PRNGKey(0)
    )
