import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbayes._backend.cpu.lapack import in_small_batches, unblocked
from jbayes._backend.cpu.rewriting import rewritten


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


@pytest.mark.quick
def test_calls_are_cut_inside_loops_and_derivatives():
    def twice(matrices):
        slope = jax.vmap(jax.grad(lambda a: jnp.linalg.solve(a, jnp.ones(20)).sum()))
        return jax.lax.fori_loop(0, 2, lambda _, total: total + slope(matrices), jnp.zeros_like(matrices))

    matrices = np.random.default_rng(0).normal(size=(60, 20, 20)) + 20 * np.eye(20)
    inverse, program = np.linalg.inv(matrices), jax.jit(rewritten(twice, [unblocked]))
    with jax.enable_x64(True):
        np.testing.assert_allclose(program(matrices), -2 * inverse.sum(1)[..., None] * inverse.sum(2)[:, None])
        text = jax.export.export(program, platforms=["cpu"])(matrices).mlir_module()
    calls = [line for line in text.splitlines() if "@lapack_" in line]
    assert calls
    assert not any("60x20x" in line for line in calls)
