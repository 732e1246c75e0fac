"""The mapper against NumPy, on threads and on a mesh of devices."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax import lax
from scipy import stats

import jbayes as jb
from jbayes._backend import device_mesh, map_indices, map_problems, map_slices, result_bytes
from jbayes._core.precision import precision_scope

pytestmark = pytest.mark.quick
WHOLE_SHARD = 1 << 22


def shifted_sum(rows, shift):
    return {"sum": rows["x"].sum(-1) + shift}


@pytest.mark.parametrize("batching", ["vmap", "loop", "numpy"])
@pytest.mark.parametrize("batch", [(), (0,), (1,), (7,), (5, 3)])
def test_shards_equal_the_whole_in_float64(batch, batching):
    x = np.random.default_rng(0).normal(size=(*batch, 3))
    shift = 1e-10 * np.arange(1.0, 4.0) if len(batch) == 2 else np.float64(1e-10)
    arguments = {"rows": ({"x": x}, batch), "shift": (shift, shift.shape)}
    with precision_scope(np.float64):
        result = map_problems(shifted_sum, item_bytes=WHOLE_SHARD // 2, batching=batching, **arguments)
        assert result_bytes(shifted_sum, **arguments) == x.nbytes // 3
    np.testing.assert_allclose(result["sum"], x.sum(-1) + shift, rtol=0, atol=1e-14)


@pytest.mark.parametrize(("equal", "lengths"), [(False, [4, 4, 2]), (True, [4, 4, 4])])
def test_each_row_comes_from_its_own_slice(equal, lengths):
    def task(rows):
        index = np.arange(10)[rows]
        return index, np.full(len(index), len(index))

    index, found = map_slices(task, 10, 4, equal=equal)
    np.testing.assert_array_equal(index, np.arange(10))
    np.testing.assert_array_equal(found, np.repeat(lengths, [4, 4, 2]))
    np.testing.assert_array_equal(map_indices(lambda k: np.array([k, -k]), 3), [[0, 0], [1, -1], [2, -2]])


def solve_and_count(matrix, start, right, key):
    """A factorisation, a loop of its own length, a shared key, and the device that does the work."""
    halvings = lax.while_loop(lambda k: start / 2.0**k > 1, lambda k: k + 1, 0)
    return jnp.linalg.solve(matrix, right), halvings, jax.random.key_data(key), lax.axis_index("shard")


def on_eight_devices():
    assert device_mesh().size == 8
    rng = np.random.default_rng(0)
    # One round that is filled up, and several of which the last steps back.
    for count in (13, 45):
        matrices, right, starts = rng.normal(size=(count, 30, 30)), rng.normal(size=30), rng.uniform(2, 99, count)
        own = {"matrix": (matrices, (count,)), "start": (starts, (count,))}
        with precision_scope(np.float64):
            shared = {"right": (right, ()), "key": (jax.random.key(5), ())}
            solved, halvings, words, device = map_problems(
                solve_and_count, item_bytes=WHOLE_SHARD // 2, **own, **shared
            )
        np.testing.assert_allclose(solved, np.linalg.solve(matrices, right), rtol=1e-9)
        np.testing.assert_array_equal(halvings, np.ceil(np.log2(starts)))
        assert np.all(words == [0, 5])
        np.testing.assert_array_equal(device[:13], np.arange(13) // 2)
    # A model's program is traced outside the mesh, and evaluated on it.
    y, means = rng.normal(size=5000), rng.normal(size=101)
    target = jb.Model(m=dist.Normal(), y=lambda m: dist.Normal(m, 1.0)).condition(y=y)
    expected = stats.norm.logpdf(means) + stats.norm.logpdf(y, means[:, None]).sum(1)
    np.testing.assert_allclose(target.log_density({"m": means}), expected, rtol=1e-12)
    assert map_indices(lambda _: device_mesh() is None, 8).all()


def test_several_devices_share_a_batch_over_their_mesh():
    flags = os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=8"
    environment = os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, __file__], env=environment, check=True, timeout=300)


if __name__ == "__main__":
    on_eight_devices()
