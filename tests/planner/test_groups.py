"""Groups that move side by side: what is proved, that a sweep is exact, and the draws that come of it."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jbayes as jb
from jbayes.planner import graph_of
from jbayes.planner._groups.kernel import SideBySide
from jbayes.planner._groups.structure import groups_of
from tests.planner.geweke import geweke

pytestmark = pytest.mark.slow
KEY, COUNT = jax.random.key(0), 60
RNG = np.random.default_rng(0)
GROUP, TIME = RNG.permutation(np.arange(4 * COUNT) % COUNT), RNG.uniform(0, 3, 4 * COUNT)


def printed(target):
    return " ".join(repr(jb.plan(target)).split())


def curves(effects):
    def model(g, t, y):
        sd = numpyro.sample("sd", dist.HalfNormal(jnp.ones(2)))
        height, rate = effects(numpyro.sample("mean", dist.Normal(jnp.zeros(2))), sd, g)
        numpyro.sample("y", dist.Normal(height * jnp.exp(-rate * t), 0.1), obs=y)

    return jb.from_numpyro(model, GROUP, TIME, np.exp(-TIME))


def vectors(mean, sd, g):
    with numpyro.plate("subjects", COUNT):
        return [numpyro.sample(name, dist.LogNormal(mean[k], sd[k]))[g] for k, name in enumerate(["height", "rate"])]


def columns(mean, sd, g):
    lower = sd[:, None] * numpyro.sample("lower", dist.LKJCholesky(2))
    b = numpyro.sample("b", dist.MultivariateNormal(mean, scale_tril=lower).expand([COUNT]))
    return b[g, 0], jnp.exp(b[g, 1])


def rows_as_one_event(mean, sd, g):
    z = numpyro.sample("z", dist.Normal().expand([2, COUNT]).to_event(2))
    return jnp.exp(mean[:, None] + sd[:, None] * z)[:, g]


def with_a_gap_between(mean, sd, g):
    rate = numpyro.sample("rate", dist.Beta(jnp.exp(mean[1]), sd[1]).expand([COUNT]))
    height = numpyro.sample("height", dist.Gamma(1 + rate, sd[0]))
    return height[GROUP], rate[GROUP]


@pytest.mark.parametrize("effects", [vectors, columns, rows_as_one_event, with_a_gap_between])
def test_each_group_has_its_own_part_of_the_density(effects, monkeypatch):
    """A change to one group changes its part by as much as the whole density, and leaves the other parts alone."""
    target, rng = curves(effects), np.random.default_rng(1)
    monkeypatch.setattr("jbayes.planner._groups.shortcut._FEWEST_IN_ONE_TARGET", COUNT)
    assert f"moves the {COUNT} groups" in printed(target)
    with jax.enable_x64():
        kernel = SideBySide(groups_of(graph_of(target)))

        @jax.jit
        def parts(theta, position):
            own = kernel.prepare(target)
            state = own.init(target, target.unconstrained.to_values(jnp.zeros(target.unconstrained.size)))
            values = own.values(target, state._replace(theta=theta, position=position))
            whole = target.unconstrained.log_density(target.unconstrained.to_vector(values))
            return whole, *own.log_density(target.data, theta, position)

        theta, position = rng.normal(0, 0.3, target.unconstrained.size - 2 * COUNT), rng.normal(0, 0.3, (2, COUNT))
        changed = np.arange(COUNT) == 17
        before, after = (jax.device_get(parts(theta, x)) for x in (position, position + 0.4 * changed))
    np.testing.assert_allclose([before[1], after[1]], [before[0], after[0]], rtol=1e-10)
    np.testing.assert_allclose(after[2] - before[2], changed * (after[0] - before[0]), atol=1e-8)


def trap(change):
    def effects(mean, sd, g):
        height, rate = (numpyro.sample(n, dist.LogNormal(mean[k], sd[k]).expand([COUNT])) for k, n in enumerate("ab"))
        return change(height, rate, g)

    return effects


def shared_penalty(height, rate, g):
    numpyro.factor("penalty", -(height.sum() ** 2))
    return height[g], rate[g]


TRAPS = {
    "another index": lambda height, rate, g: (height[g], rate[g[::-1]]),
    "a neighbour": lambda height, rate, g: (height[g], jnp.roll(rate, 1)[g]),
    "shares of a sum": lambda height, rate, g: ((height / height.sum())[g], rate[g]),
    "a running sum": lambda height, rate, g: (jnp.cumsum(height)[g], rate[g]),
    "a reference group": lambda height, rate, g: (height[g] / height[0], rate[g]),
    "columns by two indices": lambda height, rate, g: ((b := jnp.stack([height, rate], 1))[g, 0], b[g // 2, 1]),
    "a penalty on a sum": shared_penalty,
}


@pytest.mark.parametrize("change", TRAPS.values(), ids=TRAPS)
def test_groups_that_depend_on_each_other_are_refused_with_a_reason(change):
    text = printed(curves(trap(change)))
    assert "first moves" not in text
    assert "cannot move side by side as 60 groups: an entry of" in text


def test_a_funnel_within_each_group_is_left_to_non_centring():
    target = jb.Model(
        overall=dist.HalfNormal(),
        local=dist.HalfCauchy().expand([COUNT]),
        effect=lambda overall, local: dist.Normal(0.0, overall * local),
        y=lambda effect: dist.Poisson(jnp.exp(effect)),
    ).condition(y=np.arange(COUNT) % 4)
    assert "60 groups: effect has a latent scale of its own" in printed(target)


def test_the_joint_distribution_is_kept_whatever_the_map():
    g = np.array([0, 2, 1, 2])
    prior = jb.Model(
        mean=dist.Normal(0.0, 0.7),
        sd=dist.LogNormal(-0.5, 0.4),
        height=lambda mean, sd: dist.Normal(mean, sd).expand([3]),
        rate=dist.Gamma(3.0, 3.0).expand([3]),
        y=lambda height, rate: dist.Normal(height[g] * jnp.exp(-rate[g]), 0.3),
    ).condition()

    def retune(tuning):
        rng, old = np.random.default_rng(2), tuning.transport
        root, spread = (np.broadcast_to(m, (3, 2, 2)) for m in ([[0.5, 0], [0.2, 0.6]], [[1.3, 0], [-0.4, 0.8]]))
        matrices = (np.moveaxis(m, 0, -1) for m in (root, np.linalg.inv(root), spread, np.linalg.inv(spread)))
        slopes = (rng.normal(0, 0.5, x.shape) for x in (old.shift, old.stretch))
        return tuning._replace(
            transport=type(old)(np.zeros(2), np.full(2, 2.0), np.zeros((2, 3)), *slopes, *matrices),
            log_step_size=jnp.full(2, -0.7),
            log_group_step_sizes=jnp.full((3, 2), -0.1),
        )

    with jax.enable_x64():
        p, moved = geweke(prior, ["y"], lambda target: SideBySide(groups_of(graph_of(target))), retune)
    assert p > 1e-3
    assert moved > 0.5


SPELLINGS = {
    "centred": dict(
        rate=lambda mean, sd: dist.LogNormal(mean, sd).expand([COUNT]),
        y=lambda rate, g, t: dist.Normal(jnp.exp(-rate[g] * t), 0.1),
    ),
    "non-centred": dict(
        z=dist.LogNormal().expand([COUNT]),
        y=lambda mean, sd, z, g, t: dist.Normal(jnp.exp(-(jnp.exp(mean) * z**sd)[g] * t), 0.1),
    ),
}


def decays(seed, g):
    rng = np.random.default_rng(seed)
    return rng.normal(np.exp(-rng.lognormal(-0.3, 0.7, COUNT)[g] * TIME), 0.1)


def by_quadrature(g, y):
    """The mean and sd of each hyperparameter, with every group's log rate integrated out."""
    u, means, sds = np.linspace(-8, 8, 800), np.linspace(-1.2, 0.6, 60), np.linspace(0.25, 1.5, 60)
    rows = stats.norm.logpdf(y[:, None], np.exp(-np.exp(u) * TIME[:, None]), 0.1)
    likelihoods = np.exp([rows[g == group].sum(0) for group in range(COUNT)])
    logs = np.log(stats.norm.pdf(u, means[:, None, None], sds[:, None]) @ likelihoods.T).sum(-1)
    weights = special.softmax(logs - means[:, None] ** 2 / 2 - sds**2 / 2)
    margins = {"mean": (means, weights.sum(1)), "sd": (sds, weights.sum(0))}
    return {name: (w @ x, np.sqrt(w @ x**2 - (w @ x) ** 2)) for name, (x, w) in margins.items()}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(("fewest", "first"), [(COUNT, "moves the 60 groups"), (None, "first tries HMC alone")])
def test_decay_curves_match_quadrature(spelling, fewest, first, assert_moments, monkeypatch):
    if fewest:
        monkeypatch.setattr("jbayes.planner._groups.shortcut._FEWEST_IN_ONE_TARGET", fewest)
    y = decays(3, GROUP)
    target = jb.Model(mean=dist.Normal(), sd=dist.HalfNormal(), **SPELLINGS[spelling]).condition(g=GROUP, t=TIME, y=y)
    draws = jb.sample(KEY, target)
    assert first in printed(target)
    assert draws._sequel.shortcut
    for name, expected in by_quadrature(GROUP, y).items():
        assert_moments(draws[name], *expected)


@pytest.mark.parametrize(("count", "rows"), [(200, 800), (COUNT, 6000)])
def test_many_groups_or_many_rows_move_side_by_side_by_default(count, rows):
    effects = {"rate": lambda mean, sd: dist.LogNormal(mean, sd).expand([count])}
    model = jb.Model(mean=dist.Normal(), sd=dist.HalfNormal(), **SPELLINGS["centred"] | effects)
    target = model.condition(g=np.arange(rows) % count, t=np.ones(rows), y=np.full(rows, 0.5))
    assert f"moves the {count} groups" in printed(target)


def test_a_batch_whose_data_sets_have_their_own_groups(assert_moments):
    groups = np.stack([GROUP, GROUP[::-1]])
    y = np.stack([decays(seed, g) for seed, g in enumerate(groups)])
    model = jb.Model(mean=dist.Normal(), sd=dist.HalfNormal(), **SPELLINGS["centred"])
    batch = model.condition(t=TIME).condition_each(g=groups, y=y)
    assert "Each data set first moves the 60 groups" in printed(batch)
    draws = jb.sample(KEY, batch, num_draws=1000)
    assert draws._sequel.shortcut.all()
    for k in range(2):
        for name, expected in by_quadrature(groups[k], y[k]).items():
            assert_moments(draws[name][k], *expected)


def test_a_step_and_its_tuning_lower_for_cuda(monkeypatch):
    monkeypatch.setattr("jbayes._backend.compiling.on_cpu", lambda: False)
    target = curves(columns)

    def step(kernel, target, vector):
        state = kernel.init(target, target.unconstrained.to_values(vector))
        tuning = kernel.adaptation.init(target, state, 1)
        state, info = kernel.step(KEY, target, state, tuning)
        tuning, sums = kernel.adaptation.update(tuning, jax.tree.map(lambda x: x[..., None], state), info, 0.5)
        return state, kernel.adaptation.retune(tuning, sums, False)

    with jax.enable_x64():
        traced = jax.jit(step).trace(SideBySide(groups_of(graph_of(target))), target, np.zeros(2 * COUNT + 5))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.while" in text
    assert "callback" not in text
    assert "lapack" not in text
