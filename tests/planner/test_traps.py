"""Pairs that look conjugate and are not. The oracle is a grid over densities written with SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jbayes as jb
from jbayes.planner import graph_of
from jbayes.planner._rules import derived
from jbayes.planner._updates.local_scales import LocalScales

KEY = jax.random.key(0)
Y, COUNTS, SEEN = np.array([0.9, 2.1, 1.4, 3.0]), np.array([1, 4, 2, 3]), np.array([True, False, True, False])
NORMAL, GAMMA = (dist.Normal(0.0, 1.0), stats.norm), (dist.Gamma(3.0, 2.0), stats.gamma(3, scale=0.5))
STEPS = np.array([0.0, 1.0, -1.0])

# The prior of t, the other variables, their data, and their log density for a column of values of t.
TRAPS = {
    "also an index": (
        NORMAL,
        dict(y=lambda t: dist.Normal(t + jnp.asarray(STEPS)[jnp.clip(t, 0, 2).astype(int)], 1.0)),
        dict(y=Y),
        lambda t: stats.norm.logpdf(Y, t + STEPS[np.clip(t, 0, 2).astype(int)]),
    ),
    "also in a branch": (
        NORMAL,
        dict(y=lambda t: dist.Normal(jnp.where(t > 1, 2 * t, t), 1.0)),
        dict(y=Y),
        lambda t: stats.norm.logpdf(Y, np.where(t > 1, 2 * t, t)),
    ),
    "also in the scale": (
        NORMAL,
        dict(y=lambda t: dist.Normal(t, jnp.exp(t / 2))),
        dict(y=Y),
        lambda t: stats.norm.logpdf(Y, t, np.exp(t / 2)),
    ),
    "a precision that is also in the mean": (
        GAMMA,
        dict(y=lambda t: dist.Normal(t, t**-0.5)),
        dict(y=Y),
        lambda t: stats.norm.logpdf(Y, t, t**-0.5),
    ),
    "a truncated child": (
        NORMAL,
        dict(y=lambda t: dist.TruncatedNormal(t, 1.0, low=0.8)),
        dict(y=Y),
        lambda t: stats.norm.logpdf(Y, t) - stats.norm.logsf(0.8, t),
    ),
    "a masked child": (
        GAMMA,
        dict(y=lambda t, seen: dist.Poisson(t).expand([4]).mask(seen)),
        dict(y=COUNTS, seen=SEEN),
        lambda t: stats.poisson.logpmf(COUNTS[SEEN], t),
    ),
    "a mask that follows the variable": (
        NORMAL,
        dict(y=lambda t: dist.Normal(t, 1.0).expand([4]).mask(t < jnp.asarray(Y))),
        dict(y=Y),
        lambda t: stats.norm.logpdf(Y, t) * (t < Y),
    ),
    "a second child of another family": (
        NORMAL,
        dict(y=lambda t: dist.Normal(t, 1.0), n=lambda t: dist.Poisson(jnp.exp(t))),
        dict(y=Y, n=COUNTS),
        lambda t: stats.norm.logpdf(Y, t) + stats.poisson.logpmf(COUNTS, np.exp(t)),
    ),
    "a factor": (
        GAMMA,
        dict(y=lambda t: dist.Poisson(t), extra=lambda t: dist.Unit(-(t**2))),
        dict(y=COUNTS),
        lambda t: np.c_[stats.poisson.logpmf(COUNTS, t), -(t**2)],
    ),
    "a rate with a background": (
        GAMMA,
        dict(y=lambda t: dist.Poisson(t + 1)),
        dict(y=COUNTS),
        lambda t: stats.poisson.logpmf(COUNTS, t + 1),
    ),
}


def moments(prior, log_likelihood):
    grid = np.linspace(*prior.ppf([1e-9, 1 - 1e-9]), 200_001)
    weights = np.exp(prior.logpdf(grid) + log_likelihood(grid[:, None]).sum(1))
    mean = np.average(grid, weights=weights)
    return mean, np.sqrt(np.average((grid - mean) ** 2, weights=weights))


def proved(target):
    """The plan, which may not owe its caution to the numerical guard."""
    plan = jb.plan(target)
    assert "numerical check" not in repr(plan)
    return plan


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAPS)
def test_the_posterior_is_right(name, assert_moments):
    (prior, law), variables, data, log_likelihood = TRAPS[name]
    target = jb.Model(t=prior, **variables).condition(**data)
    assert_moments(jb.sample(KEY, target, kernel=proved(target))["t"], *moments(law, log_likelihood))


@pytest.mark.slow
def test_only_a_slice_is_used(assert_moments):
    model = jb.Model(t=GAMMA[0].expand([3]), y=lambda t: dist.Normal(0.0, t[1:] ** -0.5))
    target = model.condition(y=[0.5, 3.0])
    shape, rate = np.array([3, 3.5, 3.5]), 2 + np.array([0, 0.25, 9]) / 2
    assert_moments(jb.sample(KEY, target, kernel=proved(target))["t"], shape / rate, np.sqrt(shape) / rate)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior", "child", "neutral", "log_likelihood"),
    [
        (NORMAL, lambda t, c: dist.Normal(t + c * t**3, 1.0), 0.0, lambda t: stats.norm.logpdf(COUNTS, t + t**3 / 2)),
        (GAMMA, lambda t, c: dist.Poisson(t**c), 1.0, lambda t: stats.poisson.logpmf(COUNTS, t**0.5)),
    ],
    ids=["0", "1"],
)
def test_a_plan_made_at_a_neutral_coefficient_holds_at_another(prior, child, neutral, log_likelihood, assert_moments):
    model = jb.Model(t=prior[0], y=child)
    plan = proved(model.condition(y=COUNTS, c=neutral))
    draws = jb.sample(KEY, model.condition(y=COUNTS, c=0.5), kernel=plan)
    assert_moments(draws["t"], *moments(prior[1], log_likelihood))


MIXED = np.cos(np.outer(np.arange(12), np.arange(1, 10)))
NOT_LOCAL = {
    "also a neighbour's": lambda s, z: dist.Normal(MIXED @ (z * jnp.tanh(s + jnp.roll(s, 1))), 1.0),
    "in another order": lambda s, z: dist.Normal(MIXED @ (z * jnp.tanh(s[::-1])), 1.0),
    "normalised": lambda s, z: dist.Normal(MIXED @ (z * s / s.sum()), 1.0),
    "also an offset": lambda s, z: dist.Normal(MIXED @ (z * jnp.tanh(s) + s), 1.0),
    "also in the noise": lambda s, z: dist.Normal(MIXED @ (z * jnp.tanh(s)), 1 + s[0]),
    "beside the bare weights": lambda s, z: dist.Normal(MIXED @ (z * jnp.tanh(s)) + z[0], 1.0),
}


@pytest.mark.parametrize("name", [None, *NOT_LOCAL])
def test_scales_that_do_more_than_scale_their_own_weights_do_not_move_side_by_side(name):
    """The guard is left out. It sums over entries, and so would pass some of these."""
    y = NOT_LOCAL.get(name, lambda s, z: dist.Normal(MIXED @ (z * jnp.tanh(s)), 1.0))
    target = jb.Model(s=dist.HalfNormal(np.ones(9)), z=dist.Normal().expand([9]), y=y).condition(y=np.ones(12))
    graph = graph_of(target)
    assert any(isinstance(block.kernel, LocalScales) for block in derived(graph, graph.latent).blocks) == (name is None)
