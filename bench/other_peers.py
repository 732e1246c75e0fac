"""The strongest other samplers: JAGS, PyMC with nutpie, and BlackJAX's ChEES-HMC. All are compiled beforehand."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import optax
from numpyro.infer.util import initialize_model

from bench import chains, jags, nuts, plain_models
from bench.harness import Contest, Side, Workload
from bench.problems import Problem


def _jags(name: str, problem: Problem) -> list[Side]:
    data = dict(zip(inspect.signature(problem.model).parameters, problem.args, strict=True))
    target = problem.target()
    shapes = {key: target.variables[key].shape for key in target.latent}
    return jags.sides(name, data, shapes, 5000 if len(data["y"]) < 10_000 else 250)


def _nutpie(name: str, problem: Problem) -> list[Side]:
    import nutpie
    import pymc as pm

    x, y = problem.args
    with pm.Model() as model:
        if name == "G3":
            pm.Bernoulli("y", logit_p=x @ pm.Normal("coef", 0, 10, shape=x.shape[1]), observed=y)
        else:
            if name == "G1":
                coef = pm.Normal("coef", 0, tau=pm.Gamma("alpha", 1, 1), shape=x.shape[1])
            else:
                coef = pm.Laplace("coef", 0, 0.15, shape=x.shape[1])
            pm.Normal("y", x @ coef, tau=pm.Gamma("beta", 1, 1), observed=y)
    compiled, cores = nutpie.compile_pymc_model(model), os.cpu_count()

    def run(low_rank: bool) -> dict[str, np.ndarray]:
        sizes = dict(tune=1000, draws=5000, chains=cores, cores=cores, save_warmup=False, progress_bar=False)
        found = nutpie.sample(compiled, seed=0, low_rank_modified_mass_matrix=low_rank, **sizes).posterior
        return {variable.name: found[variable.name].to_numpy() for variable in model.free_RVs}

    return [
        Side(functools.partial(run, low_rank), nuts.smallest_ess, f"nutpie, {label} mass")
        for low_rank, label in ((True, "low-rank"), (False, "diagonal"))
    ]


def _chees(name: str, problem: Problem) -> list[Side]:
    """An ensemble on each core. The model's variables must be unconstrained."""
    import blackjax

    with jax.enable_x64():
        start, potential, *_ = initialize_model(jax.random.PRNGKey(0), problem.model, model_args=problem.args)

    def density(values: Any) -> Any:
        return -potential(values)

    @functools.partial(jax.jit, static_argnums=1)
    def ensemble(key: jax.Array, count: int) -> Any:
        keys = jax.random.split(key, 3)
        starts = jax.tree.map(lambda z: jax.random.uniform(keys[0], (count, *z.shape), minval=-2, maxval=2), start.z)
        nothing = blackjax.adaptation.base.get_filter_adapt_info_fn()
        warmup = blackjax.chees_adaptation(
            density, count, adaptation_info_fn=nothing, mass_matrix_estimation="diagonal"
        )
        (states, tuning), _ = warmup.run(keys[1], starts, 0.1, optax.adam(0.1, b1=0, b2=0.95), 200)
        kernel = jax.vmap(blackjax.dhmc(density, **tuning).step)

        def step(states: Any, key: jax.Array) -> Any:
            states = kernel(jax.random.split(key, count), states)[0]
            return states, states.position

        return jax.lax.scan(step, states, jax.random.split(keys[2], 1000))[1]

    def one(count: int, seed: int) -> Any:
        with jax.enable_x64():
            return jax.device_get(ensemble(jax.random.key(seed), count))

    def run(count: int) -> dict[str, np.ndarray]:
        with ThreadPoolExecutor(cores := os.cpu_count() or 1) as pool:
            parts = pool.map(one, [count] * cores, range(cores))
            return jax.tree.map(lambda *arrays: np.concatenate(arrays, 1).swapaxes(0, 1), *parts)

    return [Side(functools.partial(run, n), nuts.smallest_ess, f"ChEES-HMC, {n} chains a core") for n in (16, 64)]


def _contest(name: str, peers: Callable[[str, Problem], list[Side]]) -> Contest:
    problem = plain_models.load(name)
    return dataclasses.replace(chains.against_nuts(lambda: problem), peers=lambda: peers(name, problem))


_PAIRS = [
    *((name, _jags, "JAGS") for name in ("G1", "G2", "varying_intercepts")),
    *((name, _nutpie, "nutpie") for name in ("G1", "G2", "G3")),
    ("G3", _chees, "ChEES-HMC"),
]
WORKLOADS = [
    Workload(
        f"O{k}",
        f"{name if name[0] == 'G' else 'V'} against {label}",
        "ESS/s",
        (1,),
        functools.partial(_contest, name, peers),
    )
    for k, (name, peers, label) in enumerate(_PAIRS, 1)
]
