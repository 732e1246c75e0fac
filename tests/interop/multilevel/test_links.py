import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from jbayes.interop._multilevel.families import Ordinal
from jbayes.interop._multilevel.links import LINKS, log_shares

pytestmark = pytest.mark.quick
NOISES = {"logit": stats.logistic, "probit": stats.norm, "cloglog": stats.gumbel_l}


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-10), (np.float32, 1e-5)])
def test_the_probit_and_its_slope_keep_their_digits_in_both_tails(dtype, tolerance):
    eta = np.r_[-(far := np.array([0.5, 3, 9.5, 10, 10.5, 29.5, 30, 30.5, 100])), 0, far]
    odds = special.log_ndtr(eta) - special.log_ndtr(-eta)
    slopes = sum(np.exp(stats.norm.logpdf(eta) - special.log_ndtr(side)) for side in (eta, -eta))
    with jax.enable_x64(dtype == np.float64):
        found = jax.jit(jax.vmap(jax.value_and_grad(LINKS["probit"].inverse)))(eta.astype(dtype))
    np.testing.assert_allclose(found, [odds, slopes], rtol=tolerance)
    np.testing.assert_allclose(LINKS["probit"].inverse(eta), odds, rtol=1e-10)


@pytest.mark.parametrize("link", NOISES)
@pytest.mark.parametrize("cutpoints", [[0.3], [-1.0, 0.2, 0.3, 1.5]])
def test_an_ordinal_density_is_a_difference_of_distribution_functions(link, cutpoints):
    eta, cutpoints = np.linspace(-1, 2, 7), np.array(cutpoints)
    expected = np.log(np.diff(NOISES[link].cdf(np.r_[-np.inf, cutpoints, np.inf] - eta[:, None])))
    np.testing.assert_allclose(log_shares(link, eta, cutpoints), expected, rtol=1e-9)
    with jax.enable_x64():
        each = np.arange(len(cutpoints) + 1)[:, None]
        found = jax.jit(lambda own: own.log_prob(each))(Ordinal(jnp.array(eta), link, jnp.array(cutpoints)))
    np.testing.assert_allclose(found.T, expected, rtol=1e-9)


def test_an_ordinal_outlier_still_pulls():
    """A difference of probabilities would be 0 there, with no gradient."""
    with jax.enable_x64():
        slope = jax.jit(jax.grad(lambda eta: Ordinal(eta, "logit", jnp.array([0.0, 1.0])).log_prob(jnp.array(1))))
        assert [slope(-60.0), slope(60.0)] == pytest.approx([1, -1])
