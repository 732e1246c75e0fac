import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbayes._numerics.lapack import in_small_batches


@pytest.mark.quick
def test_nested_batches_are_solved_in_calls_too_small_to_be_spread_over_the_pool():
    rng = np.random.default_rng(0)
    matrices, right = rng.normal(size=(6, 50, 20, 20)) + 20 * np.eye(20), rng.normal(size=20)
    solve = jax.jit(jax.vmap(jax.vmap(in_small_batches(jnp.linalg.solve), (0, None)), (0, None)))
    with jax.enable_x64(True):
        np.testing.assert_allclose(solve(matrices, right), np.linalg.solve(matrices, right), atol=1e-14)
        text = jax.export.export(solve, platforms=["cpu"])(matrices, right).mlir_module()
    batches = [
        re.search(r"tensor<([\dx]*)20x20xf64>", line)[1] for line in text.splitlines() if "@lapack_dgetrf" in line
    ]
    assert batches
    assert max(np.prod([int(size) for size in batch.split("x") if size]) for batch in batches) * 20**3 < 200_000
