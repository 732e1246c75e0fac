import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbayes._core.inputs import as_float
from jbayes._core.precision import entry_point
from jbayes.errors import DataError

pytestmark = pytest.mark.quick


@entry_point
def square(x, *, dtype=None):
    return jnp.square(as_float("x", x))


def test_eager_call_is_float64_numpy():
    result = square([1 + 1e-12])
    assert type(result) is np.ndarray
    assert result[0] == (1 + 1e-12) ** 2
    assert square(jnp.float32(2)).dtype == np.float64
    assert not jax.config.jax_enable_x64


def test_float32_on_request():
    assert square([2.0], dtype=np.float32).dtype == np.float32
    with pytest.raises(DataError, match="float16"):
        square([2.0], dtype=np.float16)


def test_traced_call_follows_the_caller():
    assert jax.jit(square)(2.0).dtype == np.float32
    assert jax.jit(lambda: square(2.0))().dtype == np.float32
    assert jax.grad(square)(3.0) == 6
    np.testing.assert_array_equal(jax.vmap(square)(jnp.arange(3)), [0, 1, 4])


@pytest.mark.parametrize("bad", [["a"], [[1], [1, 2]], [1j], np.ma.array([1.0], mask=[True])])
def test_what_is_not_numbers_is_named(bad):
    with pytest.raises(DataError, match=r"^x "):
        square(bad)


@pytest.mark.parametrize("first", ["theirs(); ours()", "ours(); theirs()"])
def test_an_array_serves_the_users_float32_and_our_float64(first):
    code = """
import jax, numpy as np, numpyro.distributions as dist, jbayes as jb
x, y, kept = np.array([1.1, 2.2, 3.3]), np.array([0.9, 1.5, 2.2]), []
def theirs(held=x):
    kept.append(jax.jit(lambda slope: slope * held - y))
    assert kept[-1](1.0).dtype == np.float32
def ours():
    kept.append(jb.Model(m=dist.Normal(0.0, 1.0), y=lambda m: dist.Normal(m * x, 1.0)).condition(y=y))
    exact = -(0.3**2 + np.sum((y - 0.3 * x) ** 2)) / 2 - 2 * np.log(2 * np.pi)
    np.testing.assert_allclose(kept[-1].log_density({"m": 0.3}), exact, rtol=1e-14)
    fit = jb.regression.least_squares(x, y)
    theirs(fit.coef)
    np.testing.assert_allclose(fit.predict(x), np.polyval(np.polyfit(x, y, 1), x), rtol=1e-13)
"""
    subprocess.run([sys.executable, "-c", code + first], check=True)
