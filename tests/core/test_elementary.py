import jax
import numpy as np
import pytest
from scipy import special

from jbayes._core import elementary
from jbayes._core.precision import precision_scope

pytestmark = [pytest.mark.quick, pytest.mark.optimized]
RNG = np.random.default_rng(0)
NEAR_ZERO = RNG.choice([-1, 1], 5000) * 10 ** RNG.uniform(-300, 0, 5000)
EDGES = np.array([0.0, -0.0, 1.0, -1.0, -2.0, np.inf, -np.inf, np.nan, 2.3e-308, 1.7e308, 0.5**0.5, 2**0.5])


@pytest.mark.parametrize("name", ["log", "log1p"])
def test_logarithms_agree_with_the_c_library(name):
    x = np.r_[10 ** RNG.uniform(-307, 308, 5000), RNG.uniform(-1, 3, 50_000), NEAR_ZERO, 1 + NEAR_ZERO, EDGES]
    x = x[(np.abs(x) > 1e-307) | (x == 0) | np.isnan(x)]
    with precision_scope(np.float64), np.errstate(all="ignore"):
        np.testing.assert_allclose(jax.jit(getattr(elementary, name))(x), getattr(np, name)(x), rtol=1e-15)


def test_logarithms_have_derivatives():
    with precision_scope(np.float64):
        assert jax.grad(elementary.log)(4.0) == 0.25
        assert jax.grad(jax.grad(elementary.log1p))(1.0) == -0.25


@pytest.mark.parametrize(("dtype", "bits", "rtol"), [(np.float64, 53, 1e-12), (np.float32, 24, 1e-6)])
def test_normal_quantile_holds_out_to_the_last_uniform(dtype, bits, rtol):
    steps = 2.0 ** -np.linspace(1, bits, 5000)
    x = np.r_[steps, 1 - steps, RNG.uniform(0, 0.999, 5000)].astype(dtype)
    with precision_scope(dtype):
        found, mirrored = (np.asarray(elementary.normal_quantile(sign * x)) for sign in (1, -1))
    np.testing.assert_allclose(found, np.sqrt(2) * special.erfinv(x.astype(float)), rtol=rtol)
    np.testing.assert_array_equal(found, -mirrored)
