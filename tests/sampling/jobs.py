"""Runs that tests make in processes of their own: ``python -m tests.sampling.jobs NAME OUT [FOLDER]``.

Variables of the environment say when the process kills or interrupts itself, and which host it is.
"""

import os
import pathlib
import signal
import sys
import warnings

import jax
import numpy as np
import numpyro.distributions as dist

import jbayes as jb
from jbayes.sampling import _chains, _checkpoint, _layout, _record, _watch

# A Student-t prior is not log-concave, so the runs include the search for modes.
MODEL = jb.Model(m=lambda: dist.StudentT(30.0, 0.0, 2.0), y=lambda m: dist.Normal(m, 1.0))
Y = np.random.default_rng(0).normal(size=(71, 3))


def run(name, key=0, y=Y, model=MODEL, **options):
    options = dict(kernel=jb.mcmc.random_walk(), num_warmup=200, thin=8) | options
    if name == "batch":
        return jb.sample(jax.random.key(key), model.condition_each(y=y), **dict(num_draws=500) | options)
    defaults = dict(num_chains=51, num_draws=100, min_ess=9000)
    return jb.sample(jax.random.key(key), model.condition(y=y[0]), **defaults | options)


def save_after_every_chunk(patch):
    patch(_chains, "_CHUNK_SECONDS", 1e-9)
    patch(_chains, "_FEWEST_STEPS", 160)
    patch(_layout, "_SHARDS_PER_GROUP", 1)
    for name in ("_LEAST_SECONDS", "_TIMES_A_SAVE", "_SHARE_OF_RUN"):
        patch(_watch, name, 0)


def signal_at(owner, name, count, number, counts=lambda *arguments: True):
    """Send this process a signal just before the ``count``-th call of a function, of those that it ``counts``."""
    original, calls = getattr(owner, name), iter(range(count - 1, -(10**9), -1))

    def wrapper(*arguments, **options):
        if counts(*arguments) and next(calls) == 0:
            os.kill(os.getpid(), number)
        return original(*arguments, **options)

    return wrapper


if __name__ == "__main__":
    warnings.simplefilter("error", jb.errors.JbayesWarning)
    if "HOST" in os.environ:
        jax.distributed.initialize(os.environ["COORDINATOR"], 2, int(os.environ["HOST"]))
    save_after_every_chunk(setattr)
    if "KILL" in os.environ:
        where, count = os.environ["KILL"].split()
        owner, *counts = {
            "advance": [_chains.Chains],
            "replace": [pathlib.Path],
            "fsync": [os],
            "remove": [_checkpoint.Checkpoint, lambda _, pattern: pattern.endswith("run*")],
        }[where]
        setattr(owner, where, signal_at(owner, where, int(count), signal.SIGKILL, *counts))
    chunks, take = [], _record.Record.take
    _record.Record.take = lambda *arguments: (chunks.append(1), take(*arguments))[1]
    names, out, *folder = sys.argv[1:]
    results = {}
    for name in names.split(","):
        chunks.clear()
        results[name] = run(name, checkpoint=f"{folder[0]}/{name}" if folder else None)
        results[f"{name} chunks"] = len(chunks)
    if "HOST" in os.environ:
        results["evidence"] = jb.evidence.optimize(jax.random.key(0), MODEL.condition_each(y=Y[:3]), "m", num_starts=1)
        try:
            run("single", key=jax.process_index())
        except jb.errors.DataError as error:
            results["refusal"] = str(error)
    jb.save(out, results)
