"""Samplers against BlackJAX and NumPyro's NUTS."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import jbayes as jb
from bench import nuts
from bench.harness import Contest, Side, Workload


def random_walk() -> Contest:
    chains, warmup, draws, thin, sds = 1024, 500, 250, 10, np.linspace(0.5, 2, 10)
    target = jb.Model(x=lambda sds: dist.Normal(0.0, sds)).condition(sds=sds)
    settings = dict(kernel=jb.mcmc.random_walk(), num_chains=chains, num_warmup=warmup, num_draws=draws, thin=thin)

    def steps(_: Any) -> int:
        return chains * (warmup + draws * thin)

    def peers() -> list[Side]:
        import blackjax

        @jax.jit
        def piece(key: jax.Array, starts: jax.Array) -> jax.Array:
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

        def side(pieces: int, label: str) -> Side:
            starts = np.array_split(np.random.default_rng(0).uniform(-2, 2, (chains, len(sds))), pieces)

            def one(index: int) -> np.ndarray:
                with jax.enable_x64():
                    return np.asarray(piece(jax.random.key(index), starts[index])).swapaxes(0, 1)

            def run() -> dict[str, np.ndarray]:
                with ThreadPoolExecutor(pieces) as pool:
                    return {"x": np.concatenate(list(pool.map(one, range(pieces))))}

            return Side(run, steps, label)

        return [side(os.cpu_count() or 1, "BlackJAX, a thread per core"), side(1, "BlackJAX, one vmap")]

    def check(ours: Any, theirs: Any) -> None:
        assert ours.converged
        nuts.check_moments(ours, theirs)
        assert nuts.smallest_ess(ours) > 0.9 * nuts.smallest_ess(theirs), "the adapted steps are worse than tuned ones"

    return Contest(Side(lambda: jb.sample(jax.random.key(0), target, **settings), steps), peers, check)


def gaussian_regression() -> Contest:
    from sklearn.datasets import load_diabetes

    x, y = ((value - value.mean(0)) / value.std(0) for value in load_diabetes(return_X_y=True))

    def model(x: Any, y: Any) -> None:
        alpha, beta = (numpyro.sample(name, dist.Gamma(1.0, 1.0)) for name in ("alpha", "beta"))
        coef = numpyro.sample("coef", dist.Normal(0.0, alpha**-0.5).expand([x.shape[1]]))
        numpyro.sample("y", dist.Normal(x @ coef, beta**-0.5), obs=y)

    def run() -> Any:
        prior = dist.Gamma(1.0, 1.0)
        return jb.regression.sample(jax.random.key(0), x, y, alpha_prior=prior, beta_prior=prior, intercept=False)

    return Contest(
        Side(run, nuts.smallest_ess),
        lambda: nuts.best_nuts(model, x, y),
        nuts.check_moments,
        lambda: nuts.default_nuts(model, x, y),
    )


WORKLOADS = [
    Workload("M1", "Random-walk Metropolis, 1,024 chains, 10-d Gaussian", "steps/s", (3, 5), random_walk),
    Workload(
        "G1", "Regression with Gamma priors on both precisions, diabetes data", "ESS/s", (20, 35), gaussian_regression
    ),
]
