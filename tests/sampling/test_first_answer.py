"""What a first answer compiles and imports, in a new process."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow
SCRIPT = """
import json, sys
import jax, numpy as np, numpyro, numpyro.distributions as dist

events = []
jax.monitoring.register_event_duration_secs_listener(lambda event, _, **__: events.append(event))
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
key, rng = jax.random.key(0), np.random.default_rng(0)
x = rng.normal(size=(80, 3))
y = x @ [1.0, 0.0, -1.0] + rng.normal(size=80)
import jbayes as jb

def cell(likelihood, y, **options):
    def model(x, y):
        mean = numpyro.sample("a", dist.Normal(0, 5)) + x @ numpyro.sample("b", dist.Normal(0, 2).expand([3]))
        if likelihood == "normal":
            numpyro.sample("y", dist.Normal(mean, numpyro.sample("sigma", dist.HalfNormal(2))), obs=y)
        else:
            numpyro.sample("y", dist.Bernoulli(logits=mean), obs=y)

    events.clear()
    assert jb.sample(key, jb.from_numpyro(model, x, y), **options).converged
    return [sum(event.endswith(end) for event in events) for end in ("backend_compile_duration", "cache_hits")]

data = y if sys.argv[2] == "normal" else 1 * (y > 0)
counts = [cell(sys.argv[2], data), cell(sys.argv[2], data[::-1].copy()), cell(sys.argv[2], data, num_draws=2000)]
print(json.dumps({"counts": counts, "modules": list(sys.modules)}))
"""


def in_a_new_process(cache, likelihood):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, "-c", SCRIPT, str(cache), likelihood]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("likelihood", ["normal", "logistic"])
def test_a_regression_compiles_few_programs_and_each_only_once(likelihood, tmp_path):
    found = in_a_new_process(tmp_path, likelihood)
    (programs, hits), again, longer = found["counts"]
    assert 0 < programs <= 6
    assert [hits, *again, *longer] == [0] * 5
    assert not {"optax", "pandas", "scipy.stats", "jbayes.regression", "jbayes.evidence"} & {*found["modules"]}
    assert in_a_new_process(tmp_path, likelihood)["counts"][0] == [programs, programs]
