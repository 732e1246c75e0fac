import jax
import numpy as np
import pytest

from jbayes._backend.workers import map_pieces
from jbayes._core.precision import precision_scope

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("count", [0, 1, 2, 7, 101])
def test_pieces_equal_the_whole_in_float64(count):
    x = np.random.default_rng(0).normal(size=(count, 3))
    function = jax.jit(lambda rows, shift: {"sum": rows["x"].sum(-1) + shift})
    with precision_scope(np.float64):
        result = map_pieces(function, [{"x": x}], 1e-10, item_bytes=1 << 20)
    np.testing.assert_allclose(result["sum"], x.sum(-1) + 1e-10, rtol=0, atol=1e-14)
