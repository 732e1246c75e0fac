import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbayes._backend import Effort, jit
from jbayes._core.platform import on_cpu

pytestmark = pytest.mark.quick
X = np.random.default_rng(0).normal(size=(1000, 1000)).astype(np.float32)


def loop_and_sum(x):
    return jnp.exp(x) * x, (x * x).sum(1)


def shared_work(compiled):
    return re.findall(r'__ynn_fusion|outer_dimension_partitions":\["', compiled.as_text())


def test_a_program_for_one_core_hands_no_work_to_other_threads():
    if not on_cpu() or not shared_work(jax.jit(loop_and_sum).lower(X).compile()):
        pytest.skip("XLA would not split this program here anyway.")
    assert not shared_work(jit(loop_and_sum, effort=Effort.ONE_CORE).compile_ahead(X).compile())


def test_an_option_that_xla_does_not_know_is_left_out(monkeypatch):
    monkeypatch.setitem(Effort.LONG.value, "xla_cpu_no_such_option", "")
    products, sums = jit(loop_and_sum, effort=Effort.LONG)(X)
    np.testing.assert_allclose(products, np.exp(X) * X, rtol=1e-5)
    np.testing.assert_allclose(sums, (X.astype(float) ** 2).sum(1), rtol=1e-5)


@pytest.mark.parametrize("log", [jnp.log, jnp.log1p])
def test_a_program_for_one_core_takes_many_logs_without_the_c_library(log):
    def slope_and_value(x):
        return jax.lax.fori_loop(0, 2, lambda _, old: old + jax.grad(lambda y: (y * log(y)).sum())(x), 0 * x)

    x = np.geomspace(1e-200, 1e200, 1000)
    with jax.enable_x64(True):
        program = jit(slope_and_value, effort=Effort.ONE_CORE)
        np.testing.assert_allclose(program(x), jax.jit(slope_and_value)(x), rtol=1e-14)
        assert ("stablehlo.log" in program.compile_ahead(x).as_text()) != on_cpu()


@pytest.mark.parametrize(
    ("shape", "axes"), [((256, 4), 0), ((1001, 7), 0), ((30, 11, 15), (0, 1)), ((4, 300), 1), ((300, 4, 4), (0, 2))]
)
def test_long_sums_of_few_chains_keep_their_value(shape, axes):
    x = np.random.default_rng(0).integers(-99, 99, shape).astype(np.float32)
    np.testing.assert_array_equal(jit(lambda x: x.sum(axes), effort=Effort.SHORT)(x), x.sum(axes), strict=True)
