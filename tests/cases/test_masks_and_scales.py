"""Masks, scales and users' own distributions, against enumeration, quadrature and closed forms."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density
from scipy import integrate, special, stats

import jbayes as jb
from jbayes.errors import ModelError
from jbayes.models._evaluate import joint

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
GRID = np.linspace(-30, 30, 6001)


def log_integral(density):
    return np.log(integrate.trapezoid(density, GRID))


def assert_evidence(target, expected, method=None):
    found = jb.evidence.compute(KEY, target, method=method, tolerance=0.02 if method == "smc" else 0.005)
    assert found.reliable
    assert found.log_evidence == pytest.approx(expected, abs=4 * found.se + 1e-7)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("moves", [np.full((3, 3), 1 / 3), np.array([[0.5, 0.5], [0.0, 1.0]])])
def test_padded_sequences_of_a_hidden_markov_model(moves):
    def model(y, lengths):
        def step(state, row):
            with numpyro.plate("sequences", 2), handlers.mask(mask=row[0] < lengths):
                state = sample("z", dist.Categorical(jnp.asarray(moves)[state]))
                sample("y", dist.Normal(jnp.zeros(len(moves))[state], 1.0), obs=row[1])
            return state, None

        scan(step, jnp.zeros(2, int), (jnp.arange(6), y))

    y, lengths = RNG.normal(size=(6, 2)), np.array([6, 2])
    expected = stats.norm.logpdf(y[np.arange(6)[:, None] < lengths]).sum()
    assert assert_evidence(jb.from_numpyro(model, y, lengths), expected).method == "exact"


@pytest.mark.slow
def test_a_mask_on_each_branch_of_discrete_variables(assert_moments):
    def model():
        z = sample("z", dist.Bernoulli(0.5))
        with handlers.mask(mask=z == 1):
            sample("u", dist.Categorical(jnp.ones(6) / 6))
        with handlers.mask(mask=z == 0):
            sample("v", dist.Bernoulli(0.5))
        sample("y", dist.Normal(0.0, 1.0), obs=0.3)

    target = jb.from_numpyro(model)
    assert_moments(jb.sample(KEY, target)["z"], 0.5, 0.5)
    assert_evidence(target, stats.norm.logpdf(0.3))


@pytest.mark.slow
def test_a_mask_on_each_branch_of_a_real_number_and_a_count(assert_moments):
    model = jb.Model(
        z=dist.Bernoulli(0.5),
        u=lambda z: dist.Normal(20.0, 2.0).mask(z == 1),
        v=lambda z: dist.Poisson(23.0).mask(z == 0),
        y=lambda z, u, v: dist.Normal(z * u + (1 - z) * v, 3.0),
    )
    counts, target = np.arange(100), model.condition(y=21.0)
    one, zero = stats.norm.pdf(21, 20, np.sqrt(13)), stats.poisson.pmf(counts, 23) @ stats.norm.pdf(21, counts, 3)
    p = one / (one + zero)
    assert_moments(jb.sample(KEY, target)["z"], p, np.sqrt(p * (1 - p)))


@pytest.mark.slow
def test_a_masked_real_entry_is_flat_if_it_is_read_and_else_integrates_to_one():
    def model(y, real):
        def step(level, row):
            t, y, real = row
            with handlers.mask(mask=real):
                level = sample("x", dist.Normal(level, 1.0).mask(t > 0))
                sample("y", dist.Normal(level, 1.0), obs=y)
            return level, None

        scan(step, 0.0, (jnp.arange(4), y, real))

    # With a flat first level, only the difference of the two observations has a density.
    target = jb.from_numpyro(model, np.array([5.0, 6.0, np.nan, np.nan]), np.arange(4) < 2)
    assert assert_evidence(target, stats.norm.logpdf(1.0, 0, np.sqrt(3))).improper == ("x[4]",)


def test_mask_false_is_a_flat_prior_only_for_a_variable_that_is_used():
    off = dist.Normal(0.0, 1.0).mask(False)
    variables = jb.Model(used=off, spare=off, y=lambda used: dist.Normal(used, 1.0)).condition(y=0.0).variables
    assert (variables["used"].improper, variables["spare"].improper) == (True, False)


def test_a_count_with_a_flat_prior_stays_in_its_support():
    target = jb.Model(n=dist.Poisson(3.0).mask(False), y=lambda n: dist.Normal(n, 1.0)).condition(y=0.0)
    with jax.enable_x64(True):
        assert [bool(jnp.isfinite(joint(target, {"n": jnp.array(n)}))) for n in (-1, 0)] == [False, True]


@pytest.mark.slow
def test_each_data_set_of_a_batch_has_its_own_flat_entries():
    model = jb.Model(
        x=lambda kept: dist.Normal(jnp.zeros(2), 1.0).mask(kept), y=lambda x, seen: dist.Normal(x, 1.0).mask(seen)
    )
    seen = np.array([[True, False], [True, True]])
    batch = model.condition(kept=np.array([True, False]), seen=seen[0]).condition_each(
        y=np.full((2, 2), 4.0), seen=seen
    )
    x = jb.sample(KEY, batch)["x"][1]
    assert np.all(np.abs(x.mean((0, 1)) - [2.0, 4.0]) < 4 * jb.diagnostics.mcse_mean(x))


@pytest.mark.slow
@pytest.mark.parametrize("counts", [False, True])
def test_obs_mask_on_a_discrete_site(counts):
    def model(y, seen):
        b = sample("b", dist.Normal(0.0, 1.0))
        with numpyro.plate("rows", 12):
            sample("y", dist.Poisson(jnp.exp(b)) if counts else dist.Bernoulli(logits=b), obs=y, obs_mask=seen)

    p, rate = special.expit(GRID), np.exp(GRID)
    expected = log_integral(stats.norm.pdf(GRID) * (rate**7 * np.exp(-10 * rate) if counts else p**7 * (1 - p) ** 3))
    assert counts or expected == pytest.approx(-6.939, abs=5e-4)
    target = jb.from_numpyro(model, 1 * (np.arange(12) < 7), np.arange(12) < 10)
    assert assert_evidence(target, expected).integrated == ("y_unobserved",)


@pytest.mark.slow
def test_obs_mask_leaves_a_conjugate_model_exact_and_a_missing_count_that_is_used_latent():
    def model(x, seen, y=None):
        rate = sample("rate", dist.Gamma(2.0, 1.0))
        x = sample("x", dist.Poisson(rate).expand([2]), obs=x, obs_mask=seen)
        if y is not None:
            sample("y", dist.Normal(x, 1.0), obs=y)

    x, seen, counts = np.array([3, 0]), np.array([True, False]), np.arange(60)
    first = stats.nbinom.logpmf(3, 2, 1 / 2)
    assert assert_evidence(jb.from_numpyro(model, x, seen), first).method == "exact"
    second = stats.norm.logpdf(1.0) + np.log(stats.nbinom.pmf(counts, 5, 2 / 3) @ stats.norm.pdf(4.0, counts))
    assert_evidence(jb.from_numpyro(model, x, seen, np.array([4.0, 4.0])), first + second, "smc")


@pytest.mark.slow
@pytest.mark.parametrize("handler", ["scale", "obs_mask"])
def test_tempering_scores_a_site_in_a_scan_as_it_drew_it(handler):
    def scaled(_, y):
        with handlers.scale(scale=0.5):
            x = sample("x", dist.Normal(0.0, 1.0))
        return None, sample("y", dist.StudentT(4.0, x, 1.0), obs=y)

    def gappy(_, y):
        x = sample("x", dist.Normal(0.0, 1.0), obs=0.0, obs_mask=y < 0)
        return None, sample("y", dist.StudentT(4.0, x, 1.0), obs=y)

    y = np.array([0.3, -0.4, 1.2])
    step, power, seen = (scaled, 0.5, y) if handler == "scale" else (gappy, 1.0, y[y > 0])
    expected = sum(log_integral(stats.norm.pdf(GRID) ** power * stats.t.pdf(each - GRID, 4)) for each in seen)
    expected += 0 if handler == "scale" else stats.norm.logpdf(0) + stats.t.logpdf(-0.4, 4)
    assert handler != "scale" or expected == pytest.approx(-2.456, abs=5e-4)
    assert_evidence(jb.from_numpyro(lambda y: scan(step, None, y), y), expected, "smc")


@pytest.mark.slow
def test_tempering_reaches_the_states_that_only_a_mask_allows():
    model = jb.Model(
        z=lambda on: dist.Categorical(jnp.array([0.5, 0.5, 0.0])).mask(on),
        x=lambda z: dist.Normal(1.0 * z, 1.0),
        y=lambda x: dist.StudentT(4.0, x, 1.0),
    )
    each = np.exp([log_integral(stats.norm.pdf(GRID, z) * stats.t.pdf(2 - GRID, 4)) for z in range(3)])
    target = model.condition(on=np.array([True, False]), y=[2.0, 2.0])
    assert_evidence(target, np.log(each[:2].mean() * each.mean()), "smc")


class Mine(dist.Distribution):
    """N(loc, 1), with no word to JAX or NumPyro of what it holds."""

    support = dist.constraints.real

    def __init__(self, loc):
        self.loc = loc
        super().__init__(jnp.shape(loc))

    mean = property(lambda self: self.loc)

    def sample(self, key, sample_shape=()):
        return self.loc + jax.random.normal(key, self.shape(sample_shape))

    def log_prob(self, value):
        return jax.scipy.stats.norm.logpdf(value, self.loc)


class Closed(dist.Distribution):
    """A density that is only a function."""

    def __init__(self, log_prob, support=None):
        self.log_prob, self._support = log_prob, support
        super().__init__()


@pytest.mark.slow
@pytest.mark.parametrize("family", [Mine, lambda loc: Closed(Mine(loc).log_prob, dist.constraints.real)])
def test_a_users_distribution_shows_its_parents(family):
    model = jb.Model(z=dist.Bernoulli(0.5), x=lambda z: family(2.0 * z), y=lambda x: dist.StudentT(4.0, x, 1.0))
    expected = log_integral((stats.norm.pdf(GRID) + stats.norm.pdf(GRID, 2)) / 2 * stats.t.pdf(2 - GRID, 4))
    assert expected == pytest.approx(-1.700, abs=5e-4)
    assert_evidence(model.condition(y=2.0), expected, "smc")


@pytest.mark.slow
def test_a_users_distribution_as_a_constant_and_in_a_scan(assert_moments):
    def walk():
        scan(lambda x, _: (sample("x", Mine(x)), None), 0.0, None, length=3)

    x = np.array([0.5, 0.2, 1.0])
    assert jb.from_numpyro(walk).log_density({"x": x}) == pytest.approx(stats.norm.logpdf(np.diff(x, prepend=0)).sum())
    target = jb.Model(
        m=Mine(np.array(3.0)),
    ).condition()
    assert_moments(jb.sample(KEY, target)["m"], 3.0, 1.0)


def test_a_distribution_with_no_support_is_told_what_it_needs():
    def model():
        with numpyro.plate("rows", 2):
            sample("x", Closed(jnp.negative))

    for make in (lambda: jb.from_numpyro(model), jb.Model(x=lambda: Closed(jnp.negative)).condition):
        with pytest.raises(ModelError, match=r"Closed does not say.*support ="):
            make()


@pytest.mark.parametrize("family", [dist.Normal, dist.Laplace])
def test_a_reparametrisation_with_no_centering_given(family):
    def model():
        scale = sample("scale", dist.Exponential(1.0))
        with numpyro.plate("groups", 2), handlers.reparam(config={"u": LocScaleReparam()}):
            sample("y", dist.Normal(sample("u", family(1.0, scale)), 1.0), obs=np.array([0.1, 0.4]))

    values = {"scale": 1.5, "u_decentered": np.array([0.2, -0.3])}
    with jax.enable_x64(True):
        expected = float(jax.jit(lambda values: log_density(model, (), {}, values)[0])(values))
    assert jb.from_numpyro(model).log_density(values) == pytest.approx(expected, rel=1e-12)


@pytest.mark.slow
def test_masked_rows_are_no_observations_and_scales_are_left_out():
    def model(y, seen, table, filled):
        m = sample("m", dist.Normal(0.0, 1.0))
        with numpyro.plate("row", 20):
            with handlers.mask(mask=seen), handlers.scale(scale=0.5):
                sample("y", dist.Normal(m, 1.0), obs=y)
            sample("whole", dist.Normal(m, 1.0), obs=y)
            with numpyro.plate("column", 2), handlers.mask(mask=filled):
                sample("table", dist.Normal(m, 1.0), obs=table)

    y, seen, table, filled = RNG.normal(size=20), np.arange(20) % 2 == 0, *RNG.normal(size=(2, 2, 20))
    draws = jb.sample(KEY, jb.from_numpyro(model, y, seen, table, filled > 0))
    data, m = draws.to_arviz(), draws["m"][..., None]
    terms = data["log_likelihood"]
    np.testing.assert_allclose(terms["y"], stats.norm.logpdf(y[seen], m))
    np.testing.assert_allclose(terms["whole"], stats.norm.logpdf(y, m))
    np.testing.assert_allclose(terms["table"], stats.norm.logpdf(table[filled > 0], m))
    np.testing.assert_array_equal(data["observed_data"]["y"], np.where(seen, y, np.nan))
    loo = az.loo(data, var_name="y", pointwise=True)
    assert loo.n_data_points == 10
    assert np.isfinite(loo.pareto_k).all()


@pytest.mark.slow
def test_masked_rows_of_a_batch():
    model = jb.Model(m=dist.Normal(0.0, 1.0), y=lambda m, seen: dist.Normal(m, 1.0).mask(seen))
    seen = np.array([[True, True, False, False], [True, False, True, False]])
    draws = jb.sample(KEY, model.condition_each(y=RNG.normal(size=(2, 4)), seen=seen))
    np.testing.assert_array_equal(np.isfinite(draws.to_arviz()["log_likelihood"]["y"][0, 0]), seen[:, :3])
    assert draws.at(1).to_arviz()["log_likelihood"]["y"].shape[2:] == (2,)
