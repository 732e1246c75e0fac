import os
import subprocess
import sys

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jbayes as jb
from jbayes.errors import ConvergenceWarning, DataError, InitializationError, MemoryLimitError, ModelError

KEY = jax.random.key(0)
MODEL = jb.Model(mu=dist.Normal(0.0, 1.0), twice=lambda mu: 2 * mu, y=lambda mu: dist.Normal(mu, 1.0))
TARGET = MODEL.condition(y=[1.0, 2.0, 3.0])
GAMMA = jb.from_log_density(lambda v: 2 * jnp.log(v["x"]) - v["x"], {"x": 1.0})
unconverged = pytest.mark.filterwarnings("ignore::jbayes.errors.ConvergenceWarning")


@pytest.mark.quick
def test_defaults(assert_moments):
    draws = jb.sample(KEY, TARGET)
    assert (type(draws["mu"]), draws["mu"].dtype, draws.converged) == (np.ndarray, np.float64, True)
    assert_moments(draws["mu"], 1.5, 0.5)
    np.testing.assert_array_equal(draws["twice"], 2 * draws["mu"])
    assert list(draws.summary().index) == list(draws) == ["mu", "twice"]
    assert TARGET.predict(KEY, draws)["y"].shape == (16, 250, 3)
    data = draws.to_arviz()
    assert float(arviz.ess(data)["mu"]) == pytest.approx(draws.summary().loc["mu", "ess_bulk"])
    np.testing.assert_array_equal(data["observed_data"]["y"], [1, 2, 3])
    with pytest.raises(KeyError, match="Did you mean 'mu'"):
        draws["mus"]


@pytest.mark.slow
@pytest.mark.parametrize(("chains", "count"), [(1, 20_000), (3, 5000), (1001, 20), (100_000, 1)])
def test_any_number_of_chains(chains, count, assert_moments):
    draws = jb.sample(KEY, TARGET, num_chains=chains, num_draws=count, num_warmup=200)
    assert draws["mu"].shape == (chains, count)
    assert len(np.unique(draws["mu"][:, -1])) == chains
    assert_moments(draws["mu"], 1.5, 0.5)


def test_the_key_decides_the_draws_and_thinning_only_drops_some():
    every = jb.sample(KEY, TARGET, num_draws=750)["mu"]
    np.testing.assert_array_equal(jb.sample(KEY, TARGET, thin=3)["mu"], every[:, 2::3])
    assert not np.isin(jb.sample(jax.random.key(1), TARGET)["mu"], every).any()


def test_new_data_and_lengths_compile_nothing(no_compilation):
    jb.sample(KEY, TARGET, kernel=jb.mcmc.random_walk(1.0))
    with no_compilation():
        jb.sample(KEY, MODEL.condition(y=[0.0, 5.0, 1.0]), kernel=jb.mcmc.random_walk(2.0), num_warmup=700, thin=2)


@pytest.mark.quick
def test_under_jit_and_vmap(assert_moments):
    draws = jax.jit(jax.vmap(lambda y: jb.sample(KEY, MODEL.condition(y=y))))(jnp.array([[1.0, 2, 3], [0, 0, -4]]))
    assert draws.converged.all()
    assert_moments(np.moveaxis(draws["mu"], 0, -1), [1.5, -1], 0.5)


@pytest.mark.slow
def test_float32(assert_moments):
    draws = jb.sample(KEY, TARGET, dtype=np.float32)
    assert draws["mu"].dtype == np.float32
    assert_moments(draws["mu"], 1.5, 0.5)


@pytest.mark.slow
@unconverged
def test_init_is_used_as_it_is():
    options = dict(kernel=jb.mcmc.random_walk(1e-9, adapt=False), num_warmup=0, num_draws=1)
    np.testing.assert_allclose(jb.sample(KEY, TARGET, init={"mu": [1, 5, 9]}, **options)["mu"], [[1], [5], [9]])
    np.testing.assert_allclose(jb.sample(KEY, TARGET, init={"mu": 4}, num_chains=3, **options)["mu"], 4)
    starts = jb.sample(KEY, TARGET, **options)["mu"].reshape(16, 8)
    assert starts.std(1).max() < 1e-8
    assert starts.std() > 0.5


@pytest.mark.slow
def test_nan_proposals_are_rejected_and_counted(assert_moments):
    draws = jb.sample(KEY, GAMMA, init={"x": 1.0})
    assert_moments(draws["x"], 3, np.sqrt(3))
    assert draws.num_undefined.min() > 0


@pytest.mark.slow
def test_starts_without_a_finite_density():
    with pytest.raises(InitializationError, match=r"chain 1 .* is nan at x = -0\.1.*init"):
        jb.sample(KEY, GAMMA, init={"x": [1.0, -0.1]})
    with pytest.raises(InitializationError, match="p is on the edge"):
        jb.sample(KEY, jb.Model(p=dist.Uniform(0.0, 1.0)).condition(), init={"p": 0.0})
    model = jb.Model(mu=dist.Normal(0.0, 1.0), y=lambda mu, noise: dist.Normal(mu, noise))
    with pytest.raises(InitializationError, match="log density of y is nan"):
        jb.sample(KEY, model.condition(noise=-1.0, y=0.0))


@pytest.mark.slow
def test_starts_are_found_where_the_data_push_a_support(assert_moments):
    model = jb.Model(top=jb.flat(support=dist.constraints.positive), y=lambda top: dist.Uniform(0.0, top))
    draws = jb.sample(KEY, model.condition(y=np.linspace(1, 500, 20)), thin=3, min_ess=5000)
    law = stats.pareto(19, scale=500)
    assert_moments(draws["top"], law.mean(), law.std())


@pytest.mark.slow
def test_slow_chains_warn_and_say_why():
    with pytest.warns(ConvergenceWarning, match="R-hat.*mu|mu.*R-hat"):
        draws = jb.sample(KEY, TARGET, kernel=jb.mcmc.random_walk(1e-4, adapt=False), num_chains=2048, num_draws=20)
    assert not draws.converged


@pytest.mark.slow
def test_separate_modes_are_not_averaged_in_silence():
    def two_modes(values):
        return jnp.logaddexp(-50 * jnp.sum((values["x"] - 1) ** 2), -50 * jnp.sum((values["x"] + 1) ** 2) + 2)

    with pytest.warns(ConvergenceWarning):
        jb.sample(KEY, jb.from_log_density(two_modes, {"x": np.zeros(6)}), num_chains=1024, num_draws=200)


def test_draws_that_cannot_fit_are_refused(monkeypatch):
    monkeypatch.setattr("jbayes._core.memory.memory_limit", lambda: 12e9)
    with pytest.raises(MemoryLimitError, match=r"32\.8 GB.*thin"):
        jb.sample(KEY, jb.Model(x=dist.Normal().expand([100])).condition(), num_chains=4096, num_draws=10_000)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (dict(target=MODEL), ModelError, "model.condition"),
        (dict(target=TARGET.condition(mu=0.0)), ModelError, "no latent"),
        (dict(key=0), DataError, "jax.random.key"),
        (dict(kernel=jb.mcmc.random_walk), ModelError, "kernel must be"),
        (dict(num_chains=0), DataError, "num_chains must be at least 1"),
        (dict(num_draws=1e3), DataError, "num_draws must be an integer"),
        (dict(init={"mu": np.ones(3)}, num_chains=4), DataError, r"mu the shape \(3,\)"),
        (dict(init={"mu": np.nan}), DataError, "mu.* is nan"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jb.sample(**{"key": KEY, "target": TARGET, **arguments})


def test_progress_goes_to_stderr_on_request(capsys):
    jb.sample(KEY, TARGET)
    assert capsys.readouterr() == ("", "")
    jb.sample(KEY, TARGET, progress=True, num_warmup=100)
    assert "350/350" in capsys.readouterr().err


def run_python(code, **environment):
    subprocess.run([sys.executable, "-c", code], env={**os.environ, **environment}, check=True, timeout=300)


@pytest.mark.slow
def test_factorisations_in_a_model_do_not_deadlock_the_cores():
    code = """
import jax, numpy as np, numpyro.distributions as dist, jbayes as jb
def child(c):
    return lambda s, k: dist.MultivariateNormal(0.0, k * (1 + c * s) + s * np.eye(30))
children = {f"y{c}": child(c) for c in range(4)}
target = jb.Model(s=dist.LogNormal(), **children).condition(k=np.eye(30), **dict.fromkeys(children, np.ones(30)))
assert jb.sample(jax.random.key(0), target, num_chains=32, num_warmup=100, num_draws=200).converged
"""
    run_python(code)


@pytest.mark.quick
def test_importing_changes_no_setting_and_loads_nothing_heavy():
    code = """
import sys, jax, numpyro.distributions as dist
before = dict(jax.config.values)
import jbayes
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"pandas", "matplotlib", "sklearn", "xarray", "arviz"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # Fails once a backend exists.
"""
    run_python(code)


@pytest.mark.slow
def test_a_prior_with_no_variance(assert_moments):
    model = jb.Model(v=lambda: dist.InverseGamma(2.0, 1.0), y=lambda v: dist.Normal(0.0, jnp.sqrt(v)))
    law = stats.invgamma(12, scale=11)
    assert_moments(jb.sample(KEY, model.condition(y=np.ones(20)))["v"], law.mean(), law.std())
