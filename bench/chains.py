"""Samplers against BlackJAX and NumPyro's NUTS."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jbayes as jb
from bench import nuts, plain_models, posteriors
from bench.harness import Contest, Side, Workload
from bench.problems import Problem

# Throughput is measured on a long run. A default one stops far sooner.
_CHAINS, _DRAWS = 128, 500


def random_walk(chains: int = 1024) -> Contest:
    warmup, draws, thin, sds = 500, 250, 10, np.linspace(0.5, 2, 10)
    target = jb.Model(x=lambda sds: dist.Normal(0.0, sds)).condition(sds=sds)
    settings = dict(kernel=jb.mcmc.random_walk(), num_chains=chains, num_warmup=warmup, num_draws=draws, thin=thin)

    def steps(_: Any) -> int:
        return chains * (warmup + draws * thin)

    def peers() -> list[Side]:
        import blackjax

        @jax.jit
        def shard(key: jax.Array, starts: jax.Array) -> jax.Array:
            walk = blackjax.additive_step_random_walk.normal_random_walk(
                lambda x: -0.5 * jnp.sum((x / sds) ** 2), jnp.asarray(2.38 / np.sqrt(len(sds)) * sds)
            )

            def step(states: Any, key: jax.Array) -> Any:
                return jax.vmap(walk.step)(jax.random.split(key, len(starts)), states)[0], None

            def keep(states: Any, keys: jax.Array) -> Any:
                states = jax.lax.scan(step, states, keys)[0]
                return states, states.position

            keys = jax.random.split(key, (warmup // thin + draws, thin))
            return jax.lax.scan(keep, jax.vmap(walk.init)(starts), keys)[1][warmup // thin :]

        def side(shards: int, label: str) -> Side:
            starts = np.array_split(np.random.default_rng(0).uniform(-2, 2, (chains, len(sds))), shards)

            def one(index: int) -> np.ndarray:
                with jax.enable_x64():
                    return np.asarray(shard(jax.random.key(index), starts[index])).swapaxes(0, 1)

            def run() -> dict[str, np.ndarray]:
                with ThreadPoolExecutor(shards) as pool:
                    return {"x": np.concatenate(list(pool.map(one, range(shards))))}

            return Side(run, steps, label)

        threads = [side(os.cpu_count() or 1, "BlackJAX, a thread per core")] if jax.default_backend() == "cpu" else []
        return [*threads, side(1, "BlackJAX, one vmap")]

    def check(ours: Any, theirs: Any) -> None:
        assert ours.converged
        ours, theirs = ({"x": draws["x"][:: chains // 1024]} for draws in (ours, theirs))
        nuts.check_moments(ours, theirs)
        assert nuts.smallest_ess(ours) > 0.9 * nuts.smallest_ess(theirs), "the adapted steps are worse than tuned ones"

    return Contest(Side(lambda: jb.sample(jax.random.key(0), target, **settings), steps), peers, check)


def against_nuts(load: Callable[[], Problem], with_default: bool = False, num_chains: int = _CHAINS) -> Contest:
    """A plain NumPyro model, of which jbayes is told nothing. Building the target is timed too."""
    problem = load()

    def check(ours: Any, theirs: Any) -> None:
        assert ours.converged
        problem.check(ours)
        nuts.check_moments(ours, theirs)

    return Contest(
        Side(
            lambda: jb.sample(jax.random.key(0), problem.target(), num_chains=num_chains, num_draws=_DRAWS),
            nuts.smallest_ess,
        ),
        lambda: nuts.best_nuts(problem.model, *problem.args),
        check,
        lambda: nuts.default_nuts(problem.model, *problem.args) if with_default else [],
    )


def regression_sampler() -> Contest:
    problem, prior = plain_models.load("G1"), dist.Gamma(1.0, 1.0)

    def run() -> Any:
        settings = dict(alpha_prior=prior, beta_prior=prior, intercept=False, num_chains=_CHAINS, num_draws=_DRAWS)
        return jb.regression.sample(jax.random.key(0), *problem.args, **settings)

    return dataclasses.replace(against_nuts(lambda: problem), ours=Side(run, nuts.smallest_ess))


def _plain(name: str, with_default: bool = False, num_chains: int = _CHAINS) -> Callable[[], Contest]:
    return functools.partial(against_nuts, functools.partial(plain_models.load, name), with_default, num_chains)


WORKLOADS = [
    Workload("M1", "Random-walk Metropolis, 1,024 chains, 10-d Gaussian", "steps/s", (3, 5), random_walk),
    Workload("G1", "Regression with Gamma priors on both precisions, diabetes", "ESS/s", (20, 35), _plain("G1", True)),
    Workload("G1r", "The same through `jb.regression.sample`", "ESS/s", (20, 35), regression_sampler),
    Workload("G2", "The same with a Laplace prior on the weights", "ESS/s", (10, 15), _plain("G2")),
    Workload("G3", "Logistic regression, Pima", "ESS/s", (2, 4), _plain("G3")),
    Workload(
        "V",
        "Varying intercepts, 1,000 groups, 100,000 rows",
        "ESS/s",
        (10,),
        _plain("varying_intercepts", num_chains=64),
    ),
    Workload("D", "Stochastic volatility, 503 dimensions, nothing conjugate", "ESS/s", (), _plain("volatility")),
    *(
        Workload(
            f"P{k}", name, "ESS/s", (0.5, 1), functools.partial(against_nuts, functools.partial(posteriors.load, name))
        )
        for k, name in enumerate(posteriors.MODELS, 1)
    ),
]
