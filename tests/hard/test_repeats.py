"""Calls that are made again and again, or from several threads at once."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import jbayes as jb

MODEL = jb.Model(m=dist.Normal(0.0, 2.0), p=dist.Gamma(2.0, 2.0), y=lambda m, p: dist.Normal(m, p**-0.5))
X = np.linspace(0, 1, 30)


def _in_numpyro(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("m", dist.Normal(0.0, 2.0)), 1.0), obs=y)


def _short(key, target):
    return jb.sample(key, target, num_warmup=10, num_draws=40)["m"]


CALLS = {
    "regression": lambda key, y: jb.regression.fit(X, y, basis=jb.basis.polynomial(2)).predict(X).std,
    "conjugate": lambda key, y: jb.conjugate.GaussianGamma(0.0, 1.0, 2.0, 2.0).update(y).log_evidence,
    "sample": lambda key, y: _short(key, MODEL.condition(y=y)),
    "numpyro": lambda key, y: _short(key, jb.from_numpyro(_in_numpyro, y)),
    "evidence": lambda key, y: jb.evidence.compute(key, jb.from_numpyro(_in_numpyro, y)).log_evidence,
}
pytestmark = [
    pytest.mark.parametrize("name", CALLS),
    # Among a thousand data sets, some raise a false alarm.
    pytest.mark.filterwarnings("ignore::jbayes.errors.JbayesWarning"),
]


def call(name, seed):
    return CALLS[name](jax.random.key(seed), X + np.random.default_rng(seed).normal(size=len(X)))


@pytest.mark.slow
def test_threads_give_what_calls_in_turn_give(name):
    """The threads come first, so that they also plan and compile at once."""
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(call, [name] * 12, range(12)))
    np.testing.assert_array_equal(together, [call(name, seed) for seed in range(12)])


@pytest.mark.slow
def test_a_thousand_refits_compile_nothing_and_keep_nothing(name, no_compilation):
    def held():
        sys._clear_type_cache()
        gc.collect()
        return np.array([sys.getallocatedblocks(), len(jax.live_arrays())])

    for seed in range(20):
        call(name, seed)
    with no_compilation():
        before = held()
        for seed in range(20, 1020):
            call(name, seed)
        objects, arrays = held() - before
    # A leak keeps at least one Python object or JAX array for each call.
    assert objects < 800
    assert arrays < 20
