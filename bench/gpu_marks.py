"""G1, M1 and E1 at the sizes that suit a GPU, and at small ones."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jbayes as jb
from bench import chains, nuts, plain_models, regression
from bench.harness import Contest, Side, Workload

# Ranking every draw on the host would take minutes. Chains are independent, so ESS is in proportion to their number.
_RANKED_CHAINS = 1024


def _some(draws: Mapping[str, Any]) -> tuple[dict[str, Any], float]:
    """Chains from all over the run, and how many each stands for."""
    count = len(next(iter(draws.values())))
    some = {name: value[:: -(-count // _RANKED_CHAINS)] for name, value in draws.items()}
    return some, count / len(next(iter(some.values())))


def _ess(draws: Mapping[str, Any]) -> float:
    some, factor = _some(draws)
    return factor * nuts.smallest_ess(some)


def gibbs(count: int, peer_counts: Sequence[int]) -> Contest:
    problem = plain_models.load("G1")

    def peers() -> Iterator[Side]:
        """Each is compiled only once the one before it has run, so that a time limit costs only the last."""
        for n in peer_counts:
            yield Side(nuts.vectorized_nuts(problem.model, problem.args, n), _ess, f"NUTS, {n:,} chains", once=True)

    def check(ours: Any, theirs: Any) -> None:
        assert ours.converged
        nuts.check_moments(_some(ours)[0], _some(theirs)[0])

    return Contest(
        Side(lambda: jb.sample(jax.random.key(0), problem.target(), num_chains=count, num_draws=500), _ess),
        peers,
        check,
    )


def _plain_random_walk(count: int) -> Callable[[], Any]:
    """M1 as BlackJAX runs it: tuned Gaussian steps, a key for each chain and step, and one ``vmap``."""
    warmup, draws, thin, sds = 500, 250, 10, np.linspace(0.5, 2, 10)

    def log_density(x: jax.Array) -> jax.Array:
        return -0.5 * jnp.sum((x / sds) ** 2)

    def step(key: jax.Array, state: Any) -> Any:
        noise_key, accept_key = jax.random.split(key)
        x = state[0] + 2.38 / np.sqrt(len(sds)) * sds * jax.random.normal(noise_key, sds.shape)
        accept = jax.random.uniform(accept_key) < jnp.exp(log_density(x) - state[1])
        return jax.tree.map(functools.partial(jnp.where, accept), (x, log_density(x)), state)

    def keep(states: Any, keys: jax.Array) -> Any:
        states = jax.lax.scan(lambda own, key: (jax.vmap(step)(jax.random.split(key, count), own), None), states, keys)[
            0
        ]
        return states, states[0]

    @jax.jit
    def walk(starts: jax.Array) -> jax.Array:
        keys = jax.random.split(jax.random.key(0), (warmup // thin + draws, thin))
        return jax.lax.scan(keep, (starts, jax.vmap(log_density)(starts)), keys)[1][warmup // thin :]

    def run() -> dict[str, np.ndarray]:
        with jax.enable_x64():
            return {"x": np.asarray(walk(starts)).swapaxes(0, 1)}

    starts = np.random.default_rng(0).uniform(-2, 2, (count, len(sds)))
    return run


def random_walk(count: int) -> Contest:
    """A usual GPU image lacks BlackJAX."""
    contest = chains.random_walk(count)
    if importlib.util.find_spec("blackjax"):
        return contest
    peer = Side(_plain_random_walk(count), contest.ours.work, "BlackJAX's method in plain JAX")
    return dataclasses.replace(contest, peers=lambda: [peer])


def workloads(small: bool) -> list[Workload]:
    gibbs_chains, nuts_chains = (32, (2,)) if small else (16_384, (256, 2048, 16_384))
    walkers, fits = (1024, 100) if small else (65_536, 100_000)
    return [
        Workload("H1", f"G1 with {gibbs_chains:,} chains", "ESS/s", (100,), lambda: gibbs(gibbs_chains, nuts_chains)),
        Workload("H2", f"M1 with {walkers:,} chains", "steps/s", (2,), lambda: random_walk(walkers)),
        Workload(
            "H3",
            f"E1 with {fits:,} regressions",
            "fits/s",
            (1000,),
            lambda: regression.contest((fits,), (fits,), 200, 10),
        ),
    ]
