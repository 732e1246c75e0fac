"""Random small models, conjugate and nearly so: every derived conditional must equal the joint density."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import jbayes as jb
from jbayes.models._starts import dispersed_starts
from jbayes.planner._analysis.graph import graph_of
from jbayes.planner._rules import derived
from jbayes.planner._updates.base import summarized
from jbayes.planner._updates.guard import _discrepancies

ROWS, GROUPS = 12, 9
POSITIVE = [
    dist.Gamma(2.0, 1.5),
    dist.InverseGamma(3.0, 2.0),
    dist.HalfCauchy(1.0),
    dist.HalfNormal(1.0),
    dist.Exponential(1.0),
    dist.LogNormal(0.0, 0.5),
    dist.Uniform(0.2, 3.0),
]
FAMILIES = [dist.Normal, dist.Normal, dist.Laplace, dist.Cauchy, lambda loc, scale: dist.StudentT(4.0, loc, scale)]
# Each list starts with what fits, and goes on to near misses.
MEANS = [
    lambda v: v["X"] @ v["w"],
    lambda v: (v["X"] * v["w"]).sum(-1) / 2 - v["b"],
    lambda v: v["u"][v["g"]] + v["b"],
    lambda v: (v["t"] * v["u"])[v["g"]] * v["x"],
    lambda v: v["w"][::-1][v["g"] % 3] + jnp.tile(v["w"], 4),
    lambda v: jnp.where(v["x"] > 0, v["b"], v["w"][0]),
    lambda v: jnp.cumsum(v["u"])[v["g"]],
    lambda v: v["u"].reshape(3, 3).T.ravel()[v["g"]] - v["u"][0],
    lambda v: v["w"][v["z"]],
    lambda v: v["b"] * v["w"][1] * v["x"],
    lambda v: v["x"] / (1 + v["b"] ** 2),
    lambda v: jnp.maximum(v["u"], 0)[v["g"]],
    lambda v: v["s"] * v["x"] + v["u"][v["g"]] * v["r"][v["g"]],
]
SCALES = [
    lambda v: v["s"],
    lambda v: v["s"] ** -0.5,
    lambda v: jnp.sqrt(v["s"] * (1 + v["x"] ** 2)),
    lambda v: 1 / jnp.sqrt(v["r"])[v["g"]],
    lambda v: v["s"] * v["r"][v["g"]],
    lambda v: jnp.exp(v["b"] / 2),
    lambda v: jnp.where(v["x"] > 0, v["s"], v["t"]),
    lambda v: jnp.where(v["x"] > 0, v["s"], v["s"] ** 2),
    lambda v: v["r"][v["z"]] / v["r"][0],
    lambda v: jnp.hypot(v["s"], v["x"]),
]
PRIOR_SCALES = [lambda v: 1.5, lambda v: v["t"], lambda v: v["t"] ** -0.5, lambda v: v["t"] * v["s"]]
CHANCES = [lambda v: v["p"], lambda v: 1 - v["p"], lambda v: v["p"] / 2, lambda v: v["p"] ** (1 + v["x"] ** 2)]


def of_all(function, *names):
    """A variable that takes these names, and passes them on as one dict."""

    def variable(**values):
        return function(values)

    variable.__signature__ = inspect.Signature([inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY) for n in names])
    return variable


def random_model(rng):
    def pick(options):
        return options[rng.integers(len(options))]

    def effects(size):
        family, scale, centred = pick(FAMILIES), pick(PRIOR_SCALES), rng.integers(2)
        return of_all(lambda v: family(v["b"] if centred else 0.0, scale(v)).expand([size]), "b", "s", "t")

    means, scale, family, masked = [pick(MEANS), pick(MEANS)], pick(SCALES), pick(FAMILIES), rng.random() < 0.3
    rate, chance, names = pick(SCALES), pick(CHANCES), (*"bstrwuzpXxg", "seen")

    def response(v):
        found = family(means[0](v) + means[1](v), scale(v)).expand([ROWS])
        return found.mask(v["seen"]) if masked else found

    second = pick(
        [
            lambda v: dist.Poisson(rate(v)),
            lambda v: dist.Binomial(3, chance(v)),
            lambda v: dist.Gamma(2.0, rate(v)),
            lambda v: dist.Bernoulli(chance(v)),
        ]
    )
    return jb.Model(
        b=pick(FAMILIES)(0.3, 1.0),
        s=pick(POSITIVE),
        t=pick(POSITIVE),
        r=pick(POSITIVE).expand([GROUPS]),
        p=pick([dist.Beta(2.0, 3.0), dist.Uniform(0.0, 1.0), dist.Uniform(0.1, 0.9)]),
        z=dist.Categorical(np.array([0.2, 0.3, 0.5])).expand([ROWS]),
        w=effects(3),
        u=effects(GROUPS),
        y=of_all(response, *names),
        other=of_all(lambda v: second(v).expand([ROWS]), *names),
    )


def random_data(rng):
    X, g = rng.normal(size=(ROWS, 3)), rng.integers(GROUPS, size=ROWS)
    return dict(X=X, x=rng.normal(size=ROWS), g=g, seen=rng.random(ROWS) < 0.6, y=rng.normal(size=ROWS))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_derived_conditionals_equal_the_joint_density_on_other_data(seed):
    rng = np.random.default_rng(seed)
    model = random_model(rng)
    first, second = (model.condition(**random_data(rng), other=np.ones(ROWS)) for _ in range(2))
    with jax.enable_x64():
        graph = graph_of(first)
        blocks = derived(graph, tuple(graph.latent)).blocks
        points, finite = dispersed_starts(jax.random.key(seed), second, 6)
        updates = list(summarized([block.kernel for block in blocks], second))
        errors = np.asarray(_discrepancies(updates, second, points))
    assert np.all(finite)
    assert len({name for block in blocks for name in block.names}) >= 3
    assert [(block.names, block.update) for block, error in zip(blocks, errors, strict=True) if error > 1e-9] == []
