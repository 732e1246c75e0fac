"""A kernel runs the user's code as it is now."""

import sys

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
import pytest

import jbayes as jb

KEY, CENTRE = jax.random.key(0), 0.0
MODEL = jb.Model(a=dist.Normal(0.0, 1.0), b=lambda centre: dist.Normal(centre, 1.0))


def exact():
    return dist.Normal(CENTRE, 1.0)


class Fresh(jb.mcmc.Kernel):
    def step(self, key, target, state, tuning):
        return {"b": CENTRE + jax.random.normal(key, dtype=jnp.result_type(state["b"]))}, jb.mcmc.Info()


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel_for",
    [
        lambda target: jb.mcmc.gibbs({"a": lambda: dist.Normal(0.0, 1.0), "b": Fresh()}),
        lambda target: jb.plan(target, replace={"b": exact}),
    ],
)
def test_an_update_that_reads_a_global(kernel_for, monkeypatch, assert_moments, no_compilation):
    kernel = kernel_for(MODEL.condition(centre=0.0))
    for centre in (0.0, 3.0):
        monkeypatch.setattr(sys.modules[__name__], "CENTRE", centre)
        assert_moments(jb.sample(KEY, MODEL.condition(centre=centre), kernel=kernel)["b"], centre, 1.0)
    with no_compilation():
        jb.sample(KEY, MODEL.condition(centre=3.0), kernel=kernel)
