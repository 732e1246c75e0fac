"""What holds a model at module level can be pickled, and goes on in another process."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC
from scipy import stats

import jbayes as jb
from jbayes.errors import ModelError
from jbayes.interop.numpyro import Kernel

KEY, SCALE, Y = jax.random.key(0), 2.0, np.array([0.4, 1.3, 0.9])
PRECISION = 3 + SCALE**-2
MODEL = jb.Model(m=dist.Normal(0.0, SCALE), y=lambda m: dist.Normal(m, 1.0))


def written(y=None):
    m = numpyro.sample("m", dist.Normal(0.0, SCALE))
    numpyro.sample("y", dist.Normal(m, 1.0), obs=y)


def density(values, y):
    return dist.Normal(0.0, SCALE).log_prob(values["m"]) + dist.Normal(values["m"], 1.0).log_prob(y).sum()


def targets():
    return [MODEL.condition(y=Y), jb.from_numpyro(written, Y), jb.from_log_density(density, {"m": 0.0}, data={"y": Y})]


def copied(value):
    return pickle.loads(pickle.dumps(value))


def test_targets_and_batches():
    expected = stats.norm(0, SCALE).logpdf(0.3) + stats.norm(0.3).logpdf(Y).sum()
    for target in targets():
        assert copied(target).log_density({"m": 0.3}) == pytest.approx(expected, rel=1e-12)
    batch = copied(MODEL.condition_each(["a", "a", "a", "b"], y=[*Y, 0.0]))
    assert batch["a"].log_density({"m": 0.3}) == pytest.approx(expected, rel=1e-12)


def test_a_pickled_target_notices_a_changed_global(monkeypatch):
    saved = pickle.dumps(jb.from_numpyro(written, Y))
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 1.0)
    with pytest.raises(ModelError, match="'SCALE'"):
        pickle.loads(saved).log_density({"m": np.zeros(11)})


def go_on(runs, chain):
    chain.post_warmup_state = chain.last_state
    chain.run(chain.post_warmup_state.rng_key, Y)
    predicted = [run.target.predict(KEY, run)["y"].shape[-1] for run in runs]
    return [run.extend(100)["m"] for run in runs], chain.get_samples()["m"], predicted


@pytest.mark.slow
def test_runs_go_on_in_another_process(tmp_path, assert_moments):
    chain = MCMC(Kernel(written), num_warmup=10, num_samples=2000, progress_bar=False)
    chain.run(KEY, Y)
    runs = [jb.sample(KEY, jb.from_numpyro(written, Y)), jb.sample(KEY, MODEL.condition_each(y=[Y, Y]))]
    (tmp_path / "runs").write_bytes(pickle.dumps((go_on, runs, chain)))
    script = "import pickle; f, *a = pickle.load(open('runs', 'rb')); pickle.dump(f(*a), open('more', 'wb'))"
    paths = os.pathsep.join([str(Path(jb.__file__).parents[1]), *map(os.path.abspath, sys.path)])
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env={**os.environ, "PYTHONPATH": paths}, check=True)
    (one, batch), more, predicted = pickle.loads((tmp_path / "more").read_bytes())
    assert predicted == [3, 3]
    assert one.shape[1] == runs[0]["m"].shape[1] + 100
    for draws in (one, batch[1], np.asarray(more, float)[None]):
        assert_moments(draws, Y.sum() / PRECISION, PRECISION**-0.5)
