import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jbayes as jb
from jbayes.errors import ConvergenceWarning, DataError, FitWarning, MemoryLimitError
from jbayes.mcmc import Schedule
from jbayes.sampling import Settings

KEY = jax.random.key(0)
RATES = jb.Model(rate=dist.Gamma(2.0, 1.0), wait=lambda rate: 1 / rate, y=lambda rate: dist.Poisson(rate))
COUNTS = np.random.default_rng(0).poisson(np.linspace(1, 9, 37)[:, None], (37, 12))
ROBUST = jb.Model(m=dist.Normal(0.0, 3.0), s=dist.LogNormal(0.0, 0.7), y=lambda m, s, x: dist.StudentT(4.0, m * x, s))


def assert_each(draws, mean, sd):
    """Each data set's mean and sd are right, and their errors over all data sets have no bias."""
    table = jb.diagnostics.summary({"x": draws}, batched=True)
    for column, expected in (("mean", mean), ("sd", sd)):
        z = (table[column] - np.ravel(expected)) / table[f"mcse_{column}"]
        assert np.all(np.abs(z) < 5), z
        assert abs(z.mean()) < 4.5 / len(z) ** 0.5


def gamma_posterior(rows):
    return stats.gamma(2 + np.array([np.sum(y) for y in rows]), scale=1 / (1 + np.array([len(y) for y in rows])))


def moments(grid, log_density):
    weights = np.exp(log_density - log_density.max())
    mean = np.average(grid, weights=weights)
    return mean, np.average((grid - mean) ** 2, weights=weights) ** 0.5


@pytest.mark.quick
def test_each_data_set_gets_its_posterior_and_new_data_compile_nothing(no_compilation):
    batch = RATES.condition_each(y=COUNTS)
    draws, exact = jb.sample(KEY, batch), gamma_posterior(COUNTS)
    assert draws["rate"].shape == (37, 4, 250)
    assert draws.converged.tolist() == [True] * 37
    assert_each(draws["rate"], exact.mean(), exact.std())
    np.testing.assert_allclose(draws["wait"], 1 / draws["rate"])
    np.testing.assert_allclose(draws.summary().xs("rate", level="component")["mean"], draws["rate"].mean((1, 2)))
    predicted = batch.predict(KEY, draws)["y"]
    assert predicted.shape == (37, 4, 250, 12)
    np.testing.assert_allclose(predicted.mean((1, 2, 3)), exact.mean(), rtol=0.07)
    np.testing.assert_array_equal(draws.at(5).target.observations["y"], COUNTS[5])
    assert draws.to_arviz().posterior["rate"].dims == ("chain", "draw", "data_set")
    with no_compilation():
        np.testing.assert_array_equal(jb.sample(KEY, RATES.condition_each(y=COUNTS))["rate"], draws["rate"])


@pytest.mark.slow
def test_a_bad_data_set_is_flagged_and_changes_no_other():
    spoilt = COUNTS.astype(float)
    clean = jb.sample(KEY, RATES.condition_each(y=spoilt))
    spoilt[0, 3], spoilt[20, 0], spoilt[36, 1] = np.nan, -1, 0.5
    with pytest.warns(FitWarning, match=r"3 of 37 data sets \(0, 20.*36\)"):
        draws = jb.sample(KEY, RATES.condition_each(y=spoilt))
    bad = np.isin(np.arange(37), [0, 20, 36])
    assert np.isnan(draws["rate"][bad]).all()
    np.testing.assert_array_equal(draws.converged, ~bad)
    np.testing.assert_array_equal(draws["rate"][~bad], clean["rate"][~bad])
    longer = draws.extend(50)
    np.testing.assert_array_equal(longer["rate"][:, :, :250], draws["rate"])
    np.testing.assert_array_equal(np.isnan(longer["rate"][:, :, 250:]).any((1, 2)), bad)


@pytest.fixture(scope="module")
def table():
    """A long table in no order, and each group's posterior on a grid."""
    rng = np.random.default_rng(1)
    groups = rng.permutation(np.repeat(list("abcdefghijkl"), np.arange(12) * 5 + 3))
    x = rng.normal(size=len(groups))
    y = x + rng.standard_t(4, len(groups))
    m, log_s = np.meshgrid(np.linspace(-14, 14, 1401), np.linspace(-3.5, 3.5, 71))
    logs = [
        stats.t.logpdf(y[rows], 4, m[..., None] * x[rows], np.exp(log_s)[..., None]).sum(-1)
        + stats.norm.logpdf(m, 0, 3)
        + stats.norm.logpdf(log_s, 0, 0.7)
        for rows in groups == np.unique(groups)[:, None]
    ]
    return ROBUST.condition_each(groups, x=x, y=y), *np.transpose([moments(m, log) for log in logs])


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [None, jb.mcmc.random_walk()], ids=["plan", "tuned for each"])
def test_a_long_table_is_padded_and_masked(table, kernel):
    batch, mean, sd = table
    draws = jb.sample(KEY, batch, kernel=kernel)
    assert draws.labels == tuple("abcdefghijkl")
    assert_each(draws["m"], mean, sd)
    terms = batch.log_likelihood(draws)["y"][:, 0, 0]
    assert np.isfinite(terms).sum(1).tolist() == list(range(3, 60, 5))
    assert batch.predict(KEY, draws, x=np.ones(2))["y"].shape == (12, 4, 250, 2)


@pytest.mark.slow
def test_crosscheck_takes_the_worst_members_and_a_sample(table):
    batch = table[0]
    draws = dict(jb.sample(KEY, batch, min_ess=3000))
    found = jb.crosscheck(KEY, batch, draws, num_worst=1, num_random=1)
    assert found.agrees
    assert len(found.table) == 4
    draws["m"][9] = np.repeat(draws["m"][9, :, ::3], 3, axis=1)[:, : draws["m"].shape[2]] + 0.15
    found = jb.crosscheck(KEY, batch, draws, num_worst=1, num_random=0)
    assert found.verdict == "disagrees"
    assert "data set 9 ('j')" in found.reasons[0]


@pytest.mark.slow
def test_proposals_about_a_mode_give_way_where_they_miss_mass():
    """Two Cauchy observations far apart give two modes, and one alone gives tails that the proposals lack."""
    model = jb.Model(m=dist.Normal(0.0, 8.0), y=lambda m, on: dist.Cauchy(m, 1.0).mask(on))
    y, on = np.array([[0.0, 0.0], [-3, 3], [-1, 5], [0, 0.3]] * 4), np.array([[True, False], *[[True, True]] * 3] * 4)
    grid = np.linspace(-50, 50, 20001)
    logs = stats.norm.logpdf(grid, 0, 8) + (stats.cauchy.logpdf(y[..., None], grid) * on[..., None]).sum(1)
    draws = jb.sample(KEY, model.condition_each(y=y, on=on), num_draws=2000)
    assert not draws._sequel.shortcut[:3].any()
    assert_each(draws["m"], *np.transpose([moments(grid, log) for log in logs]))


@pytest.mark.slow
def test_hmc_seldom_runs_a_data_set_again():
    """Twenty log rates, each with a posterior of its own on a grid."""
    model = jb.Model(u=dist.Normal(0.0, 1.0).expand([20]), y=lambda u: dist.Poisson(jnp.exp(u)))
    y, grid = np.random.default_rng(0).poisson(6.0, (32, 20)), np.linspace(-6, 5, 2001)
    draws = jb.sample(KEY, model.condition_each(y=y))
    assert draws.converged.all()
    assert np.mean(draws._sequel.factor > 1) < 0.5
    assert_each(draws["u"], *np.transpose([moments(grid, k * grid - np.exp(grid) - grid**2 / 2) for k in y.ravel()]))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [None, jb.mcmc.independence()], ids=["plan", "independence"])
def test_four_chains_do_not_lose_a_mode_that_one_has_found(kernel):
    """By symmetry the two modes have equal mass. All four starts lead to the same one in an eighth of the runs."""
    model = jb.Model(
        m=dist.StudentT(5.0, 0.0, 3.0).expand([2]), y=lambda m: dist.StudentT(30.0, m.at[0].set(m[0] ** 2), 1.0)
    )
    with pytest.warns(ConvergenceWarning, match="have not converged"):
        draws = jb.sample(KEY, model.condition_each(y=np.tile([9.0, 0.0], (128, 1))), kernel=kernel)
    lopsided = np.abs(np.mean(draws["m"][..., 0] > 0, (1, 2)) - 0.5) > 0.4
    assert np.sum(lopsided & draws.converged) == 0


@pytest.mark.slow
def test_the_host_holds_the_draws_only_once():
    model = jb.Model(m=dist.Normal(0.0, 1.0), p=dist.Gamma(2.0, 2.0), y=lambda m, p: dist.Normal(m, p**-0.5))
    batch = model.condition_each(y=np.random.default_rng(0).normal(size=(256, 10)))
    jb.sample(KEY, batch, num_draws=2000)
    tracemalloc.start()
    try:
        draws = jb.sample(KEY, batch, num_draws=2000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.3 * (draws["m"].nbytes + draws["p"].nbytes)


@pytest.mark.slow
def test_the_verdict_is_per_data_set():
    model = jb.Model(m=dist.Normal(0.0, 3.0), y=lambda m: dist.Normal(m**2, 0.2))
    batch, init = model.condition_each(y=[0.0, 16.0, 0.1]), {"m": np.array([-1.0, -0.5, 0.5, 1.0])}
    with pytest.warns(ConvergenceWarning, match=r"1 of 3 data sets \(1\) have not converged. Data set 1: "):
        draws = jb.sample(KEY, batch, init=init, kernel=jb.mcmc.mala())
    assert draws.converged.tolist() == [True, False, True]
    assert jb.diagnostics.check(draws).converged.tolist() == [True, False, True]


@pytest.mark.slow
def test_a_numpyro_model_with_a_latent_for_each_row():
    def model(y):
        z = numpyro.sample("z", dist.Normal(jnp.zeros(len(y)), 1.0))
        numpyro.sample("y", dist.Normal(z, 1.0), obs=y)

    rows = [np.array([1.0, 2.0]), np.array([3.0, -1.0, 0.0]), np.array([4.0, 4.0])]
    draws = jb.sample(KEY, jb.from_numpyro(model, rows[0]).condition_each(y=rows))
    np.testing.assert_allclose(draws["z"].mean((1, 2)), [[0.5, 1, np.nan], [1.5, -0.5, 0], [2, 2, np.nan]], atol=0.1)
    assert draws.at(2)["z"].shape == (4, 250, 2)
    assert draws.extend(10).converged.all()


@pytest.mark.slow
def test_a_budget_and_running_summaries_change_no_result():
    batch = RATES.condition_each(y=COUNTS)
    whole, tight = jb.sample(KEY, batch), jb.sample(KEY, batch, max_memory=2e5, keep="wait")
    np.testing.assert_allclose(np.median(tight["wait"] * whole["rate"], (1, 2)), 1, atol=0.03)
    rate = 1 / tight["wait"]
    table = tight.summary("rate")
    np.testing.assert_allclose(table[["mean", "sd"]].T, [rate.mean((1, 2)), rate.std((1, 2), ddof=1)], rtol=1e-10)
    assert 700 < table["ess_bulk"].median() < 1400
    with pytest.raises(KeyError, match="not kept"):
        tight["rate"]
    with pytest.raises(MemoryLimitError, match=r"One data set.*Raise max_memory"):
        jb.sample(KEY, batch, max_memory=1000)
    with pytest.raises(MemoryLimitError, match=r"37 data sets × 4 chains.*keep="):
        jb.sample(KEY, batch, num_draws=10**9)


@pytest.mark.slow
def test_a_batch_can_be_traced():
    def means(y):
        draws = jb.sample(KEY, RATES.condition_each(y=y))
        return draws["rate"].mean((1, 2)), draws.converged

    found, converged = jax.jit(means)(COUNTS[:5])
    np.testing.assert_allclose(found, gamma_posterior(COUNTS[:5]).mean(), rtol=0.04)
    assert converged.shape == (5,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(keep="rat"), "rate"),
        (dict(init={"rate": np.ones((37, 3, 2))}), "for each data set and chain"),
        (dict(max_memory="1GB"), "positive number"),
        (dict(checkpoint=True), "path of a folder"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(DataError, match=message):
        jb.sample(KEY, RATES.condition_each(y=COUNTS), **options)


def test_independent_draws_of_many_unknowns_seldom_fail_in_a_batchs_default_shape():
    target = jb.Model(x=dist.Normal(np.zeros(400), 1.0)).condition()
    chains, draws = Settings().shape(target, Schedule(), batched=True)

    def share_that_passes(count):
        arrays = {"x": np.random.default_rng(0).normal(size=(30, chains, count, 400))}
        return jb.diagnostics.check(arrays, batched=True).converged.mean()

    assert share_that_passes(250) < 0.7 < share_that_passes(draws)
