"""Cores and devices change how fast a run is, and not its draws. ``python -m tests.sampling.test_devices OUT``."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pytest

import jbayes as jb
from jbayes._backend import shards

KEY = jax.random.key(0)
MODEL = jb.Model(m=dist.Normal(0.0, 1.0), y=lambda m: dist.Normal(m, 1.0))
Y = np.linspace(-3, 3, 100)


def runs():
    """A walk learns from all chains, and at first falls short, so that every program runs and some chains go on."""
    walk = dict(kernel=jb.mcmc.random_walk(), num_warmup=100)
    many = jb.sample(KEY, MODEL.condition(y=1.0), num_chains=16_390, num_draws=10, thin=2, **walk)
    return {
        "many": many["m"],
        "longer": many.extend(3)["m"],
        "batch": jb.sample(KEY, MODEL.condition_each(y=Y), **walk)["m"],
    }


@pytest.mark.quick
def test_eight_devices_share_the_work_and_give_the_same_draws(tmp_path):
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count=8"
    command = [sys.executable, "-m", "tests.sampling.test_devices", tmp_path / "out.npz"]
    environment = os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True, timeout=600)
    spread = jb.load(tmp_path / "out.npz")
    assert spread.pop("devices") == [8]
    np.testing.assert_allclose(spread["batch"].mean((1, 2)), Y / 2, atol=5 * (0.5 / 400) ** 0.5)
    if jax.default_backend() == "cpu":
        for name, draws in runs().items():
            np.testing.assert_allclose(spread[name], draws, atol=1e-8, err_msg=name)


def test_the_number_of_cores_changes_no_draw(monkeypatch):
    found = []
    for cores in (1, 3):
        monkeypatch.setattr("jbayes._backend.workers._cores", lambda cores=cores: cores)
        found.append(jb.sample(KEY, MODEL.condition(y=1.0), kernel=jb.mcmc.random_walk())["m"])
    np.testing.assert_array_equal(*found)


if __name__ == "__main__":
    counts, run = set(), shards.OnMesh.run

    def spy(*arguments):
        carries = run(*arguments)
        counts.update(len(leaf.sharding.device_set) for leaf in jax.tree.leaves(carries))
        assert not carries.totals.steps.sharding.is_fully_replicated
        return carries

    shards.OnMesh.run, shards.OnThreads.run = spy, None
    jb.save(sys.argv[1], runs() | {"devices": sorted(counts)})
