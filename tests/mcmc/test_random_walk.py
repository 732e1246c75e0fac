import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jbayes as jb
from jbayes.errors import ConvergenceWarning, DataError

KEY = jax.random.key(0)
GAUSSIAN = jb.Model(x=lambda mean, root: dist.MultivariateNormal(mean, scale_tril=root))


def walk(target, **options):
    return jb.sample(KEY, target, kernel=jb.mcmc.random_walk(), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mean", "sds", "correlation"),
    [
        (np.zeros(4), np.ones(4), 0.9999),
        (np.zeros(4), np.array([1e-6, 1e-2, 1e2, 1e6]), 0.5),
        (np.array([1e5, -1e3, 0, 5]), np.array([1, 1e-3, 1, 1e3]), 0.9),
    ],
    ids=["correlated", "scaled", "distant"],
)
def test_adapts_to_hard_gaussians(mean, sds, correlation, assert_moments):
    root = sds[:, None] * np.linalg.cholesky(correlation + (1 - correlation) * np.eye(4))
    draws = walk(GAUSSIAN.condition(mean=mean, root=root))
    assert_moments(np.linalg.solve(root, (draws["x"] - mean)[..., None])[..., 0], 0, 1)
    assert draws.acceptance_rate.mean() == pytest.approx(0.285, abs=0.05)
    # The best random walk in four dimensions yields about 0.075 effective draws for each step.
    assert jb.diagnostics.ess_bulk(draws["x"]).min() > 0.06 * draws["x"][..., 0].size * 4


@pytest.mark.slow
def test_one_chain_adapts_too(assert_moments):
    root = np.array([[100.0, 0.0], [0.99, 0.1]])
    target = GAUSSIAN.condition(mean=np.zeros(2), root=root)
    draws = walk(target, num_chains=1, num_warmup=5000, num_draws=20_000)
    assert_moments(draws["x"], 0, np.linalg.norm(root, axis=1))


@pytest.mark.slow
def test_many_dimensions_get_a_diagonal_proposal(assert_moments):
    sds = np.logspace(-2, 2, 120)
    draws = walk(jb.Model(x=lambda: dist.Normal(0.0, sds)).condition(), num_chains=128, num_warmup=5000, num_draws=300)
    assert_moments((draws["x"] / sds).reshape(128, 300, 12, 10).sum(-1), 0, np.sqrt(10))


@pytest.mark.quick
def test_constrained_variables_keep_their_priors(assert_moments):
    model = jb.Model(
        a=dist.Gamma(3.0, 2.0),
        b=lambda a: dist.Uniform(0.0, a),
        c=lambda: dist.Dirichlet(jnp.array([1.0, 2.0, 3.0])),
        d=lambda: dist.LKJCholesky(2, 2.0),
    )
    draws = walk(model.condition())
    shares = stats.dirichlet([1, 2, 3])
    assert_moments(draws["a"], 1.5, np.sqrt(3) / 2)
    assert_moments(draws["b"], 0.75, np.sqrt(1 - 0.75**2))
    assert_moments(draws["c"], shares.mean(), np.sqrt(shares.var()))
    assert_moments(draws["d"][..., 1, 0], 0, np.sqrt(1 / 5))


@pytest.mark.slow
@pytest.mark.parametrize("concentration", [20.0, 1e-6])
def test_an_angle_is_an_angle(concentration, assert_moments):
    draws = walk(jb.Model(t=dist.VonMises(np.pi, concentration)).condition())
    assert np.abs(draws["t"]).max() <= np.pi
    assert_moments(draws["t"] % (2 * np.pi), np.pi, stats.vonmises(concentration).std())
    if concentration > 1:
        row = draws.summary().loc["t"]
        assert (abs(row["mean"]), row["sd"]) == pytest.approx((np.pi, 0.224), abs=0.01)


def test_a_fixed_scale_has_the_known_acceptance_rate():
    """For a standard normal target and steps of sd s it is (2/π) arctan(2/s)."""
    draws = jb.sample(KEY, jb.Model(x=dist.Normal(0.0, 1.0)).condition(), kernel=jb.mcmc.random_walk(5.0, adapt=False))
    assert abs(draws.acceptance_rate.mean() - 2 / np.pi * np.arctan(2 / 5)) < 4 * stats.sem(draws.acceptance_rate)


@pytest.mark.slow
def test_tuning_is_frozen_after_warmup():
    kernel, target = jb.mcmc.random_walk(1e-3), jb.Model(x=dist.Normal(0.0, 1.0)).condition()
    with pytest.warns(ConvergenceWarning):
        steps = np.diff(jb.sample(KEY, target, kernel=kernel, num_chains=128, num_warmup=10, num_draws=500)["x"])
    assert steps[:, 250:].std() == pytest.approx(steps[:, :250].std(), rel=0.03)


def test_bad_proposals():
    for options in (dict(scale=0), dict(scale=1, covariance=np.eye(2)), dict(covariance=[[1, 2], [2, 1]])):
        with pytest.raises(DataError):
            jb.mcmc.random_walk(**options)
    with pytest.raises(DataError, match="3 coordinates, but x take 2"):
        jb.sample(KEY, GAUSSIAN.condition(mean=np.zeros(2), root=np.eye(2)), kernel=jb.mcmc.random_walk(np.ones(3)))
