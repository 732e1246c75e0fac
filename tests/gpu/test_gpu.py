"""What to run on a GPU machine. Elsewhere the CPU runs them, along the branches that a GPU would take."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jbayes as jb
from jbayes.errors import PrecisionWarning

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("as_on_a_gpu")]
KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3))
Y = X @ [1.0, 0.0, -0.5] + RNG.normal(size=(33, 60))
LINEAR = jb.Model(w=dist.Normal(0.0, 1.0).expand([3]), y=lambda w, X: dist.Normal(X @ w, 1.0)).condition(X=X)
COVARIANCE = np.linalg.inv(np.eye(3) + X.T @ X)
MEANS, SDS = Y @ X @ COVARIANCE, np.sqrt(np.diag(COVARIANCE))


def test_jax_has_a_gpu(request):
    if request.config.option.markexpr != "gpu":
        pytest.skip("only `pytest -m gpu` needs one")
    assert jax.devices()[0].platform == "gpu"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "dtype"), [(None, np.float64), (None, np.float32), (jb.mcmc.hmc(), np.float32)], ids=str
)
def test_sampling(kernel, dtype, assert_moments):
    draws = jb.sample(KEY, LINEAR.condition(y=Y[0]), kernel=kernel, dtype=dtype)
    assert draws["w"].dtype == dtype
    assert_moments(draws["w"], MEANS[0], SDS)


@pytest.mark.slow
def test_a_batch_on_a_shared_design(tmp_path):
    batch = LINEAR.condition_each(y=Y)
    draws = jb.sample(KEY, batch, checkpoint=tmp_path)
    assert np.all(np.abs(draws["w"].mean((1, 2)) - MEANS) < 5 * SDS / np.sqrt(1000))
    np.testing.assert_array_equal(jb.sample(KEY, batch)["w"], draws["w"])
    exact = stats.multivariate_normal(np.zeros(60), np.eye(60) + X @ X.T).logpdf(Y)
    np.testing.assert_allclose(jb.evidence.compute(KEY, batch).log_evidence, exact, rtol=1e-10)
    fit = jb.regression.fit(np.tile(X, (33, 1, 1)), Y, alpha=1.0, beta=1.0, intercept=False, standardize=False)
    np.testing.assert_allclose(fit.log_evidence, exact, rtol=1e-10)


@pytest.mark.slow
def test_a_batch_with_no_exact_update_in_float32():
    model = jb.Model(a=dist.Normal(0.0, 2.0), y=lambda a: dist.Bernoulli(logits=a))
    y, grid = Y[:, :20] > 0.5, np.linspace(-8, 8, 2001)
    weights = special.softmax(stats.binom.logpmf(y.sum(1)[:, None], 20, special.expit(grid)) - grid**2 / 8, axis=1)
    table = jb.sample(KEY, model.condition_each(y=y), dtype=np.float32).summary()
    assert np.all(np.abs(table["mean"] - weights @ grid) < 5 * table["mcse_mean"])


@pytest.mark.slow
def test_float32_warns_at_a_million_rows():
    target = jb.Model(m=dist.Normal(), y=lambda m: dist.Cauchy(m, 1.0)).condition(y=RNG.standard_cauchy(10**6))
    options = dict(kernel=jb.mcmc.random_walk(), num_chains=4, num_warmup=0, num_draws=2, thin=1, init={"m": 0.0})
    with pytest.warns(jb.errors.ConvergenceWarning), pytest.warns(PrecisionWarning, match="differences of the log"):
        jb.sample(KEY, target, dtype=np.float32, **options)
