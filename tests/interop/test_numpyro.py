import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, Predictive
from numpyro.infer.util import log_density
from scipy import stats

import jbayes as jb
from jbayes.errors import DataError
from jbayes.interop.numpyro import Kernel
from tests.sampling.test_sample import run_python

KEY = jax.random.key(0)
X = np.linspace(-1, 2, 9)
Y = np.array([-1.2, -0.1, 0.3, 0.2, 0.9, 0.6, 1.7, 1.1, 2.4])


def line(x, y=None):
    """The unrelated shape has no exact draw, so the plan adapts."""
    slope = numpyro.sample("slope", dist.Normal(0.0, 1.0))
    numpyro.sample("shape", dist.Weibull(2.0, 3.0))
    with numpyro.plate("row", len(x)):
        numpyro.sample("y", dist.Normal(numpyro.deterministic("mean", slope * x), 1.0), obs=y)


def slope_given(y):
    return X @ y / (1 + X @ X), (1 + X @ X) ** -0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        dict(num_chains=1, progress_bar=True),
        dict(num_chains=2, chain_method="sequential"),
        pytest.param(dict(num_chains=3, chain_method="vectorized", jit_model_args=True), marks=pytest.mark.quick),
    ],
    ids=str,
)
def test_the_kernel_stands_in_for_nuts(options, assert_moments, capsys):
    run = MCMC(Kernel(line), num_warmup=50, num_samples=2000, **{"progress_bar": False} | options)
    run.warmup(jax.random.PRNGKey(0), X, y=Y)
    # NumPyro lets a run go on from warm-up with other data.
    for key, y in zip(jax.random.split(jax.random.PRNGKey(1)), (Y, 3 - Y), strict=True):
        run.run(key, X, y=y, extra_fields=("potential_energy",))
        draws = run.get_samples(group_by_chain=True)
        assert_moments(draws["slope"], *slope_given(y))
    assert_moments(draws["shape"], *(lambda d: (d.mean(), d.std()))(stats.weibull_min(3, scale=2)))
    assert len(np.unique(draws["slope"][:, 0])) == options["num_chains"]
    first = {name: value[0, 0] for name, value in draws.items()}
    energy = -log_density(line, (X, y), {}, first)[0] - np.log(first["shape"])
    np.testing.assert_allclose(run.get_extra_fields()["potential_energy"][0], energy, rtol=1e-4)
    run.print_summary()
    assert "mean[0]" not in (printed := capsys.readouterr().out)
    assert "Number of divergences: 0" in printed
    assert Predictive(line, run.get_samples())(KEY, X)["y"].shape == (2000 * options["num_chains"], 9)
    assert az.from_numpyro(run).posterior["mean"].shape == (options["num_chains"], 2000, 9)


@pytest.mark.slow
def test_parallel_chains_with_a_discrete_variable():
    code = """
import jax, numpy as np, numpyro, numpyro.distributions as dist
from jbayes.interop.numpyro import Kernel
def model(y):
    z = numpyro.sample("z", dist.Bernoulli(0.3))
    numpyro.sample("y", dist.Normal(numpyro.sample("m", dist.Normal(2.0 * z, 1.0)), 1.0), obs=y)
run = numpyro.infer.MCMC(Kernel(model), num_warmup=10, num_samples=5000, num_chains=2, progress_bar=False)
run.run(jax.random.key(0), np.array(1.0))
assert run.chain_method == "parallel" and abs(run.get_samples()["z"].mean() - 0.3) < 0.03
"""
    run_python(code, XLA_FLAGS="--xla_force_host_platform_device_count=2", JAX_PLATFORMS="cpu")


def test_a_target_exports_a_numpyro_model():
    model = jb.Model(slope=dist.Normal(0.0, 1.0), y=lambda slope, x: dist.Normal(slope * x, 1.0))
    density = jb.from_log_density(lambda v, y: -jnp.sum((y - v["slope"] * X) ** 2) / 2, {"slope": 0.0}, data={"y": Y})
    expected = stats.norm.logpdf(0.4) + stats.norm.logpdf(Y, 0.4 * X).sum()
    for target, value in (
        (model.condition(x=X, y=Y), expected),
        (jb.from_numpyro(line, X, Y).condition(shape=1.5), expected + stats.weibull_min.logpdf(1.5, 3, scale=2)),
        (density, -np.sum((Y - 0.4 * X) ** 2) / 2),
    ):
        np.testing.assert_allclose(log_density(target.to_numpyro(), (), {}, {"slope": 0.4})[0], value, rtol=1e-5)
        if target is not density:
            found = Predictive(target.to_numpyro(), {"slope": np.full(500, 2.0)})(KEY, x=np.array([3.0, 5.0]), y=None)
            np.testing.assert_allclose(found["y"].mean(0), [6, 10], atol=0.2)


@pytest.mark.slow
def test_blackjax_runs_on_the_flat_density(assert_moments):
    import blackjax

    space = jb.Model(rate=dist.Gamma(2.0, 1.0), y=lambda rate: dist.Poisson(rate)).condition(y=[3, 5]).unconstrained
    nuts = blackjax.nuts(space.log_density, 0.3, jnp.ones(space.size))

    @jax.jit
    def chain(key):
        def step(state, key):
            state = nuts.step(key, state)[0]
            return state, state.position

        return jax.lax.scan(step, nuts.init(jnp.ones(space.size)), jax.random.split(key, 4000))[1]

    assert_moments(space.to_values(chain(KEY)[None])["rate"], 10 / 3, 10**0.5 / 3)


@pytest.mark.quick
def test_arviz_gets_names_statistics_and_pointwise_terms():
    target = jb.from_numpyro(line, X, Y)
    draws = jb.sample(KEY, target, num_chains=8, num_draws=500)
    coords = {"row": list("abcdefghi")}
    data = draws.to_arviz(coords=coords)
    for group, name in (("posterior", "mean"), ("posterior_predictive", "y"), ("log_likelihood", "y")):
        assert data[group][name].dims == ("chain", "draw", "row")
    assert data["observed_data"]["y"].sel(row="c") == Y[2]
    np.testing.assert_allclose(data["sample_stats"]["lp"], target.log_density(draws))
    assert "mean[c]" in az.summary(data).index
    precision = 1 + X @ X - X**2
    exact = stats.norm.logpdf(Y, X * (X @ Y - X * Y) / precision, np.sqrt(1 + X**2 / precision)).sum()
    loo = az.loo(data)
    assert (loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo) == pytest.approx(exact, abs=0.15)
    reverse = jb.sample(KEY, jb.from_numpyro(line, X[::-1].copy(), Y), num_chains=8, num_draws=500).to_arviz(
        coords=coords
    )
    assert az.compare({"reversed": reverse, "line": data}).index[0] == "line"
    az.plot_trace(data, var_names=["slope"])
    az.plot_rank(data, var_names=["slope"])
    with pytest.raises(DataError, match="no dimension"):
        draws.to_arviz(coords={"rows": range(9)}, pointwise=False)
