import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jbayes._backend import jit_loop
from jbayes._backend.cpu import options
from jbayes._core.platform import on_cpu

pytestmark = pytest.mark.quick
X = np.random.default_rng(0).normal(size=(1000, 1000)).astype(np.float32)


def loop_and_sum(x):
    return jnp.exp(x) * x, (x * x).sum(1)


def shared_work(jitted):
    return re.findall(r'__ynn_fusion|outer_dimension_partitions":\["', jitted.lower(X).compile().as_text())


def test_a_program_for_one_core_hands_no_work_to_other_threads():
    if not on_cpu() or not shared_work(jax.jit(loop_and_sum)):
        pytest.skip("XLA would not split this program here anyway.")
    assert not shared_work(jit_loop(loop_and_sum, one_core=True))


def test_an_option_that_xla_does_not_know_is_left_out(monkeypatch):
    monkeypatch.setitem(options._ONE_CORE, "xla_cpu_no_such_option", "")
    products, sums = jit_loop(lambda x: loop_and_sum(x), one_core=True)(X)
    np.testing.assert_allclose(products, np.exp(X) * X, rtol=1e-5)
    np.testing.assert_allclose(sums, (X.astype(float) ** 2).sum(1), rtol=1e-5)
