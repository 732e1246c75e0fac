import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from scipy import special, stats

from jbayes._core import variates
from jbayes._core.precision import precision_scope
from jbayes.errors import DataError

pytestmark = pytest.mark.quick
KEY = jax.random.key(7)
COUNT = 200_000


@pytest.fixture(params=[np.float64, np.float32])
def dtype(request):
    with precision_scope(request.param):
        yield request.param


def test_generator_is_threefry():
    counters = np.r_[np.zeros(5), np.arange(5)].astype(np.uint32)
    expected = threefry_2x32(jax.random.key_data(KEY), counters).reshape(2, 5).T
    np.testing.assert_array_equal(jax.random.key_data(variates.split(KEY, 5)), expected)


@pytest.mark.parametrize(
    ("draw", "law"), [(variates.uniform, "uniform"), (variates.normal, "norm"), (variates.proposal_noise, "norm")]
)
def test_law(dtype, draw, law):
    values = np.asarray(jax.jit(draw, static_argnums=1)(KEY, (2, COUNT // 2)))
    assert values.dtype == dtype
    assert stats.kstest(values.ravel(), law).pvalue > 1e-3
    assert abs(np.corrcoef(values)[0, 1]) < 4 / np.sqrt(COUNT / 2)


@pytest.mark.parametrize("concentration", [0.3, 1.0, 2.5, 300.0, 1e6])
def test_gamma_law(dtype, concentration):
    values = jax.jit(variates.gamma)(KEY, jnp.full(COUNT, concentration))
    assert stats.kstest(np.asarray(values, float), stats.gamma(concentration).cdf).pvalue > 1e-3


def test_laws_that_are_made_from_gamma_draws(dtype):
    @jax.jit
    def draw(key):
        simplex = variates.dirichlet(key, jnp.array([0.5, 2.0, 3.0]), (20_000, 3))
        return variates.gamma(key, 2.5, (20_000,), 4.0), variates.beta(key, 0.7, 3.0, (20_000,)), simplex[:, 1]

    for values, law in zip(draw(KEY), [stats.gamma(2.5, 0, 0.25), stats.beta(0.7, 3), stats.beta(2, 3.5)], strict=True):
        assert stats.kstest(np.asarray(values, float), law.cdf).pvalue > 1e-3


def test_tiny_concentration_does_not_underflow(dtype):
    logs = np.asarray(variates.log_gamma(KEY, 0.001, (COUNT,)), float)
    assert abs(logs.mean() - special.digamma(0.001)) < 4 * np.sqrt(special.polygamma(1, 0.001) / COUNT)
    assert np.all(variates.gamma(KEY, 0.001, (COUNT,)) > 0)


def test_invalid_concentration_gives_nan_and_ends():
    values = variates.gamma(KEY, jnp.array([-0.5, 0.0, jnp.nan, jnp.inf, 2.0]))
    np.testing.assert_array_equal(np.isnan(values), [True, True, True, True, False])


def test_gamma_gradient_is_unbiased():
    slope = jax.grad(lambda a: variates.gamma(KEY, a, (COUNT,)).mean())(1.7)
    assert slope == pytest.approx(1, abs=0.01)


def test_any_single_key_is_taken():
    assert variates.as_key(jax.random.PRNGKey(7)) == KEY
    assert variates.as_key(jax.random.key(7, impl="rbg")).dtype == KEY.dtype
    for bad in (0, None, jax.random.split(KEY)):
        with pytest.raises(DataError, match=r"jax\.random\.key"):
            variates.as_key(bad)
