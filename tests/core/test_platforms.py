"""What is done for a CPU's sake is in its programs, and in those of no other platform."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jbayes._backend import Effort, jit, prefers_batch_last, prefers_numpy, vmap_last
from jbayes._core import elementary, variates

pytestmark = pytest.mark.quick
MATRICES = np.random.default_rng(0).normal(size=(20, 20, 60)) + 20 * np.eye(20)[..., None]


def everything(words, matrices):
    def one(matrix):
        return jnp.linalg.solve(matrix, matrix[:3, :3].sum() * matrix[0]), matrix[:3, :3] @ matrix[:3, 0]

    return vmap_last(one, matrices), variates.normal(variates.as_key(words), (5,))


def test_a_trace_for_a_cpu_is_not_reused_for_cuda(lowers_for_cuda):
    def program(*arrays):
        return jit(everything, effort=Effort.ONE_CORE)(*arrays)

    if jax.default_backend() == "cpu":
        with jax.enable_x64(True):
            module = jax.export.export(jax.jit(program))(np.zeros(2, np.uint32), MATRICES).mlir_module()
        assert str(elementary._ROOT_HALF_BITS) in module
        assert "stablehlo.while" in module, "the factorisations are cut into a loop"
        assert "dot_general" not in module, "the small product is written out"
    module = lowers_for_cuda(program, np.zeros(2, np.uint32), MATRICES)
    assert "stablehlo.log" in module
    assert "stablehlo.while" not in module
    assert "dot_general" in module


@pytest.mark.usefixtures("as_on_a_gpu")
def test_an_eager_call_elsewhere_gets_no_option_and_no_layout_of_a_cpu():
    assert not prefers_numpy()
    assert not prefers_batch_last(1000)
    with jax.enable_x64(True):
        (solved, product), normals = jit(everything, effort=Effort.ONE_CORE)(np.zeros(2, np.uint32), MATRICES)
        signed = np.asarray(variates._signed_unit(jax.random.key(0), (5,), np.dtype(float)))
    each = MATRICES.transpose(2, 0, 1)
    np.testing.assert_allclose(
        np.transpose(solved), [np.linalg.solve(a, a[:3, :3].sum() * a[0]) for a in each], rtol=1e-10
    )
    np.testing.assert_allclose(np.transpose(product), [a[:3, :3] @ a[:3, 0] for a in each], rtol=1e-10)
    np.testing.assert_allclose(normals, stats.norm.ppf((1 + signed) / 2), rtol=1e-10)
