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
